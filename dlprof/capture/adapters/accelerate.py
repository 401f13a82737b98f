"""Accelerate's prepared loaders, which Hugging Face's Trainer uses. They fetch one batch ahead."""

from typing import Any

from dlprof.capture.adapters.dataloader import DataLoader
from dlprof.probes.search import fields


class Accelerate(DataLoader):
    classes = (
        "accelerate.data_loader.DataLoaderShard",
        "accelerate.data_loader.DataLoaderDispatcher",
    )  # type: ignore[assignment]

    def matches(self, loader: Any) -> bool:
        return super().matches(loader) and "base_dataloader" in fields(loader)

    def data_loader(self, loader: Any) -> Any:
        return fields(loader)["base_dataloader"]

    def passes_batches_on(self, loader: Any) -> bool:
        """Unless it skips some, or rank 0 deals them out."""
        own = fields(loader)
        ranks = getattr(own.get("state"), "num_processes", 1)
        return ranks == 1 and not own.get("skip_batches")
