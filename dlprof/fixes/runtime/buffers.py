"""Shared memory that a worker uses again once the main process has copied from it.

New shared memory costs ten times as much as a copy, since each of its pages has to fault.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

MOST_KEPT = 4
HEADER = 64  # its first byte is 1 until the main process has read the rest

_kept: list[torch.Tensor] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_kept.clear)


def lend(size: int) -> torch.Tensor:
    """In a worker: a buffer whose `contents` have at least that many bytes."""
    _kept[:] = [each for each in _kept if each[0] or len(each) >= HEADER + size]
    buffer = next((each for each in _kept if not each[0] and len(each) >= HEADER + size), None)
    if buffer is None:
        buffer = torch.empty(HEADER + size, dtype=torch.uint8).share_memory_()
        if len(_kept) < MOST_KEPT:
            _kept.append(buffer)
    buffer[0] = 1
    return buffer


def contents(buffer: torch.Tensor) -> torch.Tensor:
    return buffer[HEADER:]


@contextmanager
def borrowed(buffer: torch.Tensor) -> Iterator[torch.Tensor]:
    """In the main process: its contents, of which nothing may be kept."""
    yield contents(buffer)
    buffer.numpy()[0] = 0
