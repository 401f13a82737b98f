"""The `Adapter` interface, and the adapters for torch's DataLoader and for plain functions."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat, starmap
from typing import Any, Literal

from typing_extensions import TypedDict

from dlprof.instrument.core.proxies import original_of
from dlprof.instrument.dataloader.internals import has_thread_workers
from dlprof.instrument.objects.walk import fields
from dlprof.records import schema


class LoaderSettings(TypedDict, total=False):
    batch_size: int | None
    num_workers: int | None
    workers_are: Literal["threads", "processes"]
    batches_ahead: int  # that it may have made before they are asked for
    in_order: bool


class Adapter:
    """Tells dlprof how to time and describe one kind of loader. This base class fits any iterable.
    Its methods may inspect a loader, and must not change it."""

    # The loader's classes. A dotted name stands for one that may never be imported.
    classes: Sequence[type | str] = ()
    # The methods that return an iterator of batches, and those that return one batch.
    iter_methods: Sequence[str] = ("__iter__",)
    batch_methods: Sequence[str] = ()
    # Whether the iterator counts as the loader, as when iter() is what takes the batch size.
    is_its_iterator = False
    # Parts of the names of its threads, if they start before it is iterated.
    thread_names: Sequence[str] = ()

    def matches(self, loader: Any) -> bool:
        return issubclass(type(loader), self.loaded_classes())

    def settings(self, loader: Any) -> LoaderSettings:
        """Return the settings that are not attributes of `loader` under DataLoader's names."""
        return {}

    def dataset(self, loader: Any) -> Any:
        return getattr(loader, "dataset", None)

    def count(self, batch: Any) -> int | None:
        """Return the number of samples in `batch`, or None to have them counted from its shape."""
        return None

    def spelling(self, loader: Any) -> dict[str, str] | None:
        """Return the code that sets `num_workers`, and that asks for worker `processes`, with {}
        for their number. Return None if the loader's arguments are DataLoader's."""
        return {"num_workers": "num_workers={}", "processes": "a DataLoader with num_workers={}"}

    def cannot_tell(self, loader: Any) -> list[schema.Untold]:
        return ["samples", "handover", "schedule"]

    def data_loader(self, loader: Any) -> Any:
        """Return the torch DataLoader that makes the loader's batches, or None."""
        return None

    def passes_batches_on(self, loader: Any) -> bool:
        """Return whether each of the loader's batches is one that its probed DataLoader made."""
        return False

    def known_as(self, loader: Any) -> Any:
        """Return the object whose variable gives the loader its name."""
        inner = self.data_loader(loader)
        return loader if inner is None else inner

    def configured_by(self, loader: Any) -> Any:
        """Return the object that is built on the line where the workers are set."""
        return self.known_as(loader)

    def loaded_classes(self) -> tuple[type, ...]:
        found = (
            each if isinstance(each, type) else find_if_imported(each) for each in self.classes
        )
        return tuple(each for each in found if isinstance(each, type))


def find_if_imported(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    return getattr(sys.modules.get(module), "__dict__", {}).get(attribute)


def batch_count(samples: int, batch_size: int | None) -> int:
    return -(-samples // (batch_size or 1))


@dataclass(frozen=True)
class BatchFunction:
    name: str
    place: str  # the file and line of its definition


@dataclass(frozen=True)
class FunctionCalls(BatchFunction):
    """An endless loader that calls a function for each batch, for `dlprof.profile`."""

    function: Callable[[], Any]

    def __iter__(self) -> Iterator[Any]:
        return starmap(self.function, repeat(()))


class Function(Adapter):
    """Adapts a function that returns a batch at each call."""

    classes = (BatchFunction,)

    def settings(self, loader: Any) -> LoaderSettings:
        return {"num_workers": 0}

    def spelling(self, loader: Any) -> dict[str, str]:
        return {
            "processes": f"yield {loader.name}'s batches, still on the CPU, from an "
            "IterableDataset under DataLoader(batch_size=None, num_workers={})"
        }


class DataLoader(Adapter):
    """Adapts torch's DataLoader, which the probes can see into."""

    classes = ("torch.utils.data.dataloader.DataLoader",)

    def spelling(self, loader: Any) -> dict[str, str] | None:
        return None

    def cannot_tell(self, loader: Any) -> list[schema.Untold]:
        return []

    def data_loader(self, loader: Any) -> Any:
        return loader

    def passes_batches_on(self, loader: Any) -> bool:
        return True

    def known_as(self, loader: Any) -> Any:
        return original_of(super().known_as(loader))


class ThreadedDataLoader(Adapter):
    """Adapts a DataLoader whose workers are threads, as MONAI's and litdata's can be."""

    classes = DataLoader.classes

    def matches(self, loader: Any) -> bool:
        if not super().matches(loader):
            return False
        return has_thread_workers(loader) or bool(loader.num_workers and _is_litdatas(loader))

    def settings(self, loader: Any) -> LoaderSettings:
        return {"workers_are": "threads"}

    def spelling(self, loader: Any) -> dict[str, str]:
        switch = 'backend="process"' if _is_litdatas(loader) else "use_thread_workers=False"
        return {"num_workers": "num_workers={}", "processes": f"{switch} with num_workers={{}}"}

    def data_loader(self, loader: Any) -> Any:
        return loader


def _is_litdatas(loader: Any) -> bool:
    return fields(loader).get("_resolved_backend") == "thread"
