"""Decides which indices a loader asks its dataset for."""

import inspect
import itertools
from typing import Any

from torch import distributed
from torch.utils.data import DistributedSampler, IterableDataset, RandomSampler, SequentialSampler

from dlprof.config import targets
from dlprof.config.options import Config
from dlprof.errors import ConfigError
from dlprof.instrument.loaders.describe import length

DATASET_PARAMETERS = ("dataset", "data_source", "data")


class CountingSampler:
    """An endless counting sampler, for a map-style dataset that has no length."""

    def __init__(self, start: int, step: int) -> None:
        self._start, self._step = start, step

    def __iter__(self) -> Any:
        return itertools.count(self._start, self._step)


def index_options(
    dataset: Any,
    batch_size: int | None,
    shuffle: bool,
    drop_last: bool,
    sampler: Config | str | None,
    batch_sampler: Config | str | None,
    seed: int,
    generator: Any = None,
) -> Config:
    """Return the DataLoader arguments that choose the samples and group them into batches."""
    batching = {"batch_size": batch_size, "drop_last": drop_last}
    if isinstance(dataset, IterableDataset):
        if sampler or batch_sampler:
            raise ConfigError(
                f"loader.{'sampler' if sampler else 'batch_sampler'}: {type(dataset).__name__} is "
                "an iterable dataset, which chooses its own order. Set it to null."
            )
        return batching
    rank, ranks = rank_and_world_size()
    if sampler:
        indices = build_sampler(sampler, dataset)
    elif length(dataset) is None:
        indices = CountingSampler(rank, ranks)
    elif shuffle and hasattr(type(dataset), "dlprof_sampler"):
        indices = dataset.dlprof_sampler(seed, rank, ranks)
    elif ranks > 1:
        indices = DistributedSampler(dataset, ranks, rank, shuffle, seed)
    elif shuffle:
        indices = RandomSampler(dataset, generator=generator)
    else:
        indices = SequentialSampler(dataset)
    if batch_sampler:
        return {"batch_sampler": build_sampler(batch_sampler, dataset, sampler=indices, **batching)}
    group = getattr(type(dataset), "dlprof_batch_sampler", None) if batch_size else None
    if group and (batches := group(dataset, indices, batch_size)):
        return {"batch_sampler": batches}
    return batching | {"sampler": indices}


def build_sampler(config: Config | str, dataset: Any, **offered: Any) -> Any:
    """Build a sampler, passing the dataset and those of `offered` that it takes and lacks."""
    target = targets.factory(config)
    parameters = inspect.signature(target).parameters
    given = {k: v for k, v in offered.items() if k in parameters and k not in target.keywords}
    target.keywords.update(given)
    first = targets.unbound_parameter(target, *DATASET_PARAMETERS)
    return targets.call_with(target, first, dataset) if first else target()


def rank_and_world_size() -> tuple[int, int]:
    """Return this process's rank and the number of ranks."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1
