"""The ranks on another machine of a torchrun job, as its agent relays them."""

import numpy as np

from dlprof.config.measure import Measure
from dlprof.config.options import Config
from dlprof.supervisor.nodes.link import Introduction, Link
from dlprof.supervisor.processes.awake import AwakeClock, Clock
from dlprof.wire import events

CLOSE_TIMEOUT_S = 30.0


class RemoteNode:
    def __init__(self, link: Link, hello: Introduction, spec: Config, clock: Clock) -> None:
        self._link, self._name, self._ranks = link, hello["name"], hello["ranks"]
        self._measure = Measure(**spec["config"]["measure"])
        self._awake, self._heard_s = AwakeClock(clock), 0.0
        self._patience_s = self._measure.startup_limit  # it may be generating sample data
        self._is_closed = False
        link.send({"message": "start", "spec": spec})

    def poll(self) -> list[events.Event]:
        heard = self._receive(wait_s=0)
        if self._awake.now_s() > self._heard_s + self._patience_s:
            self._link.close()
        if self._link.is_lost:
            error = f"its node, {self._name}, has gone or has stopped answering."
            heard.append(
                {"event": "end", "status": "failed", "error": error, "rank": self._ranks[0]}
            )
        return heard

    def tell(self, orders: list[events.Orders]) -> None:
        own = [each for each in orders if each["rank"] in self._ranks]
        self._link.send({"message": "tell", "orders": own})

    def close(self) -> list[events.Event]:
        self._link.send({"message": "close"})
        heard, deadline = [], self._awake.now_s() + CLOSE_TIMEOUT_S
        while not (self._is_closed or self._link.is_lost):
            heard += self._receive(wait_s=0.1)
            if self._awake.now_s() > deadline:
                self._link.close()  # or its late events would be taken for the next trial's
        return heard

    def _receive(self, wait_s: float) -> list[events.Event]:
        heard = []
        for message in self._link.receive(wait_s):
            self._heard_s = self._awake.now_s()
            self._patience_s = max(30.0, self._measure.stall_seconds)
            if message["message"] == "events":
                self._is_closed = message["are_last"]
                heard += message["events"]
        for event in heard:
            if event["event"] == "rows":  # they came as lists
                event["rows"] = np.array(event["rows"], np.int64)
        return heard
