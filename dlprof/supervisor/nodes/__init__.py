"""Presents each machine of a trial as a source of events, whoever started its processes."""

from typing import Protocol

from dlprof.wire import events

POLL_S = 0.05


class Node(Protocol):
    """One machine's share of a trial's ranks."""

    def poll(self) -> list[events.Event]: ...

    def tell(self, orders: list[events.Orders]) -> None:
        """Pass orders on to this node's ranks, and ignore those for other nodes' ranks."""

    def close(self) -> list[events.Event]:
        """End the processes, and return their last events."""
