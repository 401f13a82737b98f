"""A connection between two supervisors, which carries JSON messages and never blocks a reader."""

import json
import select
import socket
from typing import Literal, TypedDict

import numpy as np

from dlprof.config.options import Config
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


class Tell(TypedDict):
    message: Literal["tell"]
    orders: list[events.Orders]


class Close(TypedDict):
    message: Literal["close"]


class Relayed(TypedDict):
    message: Literal["events"]
    events: list[events.Event]
    are_last: bool


class Bye(TypedDict):
    message: Literal["bye"]
    status: int


Message = Introduction | Start | Tell | Close | Relayed | Bye


class Link:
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
