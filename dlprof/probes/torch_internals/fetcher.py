"""Runs torch's own fetcher under a maker, and tells that of each sample and of collating."""

import functools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from dlprof.probes.counting import count_indices, count_samples
from dlprof.probes.guard import quietly, safely
from dlprof.probes.maker import Maker, Receipt
from dlprof.probes.passes import Pass
from dlprof.probes.sources import reads_batches
from dlprof.probes.torch_internals import hooks
from dlprof.probes.torch_internals.hooks import Layer
from dlprof.wire.rows import NONE

Fetch = Callable[[Any, Any], Any]


class _ThisThread(threading.local):
    is_inside = False  # a tapped loader, so that any other is its dataset's own business


this_thread = _ThisThread()


class _Indices(list[Any]):
    """A batch's indices that tell the maker as each one is taken."""

    maker: Maker

    def __iter__(self) -> Iterator[Any]:
        return self.maker.each_quickly(self.copy())


class FetchProbe:
    """The fetcher keeps it, so that the user's objects live no longer than they would."""

    def __init__(self, maker: Maker, fetcher: Any, receipts: deque[Receipt]) -> None:
        self._maker, self._pass = maker, Pass(fetcher.dataset, fetcher.collate_fn)
        self._takes_one_by_one = self._pass.is_stream or not reads_batches(fetcher.dataset)
        self.receipts = receipts
        fetcher._dlprof_probe = self

    def fetch(self, torchs_fetch: Fetch, fetcher: Any, index: Any) -> Any:
        maker = self._maker
        if not maker.turn.acquire(False):
            return torchs_fetch(fetcher, index)
        collate = fetcher.collate_fn
        try:
            way = self._fetch_batched if fetcher.auto_collation else self._fetch_unbatched
            fetch = functools.partial(way, torchs_fetch, fetcher, collate)
            batch, receipt = maker.make(self._pass, fetch, index)
            if receipt:
                self.receipts.append(receipt)
            return batch
        finally:
            fetcher.collate_fn = collate
            maker.turn.release()

    def _fetch_batched(self, torchs_fetch: Fetch, fetcher: Any, collate: Any, index: Any) -> Any:
        maker, thread = self._maker, threading.get_ident()

        def collate_under_maker(data: Any) -> Any:
            if threading.get_ident() != thread:
                return collate(data)
            counted = data if self._takes_one_by_one else index
            samples = len(counted) if type(counted) is list else quietly(len, counted)
            return maker.collate(collate, data, NONE if samples is None else samples)

        fetcher.collate_fn = collate_under_maker
        if not self._takes_one_by_one:
            safely(maker.all_at_once, index)
            return torchs_fetch(fetcher, index)
        if type(index) not in (list, tuple, range) and not hasattr(index, "ndim"):
            return torchs_fetch(fetcher, index)  # a generator, say, must be read when torch would
        indices = _Indices(index)
        indices.maker = maker
        return torchs_fetch(fetcher, indices)

    def _fetch_unbatched(self, torchs_fetch: Fetch, fetcher: Any, collate: Any, index: Any) -> Any:
        maker, thread = self._maker, threading.get_ident()
        samples = safely(count_indices, index) or 1
        reading = maker.each([index] if samples == 1 else [])
        if samples == 1:
            next(reading)
        else:
            safely(maker.all_at_once, index)

        def convert_under_maker(data: Any) -> Any:
            if threading.get_ident() != thread:
                return collate(data)
            next(reading, None)
            counted = safely(count_samples, data) if self._pass.is_stream else samples
            return maker.collate(collate, data, counted or 1)

        fetcher.collate_fn = convert_under_maker
        return torchs_fetch(fetcher, index)


def hook_fetchers(undo: ExitStack) -> None:
    for hook in (hooks.FETCH_BY_INDEX, hooks.FETCH_FROM_STREAM):
        hook.subscribe(Layer.PROBES, _fetch, undo)


def _fetch(proceed: Fetch, fetcher: Any, possibly_batched_index: Any) -> Any:
    probe, was_inside = fetcher.__dict__.get("_dlprof_probe"), this_thread.is_inside
    if probe is None:
        return proceed(fetcher, possibly_batched_index)
    this_thread.is_inside = True
    try:
        return probe.fetch(proceed, fetcher, possibly_batched_index)
    finally:
        this_thread.is_inside = was_inside
