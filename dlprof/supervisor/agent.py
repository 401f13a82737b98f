"""The supervisor of a torchrun node other than the first: it does as that one says."""

import socket
import sys
from contextlib import suppress
from pathlib import Path
from time import perf_counter_ns

from dlprof.datasets.preparation import prepare_data
from dlprof.errors import ConfigError
from dlprof.supervisor import torchrun
from dlprof.supervisor.cluster import node_name
from dlprof.supervisor.nodes.link import Link
from dlprof.supervisor.nodes.node import LocalNode
from dlprof.supervisor.trial import POLL_S


def serve(place: torchrun.Place) -> int:
    """Returns the first node's exit status."""
    invitation = torchrun.broadcast()
    try:
        link = Link(socket.create_connection((place.master, invitation["port"]), timeout=60))
    except OSError as error:
        raise ConfigError(
            f"Cannot reach rank 0 at {place.master}:{invitation['port']}: {error}"
        ) from None
    link.send(
        "hello", secret=invitation["secret"], name=node_name(place), ranks=list(place.node_ranks)
    )
    node: LocalNode | None = None
    try:
        while not link.is_lost:
            for order in link.receive(POLL_S):
                if order["event"] == "bye":
                    return int(order["status"])
                if order["event"] == "start":
                    origin = perf_counter_ns()
                    with suppress(ConfigError):  # the ranks will meet it too, and report it
                        prepare_data(order["spec"]["config"])
                    node = LocalNode(
                        order["spec"], place.node_ranks, Path.cwd(), node_name(place), origin
                    )
                elif node and order["event"] == "tell":
                    node.tell(order["stopped"], order["sampling"])
                elif node:
                    events, node = node.close(), None
                    link.send("closed", events=events)
            if node:
                link.send("events", events=node.poll())
    finally:
        if node:
            node.close()
    print("dlprof: rank 0 has gone", file=sys.stderr)
    return 1
