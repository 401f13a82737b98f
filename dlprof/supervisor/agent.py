"""Runs ranks on a torchrun node other than the first, as the first node's supervisor orders."""

import socket
import sys
from contextlib import suppress
from pathlib import Path

from dlprof.datasets.preparation import prepare_data
from dlprof.errors import ConfigError
from dlprof.supervisor import torchrun
from dlprof.supervisor.cluster import node_name
from dlprof.supervisor.nodes import POLL_S
from dlprof.supervisor.nodes.local import LocalNode
from dlprof.supervisor.nodes.remote import Link
from dlprof.supervisor.processes.awake import Clock
from dlprof.wire import events


def serve(place: torchrun.Place) -> int:
    """Carry out the first node's orders until it has finished, and return its exit status."""
    invitation = torchrun.broadcast()
    try:
        link = Link(socket.create_connection((place.master, invitation["port"]), timeout=60))
    except OSError as error:
        raise ConfigError(
            f"Cannot reach rank 0 at {place.master}:{invitation['port']}: {error}"
        ) from None
    link.send(
        {
            "message": "hello",
            "version": events.VERSION,
            "secret": invitation["secret"],
            "name": node_name(place),
            "ranks": list(place.node_ranks),
        }
    )
    node: LocalNode | None = None
    try:
        while not link.is_lost:
            for order in link.receive(POLL_S):
                if order["message"] == "bye":
                    return order["status"]
                if order["message"] == "start":
                    clock = Clock()
                    with suppress(ConfigError):  # the ranks will meet it too, and report it
                        prepare_data(order["spec"]["config"])
                    node = LocalNode(
                        order["spec"],
                        place.node_ranks,
                        Path.cwd(),
                        node_name(place),
                        clock,
                        place.bindings,
                    )
                elif node and order["message"] == "tell":
                    node.tell(order["orders"])
                elif node:
                    last, node = node.close(), None
                    link.send({"message": "events", "events": last, "are_last": True})
            if node:
                link.send({"message": "events", "events": node.poll(), "are_last": False})
    finally:
        if node:
            node.close()
    print("dlprof: rank 0 has gone", file=sys.stderr)
    return 1
