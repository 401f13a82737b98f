"""What dlprof asks about a kind of loader."""

import sys
from collections.abc import Sequence
from typing import Any, Literal

from typing_extensions import TypedDict

from dlprof.records import schema


class LoaderSettings(TypedDict, total=False):
    batch_size: int | None
    num_workers: int | None
    workers_are: Literal["threads", "processes"]
    batches_ahead: int  # that it may have made before they are asked for
    in_order: bool


class Adapter:
    """As it is, it fits any iterable. Its methods may look at a loader, and must not change it."""

    # The loader's classes. A dotted name stands for one that may never be imported.
    classes: Sequence[type | str] = ()
    # The methods that return an iterator of batches, and those that return one batch.
    iter_methods: Sequence[str] = ("__iter__",)
    batch_methods: Sequence[str] = ()
    # The iterator is the loader, as where it is given its batch size.
    is_its_iterator = False
    # Parts of the names of its threads, if they start before it is iterated.
    thread_names: Sequence[str] = ()

    def matches(self, loader: Any) -> bool:
        return issubclass(type(loader), self.loaded_classes())

    def settings(self, loader: Any) -> LoaderSettings:
        """Those that are not attributes under DataLoader's names."""
        return {}

    def dataset(self, loader: Any) -> Any:
        return getattr(loader, "dataset", None)

    def count(self, batch: Any) -> int | None:
        """Its samples. With None they are counted from its shape."""
        return None

    def spelling(self, loader: Any) -> dict[str, str] | None:
        """How its user writes `num_workers`, and asks for worker `processes`, with {} for their
        number. None if its arguments are DataLoader's."""
        return {"num_workers": "num_workers={}", "processes": "a DataLoader with num_workers={}"}

    def cannot_tell(self, loader: Any) -> list[schema.Untold]:
        return ["samples", "handover", "schedule"]

    def data_loader(self, loader: Any) -> Any:
        """The torch DataLoader that makes its batches, if one does."""
        return None

    def passes_batches_on(self, loader: Any) -> bool:
        """Whether each of its batches is one that the probes saw that DataLoader make."""
        return False

    def known_as(self, loader: Any) -> Any:
        """The object whose variable gives it its name."""
        inner = self.data_loader(loader)
        return loader if inner is None else inner

    def configured_by(self, loader: Any) -> Any:
        """The object on whose line the workers are set."""
        return self.known_as(loader)

    def loaded_classes(self) -> tuple[type, ...]:
        found = (each if isinstance(each, type) else loaded(each) for each in self.classes)
        return tuple(each for each in found if isinstance(each, type))


def loaded(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    return getattr(sys.modules.get(module), "__dict__", {}).get(attribute)


def batches_of(samples: int, batch_size: int | None) -> int:
    return -(-samples // (batch_size or 1))
