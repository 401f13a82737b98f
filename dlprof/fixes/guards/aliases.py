"""Tells whether a batch holds a part of its dataset, which the loop could then change in place."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from dlprof.fixes.guards.records import Reads
from dlprof.fixes.guards.snapshot import Snapshot
from dlprof.probes.structure import members

SHARES = "its batches share their memory with the dataset"


def shares_with_dataset(batch: Any, snapshot: Snapshot, reads: list[Reads]) -> bool:
    """`reads` are the records that the batch was made from."""
    records = {address for each in reads for item in each.items() for address in _addresses(item)}
    return any(each in records or snapshot.holds(each) for each in _addresses(batch))


def _addresses(value: Any) -> Iterator[int]:
    """Yield where each part that can be changed lies. For an array, that is its first item."""
    if isinstance(value, torch.Tensor):
        if type(value).__name__ != "Pending" and value.layout is torch.strided and value.numel():
            yield value.data_ptr()
    elif isinstance(value, np.ndarray):
        if value.size and value.flags.writeable:
            yield value.__array_interface__["data"][0]
    elif not isinstance(value, str | bytes | int | float):
        if isinstance(value, list | dict | set):
            yield id(value)
        for _, part in members(value) or ():
            yield from _addresses(part)
