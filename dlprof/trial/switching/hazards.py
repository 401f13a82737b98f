"""What a few samples show of how a dataset would fare in other processes.

The guards would find most of it later, at the cost of the fix.
"""

import random
from typing import Any

import numpy as np
import torch

from dlprof.fixes.base import FixContext
from dlprof.fixes.fixed_loader import plain_read
from dlprof.fixes.guards import moves
from dlprof.fixes.guards.audit import try_in_fork
from dlprof.fixes.guards.reports import FIRST_SAMPLES, REMOTE, SHARES, WRITES, shares_with_dataset
from dlprof.fixes.state import files, native_opens
from dlprof.fixes.state.large_values import noting_reads
from dlprof.instrument.objects.generators import (
    RandomGenerators,
    RandomStates,
    generators_of,
    reseed,
)


def changing_state(context: FixContext, indices: list[Any], is_reseeded: bool) -> str | None:
    """Return what reading changes after the first batch, which may open things, or None."""
    parts = context.dataset, context.collate
    snapshot = moves.snapshot_of(*parts, apart=generators_of(list(parts)))
    generators = RandomGenerators(list(parts))
    files.install_hooks()
    with noting_reads(snapshot.collections) as reads, files.noting() as sources:
        context.collate(plain_read(context.dataset)(indices))
    changed = (each.collection.label for each in reads if not each.are_unchanged())
    if name := snapshot.change() or next(changed, None):
        return f"{name} changes as samples are read"
    if owned := [] if is_reseeded else generators.owned_and_used():
        return f"each worker would repeat the draws of {owned[0]}"
    return WRITES if sources.writes else None


def reaching_the_loop(context: FixContext, indices: list[Any]) -> str | None:
    """Return how the dataset and the loop can affect each other in one process, or None."""
    snapshot, draws = moves.snapshot_of(context.dataset, context.collate), []
    for seed in (1, 2):
        reseed(seed)
        with noting_reads(snapshot.collections) as reads, files.noting() as sources:
            batch = context.collate(plain_read(context.dataset)(indices))
        draws.append((random.random(), np.random.random(), torch.rand(()).item()))
    if any(first == second for first, second in zip(*draws, strict=True)):
        return "the dataset seeds a global generator"
    if shares_with_dataset(batch, snapshot, reads):
        return SHARES
    if sources.is_remote or sources.uses_threads:
        return REMOTE if sources.is_remote else files.THREADS
    states = RandomStates([context.dataset]).mark()
    found = try_in_fork(context.dataset, indices[:FIRST_SAMPLES], states, is_batched=True)
    return native_opens.NATIVE if found.opens_unseen else None
