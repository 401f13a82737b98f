"""WebDataset's WebLoader, whose further stages may take a DataLoader's batches apart."""

from typing import Any

from dlprof.capture.adapters.base import LoaderSettings
from dlprof.capture.adapters.dataloader import DataLoader
from dlprof.probes.search import fields, is_a, pipeline_stages
from dlprof.records import schema


class WebLoader(DataLoader):
    classes = ("webdataset.pipeline.DataPipeline",)

    def matches(self, loader: Any) -> bool:
        return super().matches(loader) and self.data_loader(loader) is not None

    def settings(self, loader: Any) -> LoaderSettings:
        inner = self.data_loader(loader)
        sizes = [*_sizes(inner.dataset), inner.batch_size, *_sizes(loader)]
        return {"batch_size": next(filter(None, reversed(sizes)), None)}

    def dataset(self, loader: Any) -> Any:
        return self.data_loader(loader).dataset

    def cannot_tell(self, loader: Any) -> list[schema.Untold]:
        return [] if self.passes_batches_on(loader) else ["schedule"]

    def data_loader(self, loader: Any) -> Any:
        first = next(iter(pipeline_stages(loader)), None)
        return first if is_a(first, "DataLoader") else None

    def passes_batches_on(self, loader: Any) -> bool:
        return len(pipeline_stages(loader)) == 1


def _sizes(pipeline: Any) -> list[int | None]:
    """Of its batching stages."""
    return [
        next(iter(own["args"]), own["kw"].get("batchsize"))
        for own in map(fields, pipeline_stages(pipeline))
        if getattr(own.get("f"), "__name__", None) == "_batched"
    ]
