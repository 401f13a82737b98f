"""Multi-view batches: a list with a dict for each view, each collated over the samples."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from dlprof.records import schema

Index = tuple[int, Any, int]  # sample, resolution, views


class DynamicBatches:
    """Each batch draws a resolution and a view count, and holds as many samples as fit within
    `max_images`. Every rank draws the same batches, and they take them in turn."""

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
        """With a `batch_size`, every batch has that size, the first resolution and most views."""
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
    """The view count, image count, shape and first name of a batch of this kind."""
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
