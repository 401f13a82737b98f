"""Starts a trial's ranks: all on this machine, or on every node of a torchrun job.

Under torchrun, the first node's supervisor runs Hydra and writes every record. Each other node
has an agent that starts ranks when told to and relays their events, so no files are shared.
"""

import platform
import secrets
import socket
from contextlib import suppress
from pathlib import Path

import numpy as np

from dlprof.config.measure import Measure
from dlprof.config.options import Config
from dlprof.errors import ConfigError
from dlprof.supervisor import torchrun
from dlprof.supervisor.nodes.link import Link
from dlprof.supervisor.nodes.node import LocalNode, Node
from dlprof.supervisor.processes.awake import AwakeClock
from dlprof.wire.journal import Event

JOIN_TIMEOUT_S = 120.0
CLOSE_TIMEOUT_S = 30.0
LOOPBACK = ("localhost", "127.0.0.1", "::1")


class Cluster:
    """One machine."""

    def start(self, spec: Config, directory: Path) -> list[Node]:
        return [LocalNode(spec, range(spec["config"]["ranks"]), directory, platform.node())]

    def close(self, status: int) -> None:
        """The whole run or sweep is over, with this exit status."""


class Torchrun(Cluster):
    def __init__(self, place: torchrun.Place) -> None:
        self._place = place
        self._agents = _accept_agents(place) if place.nodes > 1 else []

    def start(self, spec: Config, directory: Path) -> list[Node]:
        if spec["config"]["ranks"] <= self._place.local_ranks:
            return super().start(spec, directory)
        spec = spec | {"group": secrets.token_hex(8)}
        remote: list[Node] = [RemoteNode(link, hello, spec) for link, hello in self._agents]
        return [LocalNode(spec, self._place.node_ranks, directory, node_name(self._place)), *remote]

    def close(self, status: int) -> None:
        for link, _ in self._agents:
            link.send("bye", status=status)
            link.close()


def node_name(place: torchrun.Place) -> str:
    return f"{place.node} ({platform.node()})"


def _accept_agents(place: torchrun.Place) -> list[tuple[Link, Event]]:
    """Only a peer that can read torchrun's store knows the secret that admits it."""
    secret = secrets.token_hex(16)
    agents: list[tuple[Link, Event]] = []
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
            with suppress(ValueError, TypeError, KeyError):  # anything else that knocks
                for hello in link.receive(wait_s=5):
                    if secrets.compare_digest(hello["secret"], secret):
                        agents.append((link, hello))
    return agents


class RemoteNode:
    def __init__(self, link: Link, hello: Event, spec: Config) -> None:
        self._link, self._name, self._ranks = link, hello["name"], hello["ranks"]
        self._measure = Measure(**spec["config"]["measure"])
        self._awake, self._heard = AwakeClock(), 0.0
        self._patience = self._measure.startup_limit  # it may be generating sample data
        self._is_closed = False
        link.send("start", spec=spec)

    def poll(self) -> list[Event]:
        events = self._receive(wait_s=0)
        if self._awake.now_s() > self._heard + self._patience:
            self._link.close()
        if self._link.is_lost:
            error = f"its node, {self._name}, has gone or has stopped answering."
            end = {"event": "end", "status": "failed", "error": error, "is_config": False}
            events.append(end | {"rank": self._ranks[0]})
        return events

    def tell(self, stopped: int, sampling: int) -> None:
        self._link.send("tell", stopped=stopped, sampling=sampling)

    def close(self) -> list[Event]:
        self._link.send("close")
        events, deadline = [], self._awake.now_s() + CLOSE_TIMEOUT_S
        while not (self._is_closed or self._link.is_lost):
            events += self._receive(wait_s=0.1)
            if self._awake.now_s() > deadline:
                self._link.close()  # or its late events would be taken for the next trial's
        return events

    def _receive(self, wait_s: float) -> list[Event]:
        events = []
        for message in self._link.receive(wait_s):
            self._heard = self._awake.now_s()
            self._patience = max(30.0, self._measure.stall_seconds)
            self._is_closed = message["event"] == "closed"
            events += message["events"]
        return [
            e | {"rows": np.array(e["rows"], np.int64)} if e["event"] == "rows" else e
            for e in events
        ]
