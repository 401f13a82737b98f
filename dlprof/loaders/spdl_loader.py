"""`loader=spdl`: the same batches as DataLoader's, made by threads of the main process."""

import itertools
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from time import perf_counter_ns
from typing import Any

from dlprof.config import targets
from dlprof.config.options import Callback, Config, Count, Positive
from dlprof.errors import ConfigError, missing_extra
from dlprof.instrument.dataloader.internals import pin


class SpdlLoader:
    """Loads a map-style dataset through an SPDL pipeline with `num_workers` threads."""

    start_method = "threads"
    dlprof_probe: Any = None  # set by the timing loop

    def __init__(
        self,
        dataset: Any,
        batch_size: Positive | None = 1,
        num_workers: Positive = 1,
        prefetch_factor: Positive = 2,
        pin_memory: bool = False,
        shuffle: bool = False,
        drop_last: bool = False,
        in_order: bool = True,
        sampler: Callback = None,
        batch_sampler: Callback = None,
        collate_fn: Callback = None,
        seed: Count = 0,
    ) -> None:
        import torch
        from torch.utils.data import BatchSampler, IterableDataset, default_collate

        from dlprof.instrument.objects.datasets import find_dataset_hook
        from dlprof.loaders.sampling import index_options

        if isinstance(dataset, IterableDataset):
            raise ConfigError(
                "loader=spdl needs a map-style dataset. Use loader=torch for a stream."
            )
        indices = index_options(
            dataset, batch_size, shuffle, drop_last, sampler, batch_sampler, seed
        )
        self.batch_sampler = (
            indices["batch_sampler"] if "batch_sampler" in indices else BatchSampler(**indices)
        )
        self.dataset, self.batch_size, self.drop_last = dataset, batch_size, drop_last
        self.num_workers, self.prefetch_factor = num_workers, prefetch_factor
        self.in_order = in_order
        self.pin_memory = pin_memory and torch.cuda.is_available()
        self._collate = (
            targets.function(collate_fn) or find_dataset_hook(dataset, "collate") or default_collate
        )
        self._numbers, self._thread = itertools.count(), threading.local()
        self._threads = ThreadPoolExecutor(num_workers, "spdl", self._start_thread)

    @staticmethod
    def check(options: Config) -> None:
        if options.get("batch_size", 1) is None and not options.get("batch_sampler"):
            raise ConfigError("batch_size: loader=spdl needs one, or a batch_sampler.")
        if find_spec("spdl") is None:
            raise missing_extra("_target_: loader=spdl", "spdl")

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        try:
            from spdl.pipeline import PipelineBuilder
        except ImportError as error:
            raise ConfigError(
                f"loader=spdl: spdl is installed but does not load ({error}). On Python 3.10, run: "
                "pip install 'spdl-core<0.4'"
            ) from error

        pipeline = (
            PipelineBuilder()
            .add_source(self.batch_sampler)
            .pipe(
                self._make,
                concurrency=self.num_workers,
                executor=self._threads,
                output_order="input" if self.in_order else "completion",
            )
            .add_sink(max(2, self.num_workers * (self.prefetch_factor - 1)))
            .build(num_threads=1)
        )
        with pipeline.auto_stop():
            for batch, batch_info in pipeline:
                if isinstance(batch, BaseException):
                    raise batch
                if batch_info:
                    self.dlprof_probe.batch_infos.append(batch_info)
                yield batch

    def _start_thread(self) -> None:
        import torch

        torch.set_num_threads(1)  # as in a worker process
        dataset, collate, loader_probe = self.dataset, self._collate, self.dlprof_probe
        if loader_probe is None:
            self._thread.fetcher = lambda indices: (collate([dataset[i] for i in indices]), None)
        else:
            self._thread.fetcher = loader_probe.thread_fetcher(
                next(self._numbers), dataset, collate
            )

    def _make(self, indices: Any) -> tuple[Any, Any]:
        try:
            batch, batch_info = self._thread.fetcher(indices)
        except BaseException as error:  # SPDL would log it and skip the batch
            return error, None
        if self.pin_memory:
            batch = pin(batch)
        if self.pin_memory and batch_info:
            batch_info.pin = perf_counter_ns() - batch_info.made
        return batch, batch_info
