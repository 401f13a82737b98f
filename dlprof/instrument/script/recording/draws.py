"""Gives each sample a random state of its own, whichever worker makes it, or else notes the
states that the script gives its workers."""

import itertools
import json
import os
import pickle
import random
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from dlprof.instrument.core.hooks import Call
from dlprof.instrument.dataloader import internals
from dlprof.instrument.objects.generators import RandomStates, generators_of, reseed
from dlprof.instrument.script.recording import FOLDER, plan
from dlprof.instrument.script.recording.seeds import seed_for
from dlprof.wire.journal import unique_name

WATCHED_BATCHES = 8


class EpochIndices(list[Any]):
    """A batch's indices, with the number of their epoch for the worker."""

    epoch = 0


class _SampleSeeder:
    """Reseeds one fetcher for each sample: by its index, or by its position in a stream."""

    def __init__(self, fetcher: Any) -> None:
        self._roots = [fetcher.dataset, fetcher.collate_fn]
        self._generators = generators_of(self._roots)
        self._is_stream, self._positions = internals.fetches_a_stream(fetcher), itertools.count()
        self._epoch = self._seed = self._progress = self._batches = 0

    def fetch(self, fetch: Callable[[Any], Any], index: Any) -> Any:
        batch = self._seeded(fetch, index)
        self._batches += 1
        if self._batches == 1:  # a dataset may make its generator at its first sample
            known, self._generators = len(self._generators), generators_of(self._roots)
            if len(self._generators) > known and not self._is_stream:
                batch = self._seeded(fetch, index)
        return batch

    def _seeded(self, fetch: Callable[[Any], Any], index: Any) -> Any:
        if isinstance(index, EpochIndices):
            self._epoch, index = index.epoch, list(index)
        is_list = isinstance(index, list)
        self._begin(list.copy(index) if is_list else index)
        batch_seed, self._progress = self._seed, 0
        batch = fetch(
            _SeededIndices(index, self._each) if is_list and plan().is_by_sample else index
        )
        self._note_progress()
        assert FOLDER
        with (FOLDER / f"{os.getpid()}.draws").open("a") as file:
            print(json.dumps([str(batch_seed), str(self._progress)]), file=file)
        return batch

    def _each(self, indices: list[Any]) -> Iterator[Any]:
        for index in indices:
            self._begin(index)
            yield index
            self._note_progress()
        self._begin(("collate", list.copy(indices)))

    def _begin(self, place: Any) -> None:
        if self._is_stream:
            place = None if plan().is_one_state else next(self._positions)
        self._seed = seed_for(self._epoch, _plain_index(place))
        reseed(self._seed, self._generators)

    def _note_progress(self) -> None:
        following = random.random(), np.random.random(), torch.rand((), device="cpu").item()
        self._progress = zlib.crc32(repr(following).encode(), self._progress)


def _plain_index(place: Any) -> Any:
    """Convert an index to plain Python values, so that every integer type gives the same seed."""
    if isinstance(place, list | tuple):
        return list(map(_plain_index, place))
    return place.tolist() if hasattr(place, "tolist") else place


class _SeededIndices(list[Any]):
    def __init__(self, indices: list[Any], each: Callable[[list[Any]], Iterator[Any]]) -> None:
        super().__init__(list.copy(indices))
        self._indices, self._each = indices, each

    def __iter__(self) -> Iterator[Any]:
        return self._each(self._indices)


def fetch(proceed: Call, fetcher: Any, possibly_batched_index: Any) -> Any:
    if not hasattr(fetcher, "_dlprof_draws"):
        fetcher._dlprof_draws = (_SampleSeeder if plan().is_aligned else _StartStateRecorder)(
            fetcher
        )
    return fetcher._dlprof_draws.fetch(partial(proceed, fetcher), possibly_batched_index)


class _StartStateRecorder:
    """Records the initial states of the generators that one worker draws from in one epoch."""

    def __init__(self, fetcher: Any) -> None:
        self._marker, self._name = (
            RandomStates([fetcher.dataset, fetcher.collate_fn]),
            unique_name(),
        )
        # A stream's first batch may draw on a generator that its workers share by design.
        self._batches = -internals.fetches_a_stream(fetcher)
        self._unused: dict[int, int] = {}

    def fetch(self, fetch: Callable[[Any], Any], index: Any) -> Any:
        self._batches += 1
        if self._batches == 1:
            self._unused = dict(enumerate(self._states()))
        if not 1 <= self._batches <= WATCHED_BATCHES:
            return fetch(index)
        before, batch = self._states(), fetch(index)
        for nth, state in enumerate(self._states()):
            if state != before[nth] and nth in self._unused:
                assert FOLDER
                with (FOLDER / f"{os.getpid()}.starts").open("a") as file:
                    print(json.dumps([self._name, self._unused.pop(nth)]), file=file)
        return batch

    def _states(self) -> list[int]:
        return [zlib.crc32(pickle.dumps(each)) for each in self._marker.mark()]


def seed_stream(proceed: Call, fetcher: Any, dataset: Any, *args: Any, **kwargs: Any) -> None:
    """Seed before a stream's __iter__ is called, since it may shuffle there."""
    reseed(seed_for("stream"), generators_of([dataset]))
    proceed(fetcher, dataset, *args, **kwargs)
