"""`loader=torch`."""

from collections.abc import Iterable
from typing import Any

from dlprof import targets
from dlprof.errors import ConfigError
from dlprof.options import Config, Count, DottedPath, Positive, Seconds, Target

Callback = DottedPath | Target | None


def _check(options: Config) -> None:
    if options.get("batch_size", 1) is None and options.get("drop_last"):
        raise ConfigError("drop_last: needs batches, and batch_size is null. Set one or the other.")


def torch_loader(
    dataset: Any,
    batch_size: Positive | None = 1,
    num_workers: Count = 0,
    prefetch_factor: Positive | None = None,
    persistent_workers: bool = False,
    pin_memory: bool = False,
    shuffle: bool = False,
    drop_last: bool = False,
    in_order: bool = True,
    timeout: Seconds = 0,
    sampler: Callback = None,
    batch_sampler: Callback = None,
    collate_fn: Callback = None,
    worker_init_fn: Callback = None,
    generator: Target | None = None,
    pin_memory_device: str = "",
) -> Iterable[Any]:
    """A DataLoader without the options that torch would refuse or ignore for this job."""
    import torch
    from torch.utils.data import DataLoader, IterableDataset

    from dlprof.loaders.sampling import index_options
    from dlprof.probes.sources import hook

    options: Config = {
        "num_workers": num_workers,
        "prefetch_factor": prefetch_factor,
        "persistent_workers": persistent_workers,
        "timeout": timeout,
        "pin_memory": pin_memory,
        "pin_memory_device": pin_memory_device,
        "in_order": in_order,
        "collate_fn": targets.function(collate_fn)
        or (hook(dataset, "collate") if batch_size else None),
        "worker_init_fn": targets.function(worker_init_fn),
        "generator": generator and targets.create(generator),
    }
    idle = [] if num_workers else ["prefetch_factor", "persistent_workers", "timeout"]
    idle += [] if torch.cuda.is_available() else ["pin_memory"]
    dropped = [name for name in idle if options.pop(name)]
    if shuffle and (isinstance(dataset, IterableDataset) or sampler):
        dropped.append("shuffle")
    options |= index_options(
        dataset, batch_size, shuffle, drop_last, sampler, batch_sampler, options["generator"]
    )
    loader = DataLoader(dataset, **options)
    loader.dlprof_dropped = dropped
    return loader


torch_loader.check = _check  # type: ignore[attr-defined]
