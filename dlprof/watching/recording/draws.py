"""Gives each sample a random state of its own, whichever worker makes it, and when."""

import itertools
import json
import os
import random
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from dlprof.probes.generators import generators_near
from dlprof.watching.recording import FOLDER, plan
from dlprof.watching.recording.seeds import seed_for

Fetch = Callable[[Any, Any], Any]


def reseed(seed: int, others: Iterable[Any] = ()) -> None:
    generators: list[Any] = [random, np.random, torch.default_generator, *others]
    for generator in generators:
        if isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        else:
            generator.seed(seed)


class _Draws:
    """Of one fetcher. A sample is known by its index, and a stream's by its position."""

    def __init__(self, fetcher: Any, is_stream: bool) -> None:
        found = generators_near([fetcher.dataset, fetcher.collate_fn])
        self._generators = [generator for _, generator in found]
        self._is_stream, self._positions = is_stream, itertools.count()
        self._seed = self._progress = 0

    def fetch(self, fetch: Callable[[Any], Any], index: Any) -> Any:
        is_list = isinstance(index, list)
        self._begin(list.copy(index) if is_list else index)
        batch_seed, self._progress = self._seed, 0
        batch = fetch(_Indices(index, self._each) if is_list and plan().is_by_sample else index)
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
        self._seed = seed_for(_spelled(place))
        reseed(self._seed, self._generators)

    def _note_progress(self) -> None:
        following = random.random(), np.random.random(), torch.rand((), device="cpu").item()
        self._progress = zlib.crc32(repr(following).encode(), self._progress)


def _spelled(place: Any) -> Any:
    """The same for an index of any integer type."""
    if isinstance(place, list | tuple):
        return list(map(_spelled, place))
    return place.tolist() if hasattr(place, "tolist") else place


class _Indices(list[Any]):
    def __init__(self, indices: list[Any], each: Callable[[list[Any]], Iterator[Any]]) -> None:
        super().__init__(list.copy(indices))
        self._indices, self._each = indices, each

    def __iter__(self) -> Iterator[Any]:
        return self._each(self._indices)


def fetch_hook(torchs_fetch: Fetch) -> Fetch:
    def fetch(self: Any, possibly_batched_index: Any) -> Any:
        index, is_stream = possibly_batched_index, hasattr(self, "dataset_iter")
        if not hasattr(self, "_dlprof_draws"):
            if not is_stream and isinstance(index, int | list):  # it may make a generator now
                torchs_fetch(self, list.copy(index) if isinstance(index, list) else index)
            self._dlprof_draws = _Draws(self, is_stream)
        return self._dlprof_draws.fetch(lambda chosen: torchs_fetch(self, chosen), index)

    return fetch


def stream_hook(torchs_init: Callable[..., None]) -> Callable[..., None]:
    """A stream may shuffle in its __iter__, which the fetcher calls as it is made."""

    def init(self: Any, dataset: Any, *args: Any, **kwargs: Any) -> None:
        reseed(seed_for("stream"), (generator for _, generator in generators_near([dataset])))
        torchs_init(self, dataset, *args, **kwargs)

    return init
