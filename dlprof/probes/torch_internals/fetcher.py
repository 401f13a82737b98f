"""A stand-in for torch's fetcher, which tells a maker of each sample and of collating."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import IterableDataset

from dlprof.probes.maker import Maker, Receipt
from dlprof.probes.sources import reads_batches
from dlprof.probes.structure import count_indices, count_samples
from dlprof.probes.torch_internals.originals import original


class _Indices(list[Any]):
    """A batch's indices that tell the maker as each one is taken."""

    maker: Maker

    def __iter__(self) -> Iterator[Any]:
        return self.maker.each_quickly(self.copy())


class Fetcher:
    """Runs torch's own fetcher under a maker."""

    def __init__(self, maker_for: Callable[[Any], Maker], *args: Any) -> None:
        _, dataset, self._is_batched, self._collate, *_ = args
        self._maker = maker_for(dataset)
        self._maker.begin_pass(self._collate)  # before a stream's __iter__ runs
        self._inner = original["_DatasetKind.create_fetcher"](*args)
        self._is_stream = isinstance(dataset, IterableDataset)
        self._takes_one_by_one = self._is_stream or not reads_batches(dataset)
        self.receipt: Receipt | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def fetch(self, index: Any) -> Any:
        self.receipt = None
        batch, self.receipt = self._maker.make(self._fetch, index)
        return batch

    def _fetch(self, index: Any) -> Any:
        maker, inner, collate = self._maker, self._inner, self._collate
        if not self._is_batched:
            return self._fetch_unbatched(index)
        if self._is_stream:
            inner.collate_fn = lambda data: maker.collate(collate, data, len(data))
        else:
            index = index if hasattr(index, "__len__") else list(index)
            inner.collate_fn = lambda data: maker.collate(collate, data, len(index))
        if not self._takes_one_by_one:
            maker.all_at_once(index)
            return inner.fetch(index)
        indices = _Indices(index)
        indices.maker = maker
        return inner.fetch(indices)

    def _fetch_unbatched(self, index: Any) -> Any:
        maker, collate, is_stream = self._maker, self._collate, self._is_stream
        samples = count_indices(index)
        reading = maker.each([index] if samples == 1 else [])
        if samples == 1:
            next(reading)
        else:
            maker.all_at_once(index)

        def convert(data: Any) -> Any:
            next(reading, None)
            return maker.collate(collate, data, count_samples(data) if is_stream else samples)

        self._inner.collate_fn = convert
        return self._inner.fetch(index)
