"""The generator that `.iter(batch_size)` of a Hugging Face dataset returns."""

from collections.abc import Mapping
from types import GeneratorType
from typing import Any

from dlprof.capture.adapters.base import Adapter, LoaderSettings


class HuggingFace(Adapter):
    classes = ("datasets.arrow_dataset.Dataset", "datasets.iterable_dataset.IterableDataset")
    iter_methods = ("iter",)
    is_its_iterator = True

    def matches(self, loader: Any) -> bool:
        is_named = type(loader) is GeneratorType and loader.__name__ == "iter"
        return is_named and super().matches(self.dataset(loader))

    def settings(self, loader: Any) -> LoaderSettings:
        return {"batch_size": _arguments(loader).get("batch_size"), "num_workers": 0}

    def dataset(self, loader: Any) -> Any:
        return _arguments(loader).get("self")

    def count(self, batch: Any) -> int:
        """It is a table, or a dict of columns."""
        return len(next(iter(batch.values()), ()) if isinstance(batch, Mapping) else batch)

    def spelling(self, loader: Any) -> dict[str, str]:
        return {"processes": "DataLoader(dataset, batch_size, num_workers={}) in place of .iter()"}

    def known_as(self, loader: Any) -> Any:
        return self.dataset(loader)

    def configured_by(self, loader: Any) -> Any:
        return loader


def _arguments(generator: Any) -> dict[str, Any]:
    return dict(generator.gi_frame.f_locals) if generator.gi_frame else {}
