"""Datasets that wrap others. An index may be a tuple that starts with the sample's number."""

import itertools
from bisect import bisect_right
from typing import Any

import numpy as np

from dlprof.config.options import Config, Count, Positive, Target
from dlprof.datasets.randomness import Seeded
from dlprof.errors import ConfigError


class _Mix:
    datasets: list[Any]

    def __len__(self) -> int:
        raise NotImplementedError

    def _source(self, sample: int) -> tuple[Any, int]:
        raise NotImplementedError

    def __getitem__(self, index: Any) -> Any:
        dataset, inner = self._resolve(index)
        return dataset[inner]

    def set_epoch(self, epoch: int) -> None:
        for dataset in self.datasets:
            if hasattr(dataset, "set_epoch"):
                dataset.set_epoch(epoch)

    def dlprof_file(self, index: Any) -> str | None:
        from dlprof.instrument.objects.datasets import locator

        dataset, inner = self._resolve(index)
        locate = locator(dataset)
        return locate(inner) if locate else None

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({len(self):,} samples of {', '.join(map(repr, self.datasets))})"
        )

    def _resolve(self, index: Any) -> tuple[Any, Any]:
        sample, *rest = index if isinstance(index, tuple) else (index,)
        if not 0 <= sample < len(self):
            raise IndexError(f"no sample {sample} among {len(self)}")
        dataset, inner = self._source(sample)
        return dataset, (inner, *rest) if rest else inner


class Concat(_Mix):
    """Joins several datasets end to end."""

    def __init__(self, datasets: list[Target]) -> None:
        self.datasets = datasets
        self._starts = list(itertools.accumulate(map(len, datasets), initial=0))

    @staticmethod
    def check(options: Config) -> None:
        if not options["datasets"]:
            raise ConfigError("datasets: the list is empty; give at least one.")

    def __len__(self) -> int:
        return self._starts[-1]

    def _source(self, sample: int) -> tuple[Any, int]:
        nth = bisect_right(self._starts, sample) - 1
        return self.datasets[nth], sample - self._starts[nth]


class Repeat(_Mix):
    """Repeats a dataset `times` times in each epoch."""

    def __init__(self, dataset: Target, times: Positive) -> None:
        self.datasets, self._times = [dataset], times

    def __len__(self) -> int:
        return len(self.datasets[0]) * self._times

    def _source(self, sample: int) -> tuple[Any, int]:
        return self.datasets[0], sample % len(self.datasets[0])


class SamplesPerEpoch(_Mix):
    """Draws `samples` samples an epoch from a new seeded permutation, repeated if too short."""

    def __init__(self, dataset: Target, samples: Positive, seed: Count = 0) -> None:
        self.datasets, self._samples = [dataset], samples
        self._random = Seeded(seed)
        self._order: tuple[int, Any] = -1, None

    def __len__(self) -> int:
        return self._samples

    def set_epoch(self, epoch: int) -> None:
        self._random.set_epoch(epoch)
        super().set_epoch(epoch)

    def _source(self, sample: int) -> tuple[Any, int]:
        if self._order[0] != (epoch := self._random.epoch):
            length = len(self.datasets[0])
            order = self._random.generator(0).choice(
                length, min(length, self._samples), replace=False
            )
            self._order = epoch, np.resize(order, self._samples)
        return self.datasets[0], int(self._order[1][sample])
