"""Decides whether other workers may make a loader's samples, and seeds those workers."""

import pickle
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import BatchSampler

from dlprof.fixes.settings import TO_THE_MAIN_PROCESS
from dlprof.fixes.state.snapshot import Snapshot
from dlprof.instrument.core.proxies import SamplerProxy
from dlprof.instrument.dataloader import internals
from dlprof.instrument.objects.generators import generators_of, reseed_one, state_of

GLOBAL_GENERATORS: tuple[Any, ...] = (random, np.random, torch.default_generator)
# These draw only when an epoch begins, and keep no position that a script could save.
SAFE_SAMPLERS = {
    "builtins": ("range", "tuple", "list"),
    "torch": (
        *("BatchSampler", "SequentialSampler", "RandomSampler", "SubsetRandomSampler"),
        *("WeightedRandomSampler", "DistributedSampler"),
    ),
    "accelerate": ("BatchSamplerShard", "SeedableRandomSampler", "SkipBatchSampler"),
    "lightning": ("UnrepeatedDistributedSampler",),
    "pytorch_lightning": ("UnrepeatedDistributedSampler",),
    "transformers": ("LengthGroupedSampler", "DistributedLengthGroupedSampler"),
}
# These only seed the global generators, so a loader that had no workers can do without them.
SEEDING_FUNCTIONS = (
    "transformers.trainer_utils.seed_worker",
    "lightning.fabric.utilities.seed.pl_worker_init_function",
    "lightning_fabric.utilities.seed.pl_worker_init_function",
)


def snapshot_of(
    dataset: Any, collate: Any, earlier: Snapshot | None = None, apart: Sequence[Any] = ()
) -> Snapshot:
    return Snapshot({"dataset": dataset, "collate_fn": collate}, earlier, apart)


def is_a_move(loader: Any, fixed: Any) -> bool:
    return bool(fixed.num_workers != loader.num_workers)


def why_not_movable(loader: Any, fixed: Any, snapshot: Snapshot) -> str | None:
    """Return why the guards cannot vouch for the workers of `fixed`, or None."""
    if loader.num_workers and not fixed.num_workers:
        return TO_THE_MAIN_PROCESS
    reads_further = is_a_move(loader, fixed) or fixed.prefetch_factor != loader.prefetch_factor
    if reads_further and (name := unknown_sampler(internals.index_sampler(loader))):
        return f"workers run ahead in its sampler, {name}, which may keep a position"
    init = getattr(loader.worker_init_fn, "func", loader.worker_init_fn)
    name = f"{getattr(init, '__module__', '')}.{getattr(init, '__name__', '')}"
    if init and not loader.num_workers and name not in SEEDING_FUNCTIONS:
        return "its worker_init_fn has never run, and may make the workers repeat their draws"
    return snapshot.obstacle and f"{snapshot.obstacle}, where a change could go unseen"


def unknown_sampler(sampler: Any) -> str | None:
    """Return the name of a sampler, or of one inside it, that is not safe to run ahead in."""
    if isinstance(sampler, SamplerProxy):
        return unknown_sampler(sampler.proxied)
    kind = type(sampler)
    if kind.__name__ not in SAFE_SAMPLERS.get(kind.__module__.partition(".")[0], ()):
        return kind.__name__
    inner = getattr(sampler, "sampler" if kind is BatchSampler else "batch_sampler", None)
    return None if inner is None else unknown_sampler(inner)


def global_states(place: object = None) -> list[int]:
    """Return a checksum of each global generator, and of `place`. It draws nothing."""
    return [_mixed(_state_of(each), place) for each in GLOBAL_GENERATORS]


def derived_generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(_mixed(seed, "apart"))


def reseed_globals(states: list[int], place: object) -> None:
    """Seed each global generator from one of these states and from `place`, such as a worker.

    So two processes draw alike only if they would have before: ranks that were seeded alike
    still do, and no others.
    """
    for generator, state in zip(GLOBAL_GENERATORS, states, strict=True):
        reseed_one(generator, _mixed(state, place))


def reseed_owned(roots: list[Any], place: object) -> None:
    for generator in {id(each): each for each in generators_of(roots)}.values():
        if generator not in GLOBAL_GENERATORS:
            reseed_one(generator, _mixed(_state_of(generator), place))


def advance(used: set[int]) -> None:
    """Advance the global generators that workers drew from, so that the next epoch differs."""
    draws: Any = random.random, np.random.random, lambda: torch.rand((), device="cpu")
    for nth in used:
        draws[nth]()


def _mixed(state: int, place: object) -> int:
    return xxhash.xxh3_64_intdigest(repr((state, place)).encode())


def _state_of(generator: Any) -> int:
    return xxhash.xxh3_64_intdigest(pickle.dumps(state_of(generator)))
