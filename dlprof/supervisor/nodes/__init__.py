"""The machines of a trial, as sources of events, wherever they are and whoever started them."""

from typing import Protocol

from dlprof.wire import events

POLL_S = 0.05


class Node(Protocol):
    def poll(self) -> list[events.Event]: ...

    def tell(self, orders: list[events.Orders]) -> None:
        """Those for ranks on other nodes are among them."""

    def close(self) -> list[events.Event]:
        """End the processes, and return their last events."""
