"""`loader=dynamic`: multi-view batches of varying view count and resolution."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any

import numpy as np

from dlprof.config.options import Callback, Count, Positive, Rule, Seconds, ViewRange, WorkerCount
from dlprof.errors import ConfigError
from dlprof.loaders.torch_loader import build_dataloader
from dlprof.records import schema

Index = tuple[int, Any, int]  # sample, resolution, views


class DynamicBatches:
    """A batch sampler that draws a resolution and a view count for each batch, and fills it up to
    `max_images` images. Every rank draws the same batches, and the ranks take turns."""

    def __init__(
        self,
        samples: int,
        resolutions: list[Any],
        views: tuple[int, int],
        max_images: int,
        batch_size: int | None,
        shuffle: bool,
        drop_last: bool,
        seed: int,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        """A `batch_size` fixes all batches at that size, the first resolution and most views."""
        self._samples, self._max_images, self._batch_size = samples, max_images, batch_size
        self._resolutions = resolutions[:1] if batch_size else resolutions
        self._views = (views[1], views[1]) if batch_size else views
        self._shuffle, self._drop_last = shuffle, drop_last
        self._seed, self._rank, self._ranks = seed, rank, ranks
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return len(self._plan())

    def __iter__(self) -> Iterator[list[Index]]:
        order = np.arange(self._samples)
        if self._shuffle:
            np.random.default_rng([self._seed, self._epoch, 1]).shuffle(order)
        for start, size, resolution, views in self._plan():
            yield [(sample, resolution, views) for sample in order[start : start + size].tolist()]

    def _plan(self) -> list[tuple[int, int, Any, int]]:
        generator = np.random.default_rng([self._seed, self._epoch])
        plan, start = [], 0
        while start < self._samples:
            resolution = self._resolutions[generator.integers(len(self._resolutions))]
            views = int(generator.integers(*self._views, endpoint=True))
            size = self._batch_size or max(1, self._max_images // views)
            if start + size <= self._samples or not self._drop_last:
                plan.append((start, size, resolution, views))
            start += size
        # Training ranks need equally many steps. A test set must be read whole.
        kept = len(plan) - len(plan) % self._ranks if self._shuffle else len(plan)
        return plan[self._rank : kept : self._ranks]


def describe_views(batch: Any) -> schema.Views | None:
    """Return a multi-view batch's view count, image count, shape and first name, or None."""
    first = batch[0] if isinstance(batch, list | tuple) and batch else None
    if not isinstance(first, Mapping) or getattr(first.get("img"), "ndim", 0) != 4:
        return None
    names = [first[key][0] for key in ("dataset", "label", "instance") if key in first]
    return {
        "views": len(batch),
        "images": len(batch) * len(first["img"]),
        "shape": list(first["img"].shape),
        "name": "/".join(map(str, names)) or None,
    }


# Without gradients, a device holds about twice the images.
TEST_BATCH_FACTOR = 2

Resolutions = Annotated[Any, Rule("a list", lambda v: isinstance(v, list) and bool(v))]


def dynamic_loader(
    dataset: Any,
    max_images: Positive,
    views: ViewRange | None = None,
    resolutions: Resolutions | None = None,
    batch_size: Positive | None = None,
    for_testing: bool = False,
    shuffle: bool = True,
    drop_last: bool = False,
    seed: Count = 0,
    num_workers: WorkerCount = 0,
    prefetch_factor: Positive | None = None,
    persistent_workers: bool = False,
    pin_memory: bool = False,
    in_order: bool = True,
    timeout: Seconds = 0,
    collate_fn: Callback = None,
    worker_init_fn: Callback = None,
) -> Iterable[Any]:
    from dlprof.instrument.objects.datasets import find_dataset_hook
    from dlprof.loaders.sampling import rank_and_world_size

    views = views or find_dataset_hook(dataset, "views")
    resolutions = resolutions or find_dataset_hook(dataset, "resolutions")
    if not views or not resolutions:
        raise ConfigError(
            "loader=dynamic needs a dataset that is indexed by (sample, resolution, views). Use "
            "dataset=multiview, or for your own give loader.views and loader.resolutions."
        )
    fewest, most = int(np.min(views)), int(np.max(views))
    if for_testing and batch_size is None:
        batch_size = TEST_BATCH_FACTOR * max(1, max_images // most)
    batches = DynamicBatches(
        len(dataset),
        resolutions,
        (fewest, most),
        max_images,
        batch_size,
        shuffle,
        drop_last,
        seed,
        *rank_and_world_size(),
    )
    loader = build_dataloader(
        dataset,
        collate_fn,
        worker_init_fn,
        batch_sampler=batches,
        num_workers=num_workers,
        prefetch_factor=prefetch_factor,
        persistent_workers=persistent_workers,
        timeout=timeout,
        pin_memory=pin_memory,
        in_order=in_order,
    )
    loader.dlprof_describe_batch = describe_views
    loader.dlprof_settings = {"batch_size": batch_size, "max_images": max_images}
    return loader  # type: ignore[no-any-return]
