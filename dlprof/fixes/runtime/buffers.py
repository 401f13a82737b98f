"""Shared memory that a worker uses again once the main process has copied from it.

New shared memory costs ten times as much as a copy, since each of its pages has to fault. And to
get its descriptor, the main process has to wait for a thread of the busy worker.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import psutil
import torch

MOST_KEPT = 4
HEADER = 64  # its first byte is 1 until the main process has read the rest
ROOM_TO_GROW = 1.25


class Ticket(NamedTuple):
    """For the main process. It has the buffer only if that is new to it."""

    worker: int
    slot: int | None  # None for a buffer that is used once
    buffer: torch.Tensor | None


_own: dict[int, torch.Tensor] = {}  # in a worker, by slot
_workers: dict[int, dict[int, torch.Tensor]] = {}  # in the main process, by their ids
os.register_at_fork(after_in_child=_own.clear)
os.register_at_fork(after_in_child=_workers.clear)


def lend(size: int) -> tuple[Ticket, np.ndarray]:
    """In a worker: that many bytes to fill."""
    # Batches are pickled by their queue's thread. Anything else may be meant for another process.
    slots = range(0 if threading.current_thread() is threading.main_thread() else MOST_KEPT)
    slot = next((each for each in slots if each not in _own or not _own[each].numpy()[0]), None)
    new = None
    if slot is not None and slot in _own and len(_own[slot]) >= HEADER + size:
        buffer = _own[slot]
    else:
        room = HEADER + round(size * (1 if slot is None else ROOM_TO_GROW))
        buffer = new = torch.empty(room, dtype=torch.uint8).share_memory_()
        if slot is not None:
            _own[slot] = buffer
    buffer.numpy()[0] = 1
    return Ticket(os.getpid(), slot, new), buffer.numpy()[HEADER : HEADER + size]


@contextmanager
def borrowed(ticket: Ticket) -> Iterator[np.ndarray]:
    """In the main process: the bytes and some more, of which nothing may be kept."""
    worker, slot, buffer = ticket
    if buffer is None:
        assert slot is not None
        buffer = _workers[worker][slot]
    elif slot is not None:
        for ended in [each for each in list(_workers) if not psutil.pid_exists(each)]:
            _workers.pop(ended, None)
        _workers.setdefault(worker, {})[slot] = buffer
    yield buffer.numpy()[HEADER:]
    buffer.numpy()[0] = 0
