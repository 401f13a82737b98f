"""What a few samples show of how a dataset would fare in other processes.

The guards would find most of it later, at the cost of the fix.
"""

import random
from typing import Any

import numpy as np
import torch

from dlprof.fixes.base import Specimen
from dlprof.fixes.guards import moves
from dlprof.fixes.guards.records import noting_reads
from dlprof.fixes.guards.reports import WRITES
from dlprof.fixes.runtime import files
from dlprof.fixes.runtime.twin import plain_read
from dlprof.probes.generators import Generators, generators_of, reseed
from dlprof.probes.structure import leaves


def changing_state(specimen: Specimen, indices: list[Any], is_reseeded: bool) -> str | None:
    """The first batch has been made, so what is only opened once is no change."""
    parts = specimen.dataset, specimen.collate
    snapshot = moves.snapshot_of(*parts, apart=generators_of(list(parts)))
    generators = Generators(list(parts))
    files.listen()
    with noting_reads(snapshot.collections) as reads, files.noting() as sources:
        specimen.collate(plain_read(specimen.dataset)(indices))
    changed = (each.collection.label for each in reads if not each.are_unchanged())
    if name := snapshot.change() or next(changed, None):
        return f"{name} changes as samples are read"
    if owned := [] if is_reseeded else generators.owned_and_used():
        return f"each worker would repeat the draws of {owned[0]}"
    return WRITES if sources.writes else None


def reaching_the_loop(specimen: Specimen) -> str | None:
    """How the dataset and the training loop would affect each other in one process."""
    assert specimen.read
    batches, draws = [], []
    for seed in (1, 2):
        reseed(seed)
        batches.append(specimen.collate(specimen.read()))
        draws.append((random.random(), np.random.random(), torch.rand(()).item()))
    if any(first == second for first, second in zip(*draws, strict=True)):
        return "the dataset seeds a global generator"
    if _addresses(batches[0]) & _addresses(batches[1]):
        return "its batches share their memory with the dataset"
    return None


def _addresses(batch: Any) -> set[int]:
    parts = list(leaves(batch))
    tensors = (each for each in parts if type(each) is torch.Tensor and not each.is_sparse)
    arrays = (each for each in parts if isinstance(each, np.ndarray) and each.size)
    return {each.data_ptr() for each in tensors if each.numel()} | {a.ctypes.data for a in arrays}
