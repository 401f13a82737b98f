"""A plain function that returns a batch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import repeat, starmap
from typing import Any

from dlprof.capture.adapters.base import Adapter, LoaderSettings


@dataclass(frozen=True)
class BatchFunction:
    name: str
    place: str  # the file and line of its definition


@dataclass(frozen=True)
class Calls(BatchFunction):
    """An endless loader, for `dlprof.profile`."""

    function: Callable[[], Any]

    def __iter__(self) -> Iterator[Any]:
        return starmap(self.function, repeat(()))


class Function(Adapter):
    classes = (BatchFunction,)

    def settings(self, loader: Any) -> LoaderSettings:
        return {"num_workers": 0}

    def spelling(self, loader: Any) -> dict[str, str]:
        return {
            "processes": f"yield {loader.name}'s batches, still on the CPU, from an "
            "IterableDataset under DataLoader(batch_size=None, num_workers={})"
        }
