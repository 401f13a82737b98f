"""One thread in each worker for torch, OpenCV, BLAS and OpenMP."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dlprof.fixes.base import Candidate, Fix, FixContext, LoaderHooks

THREADS_BY_HAND = """\
def one_thread(worker):
    torch.set_num_threads(1)
    threadpoolctl.threadpool_limits(1){}
DataLoader(..., worker_init_fn=one_thread)"""


@dataclass(frozen=True)
class WorkerThreads(Fix):
    name = "worker_threads"
    waits_for_workers = True

    @classmethod
    def candidates(cls, context: FixContext) -> Iterator[Candidate]:
        if "thread_oversubscription" in context.profile["findings"]:
            opencv = "\n    cv2.setNumThreads(1)" if "cv2" in sys.modules else ""
            yield Candidate(
                cls(), "one thread in each worker", "loader", THREADS_BY_HAND.format(opencv)
            )

    def install(self, loader: Any, fixes: Sequence[Fix]) -> LoaderHooks:
        return LoaderHooks(start_worker=_use_one_thread)


def _use_one_thread(_dataset: Any) -> None:
    import torch
    from threadpoolctl import threadpool_limits

    torch.set_num_threads(1)
    threadpool_limits(1)
    if opencv := sys.modules.get("cv2"):
        opencv.setNumThreads(1)
