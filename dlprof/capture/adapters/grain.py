"""Grain's datasets and its DataLoader."""

from collections.abc import Iterator
from typing import Any

from dlprof.capture.adapters.base import Adapter, LoaderSettings, batches_of
from dlprof.probes.search import fields, is_a

# Of a MapDataset that is iterated as it is.
DEFAULT_THREADS, DEFAULT_BUFFER = 16, 500


class Grain(Adapter):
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
                ahead += batches_of(2 * processes * shards[0]._buffer_size, size)
            elif options := own.get("_read_options"):
                threads = options.num_threads if options.prefetch_buffer_size else 0
                reach = options.prefetch_buffer_size * max(1, processes) if threads else 0
                ahead += batches_of(reach, size)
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
    """From the last step to the first, along one of its sources."""
    dataset = fields(loader).get("_dataset") if is_a(loader, "DataLoader") else loader
    while dataset is not None:
        yield dataset
        own = fields(dataset)
        dataset = next(iter(_shards(own) or own.get("_parents") or ()), None)


def _shards(own: dict[str, Any]) -> list[Any]:
    """mp_prefetch() interleaves a dataset for each process."""
    parts = own.get("_datasets")
    is_one = type(parts) is list and parts and is_a(parts[0], "ProcessPrefetchIterDataset")
    return parts if is_one else []  # type: ignore[return-value]
