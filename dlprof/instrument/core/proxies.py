"""The proxies that fixes put in place of the user's objects, so that probes can unwrap them."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from dlprof.instrument.core.side_table import SideTable

_originals: "SideTable[weakref.ref[Any]]" = SideTable()


def note_copy(copy: Any, loader: Any) -> None:
    """Record that `copy` is iterated in place of `loader`."""
    _originals.put(copy, _originals.get(id(loader)) or weakref.ref(loader))


def is_copy(loader: Any) -> bool:
    return id(loader) in _originals


def original_of(loader: Any) -> Any:
    """Return the user's loader that `loader` is a copy of, or else `loader` itself."""
    original = _originals[id(loader)]() if is_copy(loader) else None
    return loader if original is None else original


@dataclass(frozen=True)
class DatasetProxy:
    """Replaces the dataset in torch's fetcher. `get_worker_info().dataset` is still the user's."""

    dataset: Any
    read: Callable[[Any], Any]  # gives the samples at some indices
    reads_one_by_one: bool

    def __getitems__(self, indices: Any) -> Any:
        return self.read(indices)

    def __getitem__(self, index: Any) -> Any:
        return self.read([index])[0]

    def __iter__(self) -> Iterator[Any]:
        """Iterate a stream, each of whose samples has the index None."""
        return self

    def __next__(self) -> Any:
        return self[None]


class SamplerProxy:
    """Replaces the sampler in torch's iterator. Its copied attributes serve to describe it."""

    def __init__(self, sampler: Any, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self.proxied = sampler
