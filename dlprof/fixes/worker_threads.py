"""One thread in each worker for torch, OpenCV, BLAS and OpenMP."""

import sys
from dataclasses import dataclass
from typing import Any

from dlprof.fixes.base import Fix, Specimen, Suggestion

BY_HAND = """\
def one_thread(worker):
    torch.set_num_threads(1)
    threadpoolctl.threadpool_limits(1){}
DataLoader(..., worker_init_fn=one_thread)"""


@dataclass(frozen=True)
class WorkerThreads(Fix):
    name = "worker_threads"
    findings = ("thread_oversubscription",)

    @classmethod
    def suggest(cls, specimen: Specimen) -> Suggestion | None:
        opencv = "\n    cv2.setNumThreads(1)" if "cv2" in sys.modules else ""
        return Suggestion(cls(), "one thread in each worker", "loader", BY_HAND.format(opencv))

    def start_worker(self, dataset: Any) -> None:
        import torch
        from threadpoolctl import threadpool_limits

        torch.set_num_threads(1)
        threadpool_limits(1)
        if opencv := sys.modules.get("cv2"):
            opencv.setNumThreads(1)
