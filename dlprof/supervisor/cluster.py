"""Starts a trial's ranks: all on this machine, or on every node of a torchrun job.

Under torchrun, the first node's supervisor runs Hydra and writes every record. Each other node
has an agent that starts ranks when told to and relays their events, so no files are shared.
"""

import platform
import secrets
import socket
from contextlib import suppress
from pathlib import Path

from dlprof.config.options import Config
from dlprof.errors import ConfigError
from dlprof.supervisor import torchrun
from dlprof.supervisor.nodes import Node
from dlprof.supervisor.nodes.local import LocalNode
from dlprof.supervisor.nodes.remote import Introduction, Link, RemoteNode
from dlprof.supervisor.processes.awake import Clock
from dlprof.wire import events

JOIN_TIMEOUT_S = 120.0
LOOPBACK = ("localhost", "127.0.0.1", "::1")


class Cluster:
    """Starts every rank on this machine."""

    def start(self, spec: Config, directory: Path, clock: Clock) -> list[Node]:
        return [LocalNode(spec, range(spec["config"]["ranks"]), directory, platform.node(), clock)]


class Torchrun(Cluster):
    """Starts ranks on this node of a torchrun job, and through agents on the other nodes."""

    def __init__(self, place: torchrun.Place) -> None:
        self._place = place
        self._agents = _accept_agents(place) if place.nodes > 1 else []

    def start(self, spec: Config, directory: Path, clock: Clock) -> list[Node]:
        if spec["config"]["ranks"] <= self._place.local_ranks:
            ranks = range(spec["config"]["ranks"])
            return [LocalNode(spec, ranks, directory, platform.node(), clock, self._place.bindings)]
        spec = spec | {"group": secrets.token_hex(8)}
        remote: list[Node] = [RemoteNode(link, hello, spec, clock) for link, hello in self._agents]
        place = self._place
        local = LocalNode(
            spec, place.node_ranks, directory, node_name(place), clock, place.bindings
        )
        return [local, *remote]

    def close(self, status: int) -> None:
        """Release the other nodes once the whole run or sweep has ended with this exit status."""
        for link, _ in self._agents:
            link.send({"message": "bye", "status": status})
            link.close()


def node_name(place: torchrun.Place) -> str:
    return f"{place.node} ({platform.node()})"


def _accept_agents(place: torchrun.Place) -> list[tuple[Link, Introduction]]:
    """Wait for every other node's agent to connect with the secret from torchrun's store."""
    secret = secrets.token_hex(16)
    agents: list[tuple[Link, Introduction]] = []
    is_loopback = place.master in LOOPBACK
    is_dual = not is_loopback and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual or place.master == "::1" else socket.AF_INET
    address = (place.master if is_loopback else "", 0)
    with socket.create_server(
        address, family=family, backlog=4096, dualstack_ipv6=is_dual
    ) as server:
        torchrun.broadcast({"port": server.getsockname()[1], "secret": secret})
        server.settimeout(JOIN_TIMEOUT_S)
        while len(agents) < place.nodes - 1:
            try:
                link = Link(server.accept()[0])
            except TimeoutError:
                raise ConfigError(
                    f"Only {len(agents) + 1} of {place.nodes} nodes reached port "
                    f"{server.getsockname()[1]} on {place.master}. Check the firewall between them."
                ) from None
            with suppress(ValueError, TypeError, KeyError):  # a peer that is not an agent
                for hello in link.receive(wait_s=5):
                    if hello["message"] == "hello" and secrets.compare_digest(
                        hello["secret"], secret
                    ):
                        agents.append((link, hello))
    for _, hello in agents:
        if hello["version"] != events.VERSION:
            raise ConfigError(
                f"Node {hello['name']} has another release of dlprof. Install the same one on all."
            )
    return agents
