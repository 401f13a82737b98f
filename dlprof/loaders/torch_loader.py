"""`loader=torch`: builds PyTorch's DataLoader from a config."""

from collections.abc import Iterable
from typing import Any

from dlprof.config import targets
from dlprof.config.options import Callback, Config, Count, Positive, Seconds, Target, WorkerCount
from dlprof.errors import ConfigError


def _check(options: Config) -> None:
    if options.get("batch_size", 1) is None and options.get("drop_last"):
        raise ConfigError("drop_last: needs batches, and batch_size is null. Set one or the other.")


def torch_loader(
    dataset: Any,
    batch_size: Positive | None = 1,
    num_workers: WorkerCount = 0,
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
    seed: Count = 0,
    subclass: Target | None = None,
) -> Iterable[Any]:
    settings = dict(locals())
    from dlprof.loaders.sampling import index_options

    if subclass:
        return targets.create(subclass)(settings)  # type: ignore[no-any-return]
    random = generator and targets.create(generator)
    indices = index_options(
        dataset, batch_size, shuffle, drop_last, sampler, batch_sampler, seed, random
    )
    loader = build_dataloader(
        dataset,
        collate_fn,
        worker_init_fn,
        num_workers=num_workers,
        prefetch_factor=prefetch_factor,
        persistent_workers=persistent_workers,
        timeout=timeout,
        pin_memory=pin_memory,
        pin_memory_device=pin_memory_device,
        in_order=in_order,
        generator=random,
        **indices,
    )
    chosen = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if samples := getattr(chosen, "samples_per_epoch", None):
        loader.dlprof_epoch_batches = -(-samples // (batch_size or 1))
    return loader  # type: ignore[no-any-return]


torch_loader.check = _check  # type: ignore[attr-defined]


def build_dataloader(dataset: Any, collate: Callback, worker_init: Callback, **options: Any) -> Any:
    """Build a DataLoader, dropping the options that torch would refuse or ignore in this job."""
    import torch

    from dlprof.instrument.objects.datasets import find_dataset_hook

    idle = [] if options["num_workers"] else ["prefetch_factor", "persistent_workers", "timeout"]
    idle += [] if torch.cuda.is_available() else ["pin_memory"]
    dropped = [name for name in idle if options.pop(name)]
    is_batched = options.get("batch_size") or "batch_sampler" in options
    loader = torch.utils.data.DataLoader(
        dataset,
        collate_fn=targets.function(collate)
        or (find_dataset_hook(dataset, "collate") if is_batched else None),
        worker_init_fn=targets.function(worker_init),
        **options,
    )
    loader.dlprof_dropped = dropped
    return loader
