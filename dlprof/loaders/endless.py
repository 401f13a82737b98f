"""Samplers of the detection pipeline."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np


class EndlessSampler:
    """Yields endless shuffles. Every rank draws the same ones, and takes every nth index."""

    def __init__(self, length: int, seed: int = 0, rank: int = 0, ranks: int = 1) -> None:
        self._length, self._seed, self._rank, self._ranks = length, seed, rank, ranks
        self._epoch = 0
        self.samples_per_epoch = -(-length // ranks)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[int]:
        generator = np.random.default_rng([self._seed, self._epoch])
        shuffles = (map(int, generator.permutation(self._length)) for _ in itertools.count())
        return itertools.islice(
            itertools.chain.from_iterable(shuffles), self._rank, None, self._ranks
        )


class AspectGroups:
    """A batch sampler that keeps wide and tall images apart, so that batches need less padding."""

    def __init__(self, sampler: Iterable[int], batch_size: int, is_wide: Any) -> None:
        self.sampler, self.batch_size, self._is_wide = sampler, batch_size, is_wide

    def __iter__(self) -> Iterator[list[int]]:
        groups: dict[bool, list[int]] = {}
        for index in self.sampler:
            is_wide = bool(self._is_wide[index])
            groups.setdefault(is_wide, []).append(index)
            if len(groups[is_wide]) == self.batch_size:
                yield groups.pop(is_wide)
        yield from groups.values()
