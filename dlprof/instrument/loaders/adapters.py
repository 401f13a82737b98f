"""Adapters for other libraries' loaders, and the list of all adapters. None imports its library."""

import re
from collections.abc import Iterator, Mapping
from types import GeneratorType
from typing import Any

from dlprof.instrument.loaders.base import (
    Adapter,
    DataLoader,
    Function,
    LoaderSettings,
    ThreadedDataLoader,
    batch_count,
)
from dlprof.instrument.objects.walk import fields, is_a, pipeline_stages
from dlprof.records import schema


class Accelerate(DataLoader):
    """Adapts the loaders that Accelerate's prepare() wraps around a DataLoader."""

    classes = (
        "accelerate.data_loader.DataLoaderShard",
        "accelerate.data_loader.DataLoaderDispatcher",
    )  # type: ignore[assignment]

    def matches(self, loader: Any) -> bool:
        return super().matches(loader) and "base_dataloader" in fields(loader)

    def data_loader(self, loader: Any) -> Any:
        return fields(loader)["base_dataloader"]

    def passes_batches_on(self, loader: Any) -> bool:
        """Return True unless the loader skips batches, or rank 0 may deal them out to others."""
        own = fields(loader)
        ranks = getattr(own.get("state"), "num_processes", 1)
        return ranks == 1 and not own.get("skip_batches")


class WebLoader(DataLoader):
    """Adapts a WebDataset pipeline whose first stage is a DataLoader."""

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
    """Return the batch size of each of the pipeline's batching stages."""
    return [
        next(iter(own["args"]), own["kw"].get("batchsize"))
        for own in map(fields, pipeline_stages(pipeline))
        if getattr(own.get("f"), "__name__", None) == "_batched"
    ]


class Nodes(Adapter):
    """Adapts a `torchdata.nodes` loader or node."""

    classes = ("torchdata.nodes.loader.Loader", "torchdata.nodes.base_node.BaseNode")
    batch_methods = ("__next__",)
    thread_names = ("_apply_udf", "_populate_queue")

    def settings(self, loader: Any) -> LoaderSettings:
        size, ahead = None, 0
        for node in _nodes_of(loader):
            own = fields(node)
            ahead += batch_count(own.get("prefetch_factor") or 2 * own.get("num_workers", 0), size)
            if size is None and is_a(node, "Batcher"):
                size = own["batch_size"]
        mapper = fields(_widest_mapper(loader))
        return {
            "batch_size": size,
            "num_workers": mapper.get("num_workers", 0),
            "workers_are": "processes" if mapper.get("method") == "process" else "threads",
            "batches_ahead": ahead,
            "in_order": mapper.get("in_order", True),
        }

    def spelling(self, loader: Any) -> dict[str, str]:
        return {
            "num_workers": "ParallelMapper(num_workers={})",
            "processes": 'ParallelMapper(method="process", num_workers={})',
        }

    def configured_by(self, loader: Any) -> Any:
        mapper = _widest_mapper(loader)
        return loader if mapper is None else mapper


def _nodes_of(loader: Any) -> Iterator[Any]:
    """Yield the loader's nodes, from the last to the first."""
    node = fields(loader).get("root", loader)
    while is_a(node, "BaseNode"):
        yield node
        own = fields(node)
        node = own.get("source")
        if own.get("prebatch"):  # its Batcher is undone again
            node = fields(node).get("source")


def _widest_mapper(loader: Any) -> Any:
    mappers = (node for node in _nodes_of(loader) if fields(node).get("num_workers"))
    return max(mappers, key=lambda node: fields(node)["num_workers"], default=None)


# Grain's read options for a MapDataset that is iterated directly.
DEFAULT_THREADS, DEFAULT_BUFFER = 16, 500


class Grain(Adapter):
    """Adapts Grain's datasets and its DataLoader."""

    classes = (
        "grain._src.python.dataset.dataset.MapDataset",
        "grain._src.python.dataset.dataset.IterDataset",
        "grain._src.python.data_loader.DataLoader",
    )
    thread_names = ("grain-",)

    def settings(self, loader: Any) -> LoaderSettings:
        size, processes = None, 0
        threads, ahead = (DEFAULT_THREADS, DEFAULT_BUFFER) if is_a(loader, "MapDataset") else (0, 0)
        for own in map(fields, _grain_steps(loader)):
            size = size or own.get("_batch_size")
            if shards := _shards(own):
                processes = len(shards)
                ahead += batch_count(2 * processes * shards[0]._buffer_size, size)
            elif options := own.get("_read_options"):
                threads = options.num_threads if options.prefetch_buffer_size else 0
                reach = options.prefetch_buffer_size * max(1, processes) if threads else 0
                ahead += batch_count(reach, size)
        return {
            "batch_size": size,
            "num_workers": processes or threads,
            "workers_are": "processes" if processes else "threads",
            "batches_ahead": ahead,
        }

    def spelling(self, loader: Any) -> dict[str, str]:
        processes = "mp_prefetch(MultiprocessingOptions(num_workers={}))"
        if is_a(loader, "DataLoader"):
            processes = "worker_count={}"
        has_threads = self.settings(loader)["workers_are"] == "threads"
        workers = "ReadOptions(num_threads={})" if has_threads else processes
        return {"num_workers": workers, "processes": processes}


def _grain_steps(loader: Any) -> Iterator[Any]:
    """Yield the loader's steps from the last to the first, along one of its sources."""
    dataset = fields(loader).get("_dataset") if is_a(loader, "DataLoader") else loader
    while dataset is not None:
        yield dataset
        own = fields(dataset)
        dataset = next(iter(_shards(own) or own.get("_parents") or ()), None)


def _shards(own: dict[str, Any]) -> list[Any]:
    """Return the datasets that mp_prefetch() interleaves, one for each process, if any."""
    parts = own.get("_datasets")
    is_one = type(parts) is list and parts and is_a(parts[0], "ProcessPrefetchIterDataset")
    return parts if is_one else []  # type: ignore[return-value]


class HuggingFace(Adapter):
    """Adapts the generator that a Hugging Face dataset's iter(batch_size) returns."""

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
        """Count the rows of a batch, which is a table or a dict of columns."""
        return len(next(iter(batch.values()), ()) if isinstance(batch, Mapping) else batch)

    def spelling(self, loader: Any) -> dict[str, str]:
        return {"processes": "DataLoader(dataset, batch_size, num_workers={}) in place of .iter()"}

    def known_as(self, loader: Any) -> Any:
        return self.dataset(loader)

    def configured_by(self, loader: Any) -> Any:
        return loader


def _arguments(generator: Any) -> dict[str, Any]:
    return dict(generator.gi_frame.f_locals) if generator.gi_frame else {}


class Spdl(Adapter):
    """Adapts SPDL's Pipeline and DataLoader."""

    classes = ("spdl.pipeline._pipeline.Pipeline", "spdl.dataloader._dataloader.DataLoader")
    iter_methods = ("__iter__", "get_iterator")
    batch_methods = ("get_item",)
    thread_names = ("spdl_",)

    def settings(self, loader: Any) -> LoaderSettings:
        if is_a(loader, "DataLoader"):
            own = fields(loader)
            size, threads, sink = own["_batch_size"], own["_num_threads"], own["_buffer_size"]
        else:  # a pipeline keeps only the text of its config
            sizes, sinks = _numbers(loader, r"aggregate\(\D*"), _numbers(loader, "buffer_size=")
            size, sink = sizes[-1] if sizes else None, max(sinks, default=0)
            threads = max(_numbers(loader, "concurrency="), default=1)
        return {
            "batch_size": size,
            "num_workers": threads,
            "workers_are": "threads",
            "batches_ahead": sink + 2,
        }

    def spelling(self, loader: Any) -> dict[str, str]:
        processes = "pipe(executor=ProcessPoolExecutor({0}), concurrency={0})"
        if is_a(loader, "DataLoader"):
            return {"num_workers": "num_threads={}", "processes": f"a pipeline with {processes}"}
        workers = "pipe(concurrency={0}) with build(num_threads={0})"
        return {"num_workers": workers, "processes": processes}


def _numbers(pipeline: Any, after: str) -> list[int]:
    return [int(number) for number in re.findall(rf"{after}(\d+)", str(pipeline))]


LIBRARY_ADAPTERS = (Accelerate(), WebLoader(), Nodes(), Grain(), HuggingFace(), Spdl())
# The first that matches is used, and users' own are put in front.
ADAPTERS: list[Adapter] = [Function(), *LIBRARY_ADAPTERS, ThreadedDataLoader(), DataLoader()]


def adapter_for(loader: Any) -> Adapter:
    return next((adapter for adapter in ADAPTERS if adapter.matches(loader)), Adapter())
