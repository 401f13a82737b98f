"""SPDL's pipelines, and its DataLoader."""

import re
from typing import Any

from dlprof.capture.adapters.base import Adapter, LoaderSettings
from dlprof.probes.search import fields, is_a


class Spdl(Adapter):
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
