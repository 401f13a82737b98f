"""Follows the ranks on another machine of a torchrun job, over a link to its agent."""

import json
import select
import socket
from typing import Literal, TypedDict

import numpy as np

from dlprof.config.options import Config
from dlprof.config.sections import Measure
from dlprof.supervisor.processes.awake import AwakeClock, Clock
from dlprof.wire import events

SEND_TIMEOUT_S = 60.0


class Introduction(TypedDict):
    message: Literal["hello"]
    version: int
    secret: str
    name: str
    ranks: list[int]


class Start(TypedDict):
    message: Literal["start"]
    spec: Config


class OrdersMessage(TypedDict):
    message: Literal["tell"]
    orders: list[events.Orders]


class Close(TypedDict):
    message: Literal["close"]


class EventsMessage(TypedDict):
    message: Literal["events"]
    events: list[events.Event]
    are_last: bool


class Bye(TypedDict):
    message: Literal["bye"]
    status: int


Message = Introduction | Start | OrdersMessage | Close | EventsMessage | Bye


class Link:
    """A connection between two nodes that carries one JSON message per line."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(SEND_TIMEOUT_S)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection = connection
        self._unfinished = b""
        self.is_lost = False

    def send(self, message: Message) -> None:
        line = json.dumps(message, default=np.ndarray.tolist).encode() + b"\n"
        try:
            self._connection.sendall(line)
        except OSError:
            self.close()

    def receive(self, wait_s: float = 0.0) -> list[Message]:
        chunks = [self._unfinished]
        try:
            while not self.is_lost and select.select([self._connection], [], [], wait_s)[0]:
                chunks.append(self._connection.recv(1 << 20))
                wait_s = 0.0
                if not chunks[-1]:
                    self.close()
        except OSError:
            self.close()
        *lines, self._unfinished = b"".join(chunks).split(b"\n")
        return [json.loads(line) for line in lines]

    def close(self) -> None:
        self.is_lost = True
        self._connection.close()


CLOSE_TIMEOUT_S = 30.0


class RemoteNode:
    """Has an agent start its node's ranks. The trial fails if the agent stops answering."""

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
