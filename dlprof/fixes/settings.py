"""The fixes that only change settings, of the loader or of its worker processes."""

import ctypes
import gc
import mmap
import os
import platform
import resource
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from dlprof.config.options import MOST_WORKERS, WorkerCount, whole_number
from dlprof.fixes.base import Candidate, Fix, FixContext, LoaderHooks, SearchState
from dlprof.system.machine import allowed_cpus, cpu_quota

OF_A_STREAM = "a stream's samples depend on its workers"
TO_THE_MAIN_PROCESS = "without workers, the dataset and the loop would see each other's changes"
Factor = Annotated[Any, whole_number(1, MOST_WORKERS)]


@dataclass(frozen=True)
class Workers(Fix):
    """Changes `num_workers` and `prefetch_factor`."""

    name = "workers"
    sameness = "equivalent"
    depends_on = (*Fix.depends_on, "settings", "cores")
    needs_workers = False
    moves_samples = True

    num_workers: WorkerCount
    prefetch_factor: Factor = None

    @classmethod
    def choose(cls, found: list[Candidate], search: SearchState) -> Iterable[Candidate]:
        if search.is_stream:
            yield Candidate(cls(search.own_workers), "other workers", "loader", None, OF_A_STREAM)
        elif isinstance(best := search.tune(cls), Workers):
            yield best.as_candidate(search.own_workers)

    def as_candidate(self, before: int) -> Candidate:
        words = [f"workers {before} -> {self.num_workers}"] if before != self.num_workers else []
        arguments = f"num_workers={self.num_workers}"
        if self.prefetch_factor:
            words.append(f"prefetch {self.prefetch_factor}")
            arguments += f", prefetch_factor={self.prefetch_factor}"
        by_hand = f"DataLoader(..., {arguments})"
        risk = None if self.num_workers else TO_THE_MAIN_PROCESS
        return Candidate(self, ", ".join(words), "loader", by_hand, risk=risk)

    def refusal(self, loader: Any) -> str | None:
        from torch.utils.data import IterableDataset

        return OF_A_STREAM if isinstance(loader.dataset, IterableDataset) else None

    def settings(self) -> dict[str, Any]:
        if not self.num_workers:
            return {"num_workers": 0, "persistent_workers": False, "timeout": 0}
        ahead = {"prefetch_factor": self.prefetch_factor} if self.prefetch_factor else {}
        return {"num_workers": self.num_workers} | ahead


KEEPING_BY_HAND = """\
DataLoader(..., persistent_workers=True)
# Such workers never see a later change to the dataset, such as set_epoch()."""


@dataclass(frozen=True)
class KeepWorkers(Fix):
    """Keeps workers between epochs, for as long as the dataset stays as they saw it.

    At each epoch they are seeded as new ones would be (`guards/checked.py`).
    """

    name = "keep_workers"
    needs_indices = True
    moves_samples = True

    @classmethod
    def candidates(cls, context: FixContext) -> Iterator[Candidate]:
        if not context.first_change:  # what new workers load in each epoch may have changed
            yield Candidate(cls(), "keep workers between epochs", "loader", KEEPING_BY_HAND)

    @classmethod
    def choose(cls, found: list[Candidate], search: SearchState) -> Iterable[Candidate]:
        return found if search.restarts_often else []

    def settings(self) -> dict[str, Any]:
        return {"persistent_workers": True}


THREADS_BY_HAND = """\
def one_thread(worker):
    torch.set_num_threads(1)
    threadpoolctl.threadpool_limits(1){}
DataLoader(..., worker_init_fn=one_thread)"""


@dataclass(frozen=True)
class WorkerThreads(Fix):
    """Limits the thread pools of torch, OpenMP, BLAS and OpenCV to one thread in each worker."""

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


CORES_VARIABLE = "DLPROF_CORES"
AFFINITY_BY_HAND = """\
CORES = os.sched_getaffinity(0)  # before any other import
DataLoader(..., worker_init_fn=lambda worker: os.sched_setaffinity(0, CORES))"""


@dataclass(frozen=True)
class WorkerAffinity(Fix):
    """Lets workers use all the cores that the command was started on."""

    name = "worker_affinity"
    depends_on = ()
    waits_for_workers = True

    @classmethod
    def candidates(cls, context: FixContext) -> Iterator[Candidate]:
        if "narrow_affinity" in context.profile["findings"]:
            yield Candidate(cls(), "let workers use all cores", "loader", AFFINITY_BY_HAND)

    def refusal(self, loader: Any) -> str | None:
        if CORES_VARIABLE not in os.environ:
            return "it needs the dlprof apply command, on Linux"
        return super().refusal(loader)

    def install(self, loader: Any, fixes: Sequence[Fix]) -> LoaderHooks:
        return LoaderHooks(start_worker=_use_all_cores)


def _use_all_cores(_dataset: Any) -> None:
    os.sched_setaffinity(0, map(int, os.environ[CORES_VARIABLE].split()))


def usable_cores() -> float:
    """Return how many cores the command was started on, capped by its container's quota."""
    cores = len(os.environ.get(CORES_VARIABLE, "").split() or allowed_cpus())
    return min(cores, cpu_quota() or cores)


def cores_environment() -> dict[str, str]:
    """Return the environment variable that records the cores before a script narrows them."""
    if not hasattr(os, "sched_getaffinity"):
        return {}
    return {CORES_VARIABLE: " ".join(map(str, os.sched_getaffinity(0)))}


@dataclass(frozen=True)
class GcFreeze(Fix):
    """Calls `gc.freeze()` in each worker, so that collections skip the objects it starts with."""

    name = "gc_freeze"
    depends_on = ()

    @classmethod
    def candidates(cls, context: FixContext) -> Iterator[Candidate]:
        if "gc_pauses" in context.profile["findings"]:
            by_hand = "DataLoader(..., worker_init_fn=lambda worker: gc.freeze())"
            yield Candidate(cls(), "gc.freeze() in workers", "loader", by_hand)

    def install(self, loader: Any, fixes: Sequence[Fix]) -> LoaderHooks:
        return LoaderHooks(start_worker=_freeze)


def _freeze(_dataset: Any) -> None:
    gc.freeze()


M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
KEPT_BYTES, LARGEST_BLOCK = 256 << 20, 32 << 20  # glibc allows no larger one
# It is worth a try if a few samples fault in this much.
FAULTED_BYTES = 16 << 20
MALLOC_BY_HAND = f"""\
# Start the script with these in its environment:
MALLOC_TRIM_THRESHOLD_={KEPT_BYTES} MALLOC_MMAP_THRESHOLD_={LARGEST_BLOCK}"""


@dataclass(frozen=True)
class ReuseMemory(Fix):
    """Makes workers keep the memory that they free, for the next sample.

    Otherwise glibc gives large blocks back to the kernel at once, and each page faults again.
    """

    name = "reuse_memory"
    depends_on = ()

    @classmethod
    def candidates(cls, context: FixContext) -> Iterator[Candidate]:
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        context.read()
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
        if faults * mmap.PAGESIZE >= FAULTED_BYTES:
            yield Candidate(cls(), "reuse freed memory in workers", "loader", MALLOC_BY_HAND)

    def refusal(self, loader: Any) -> str | None:
        return super().refusal(loader) if platform.libc_ver()[0] == "glibc" else "it needs glibc"

    def install(self, loader: Any, fixes: Sequence[Fix]) -> LoaderHooks:
        return LoaderHooks(start_worker=keep_freed_memory)


def keep_freed_memory(_dataset: Any) -> None:
    libc = ctypes.CDLL(None)
    libc.mallopt(M_TRIM_THRESHOLD, KEPT_BYTES)
    libc.mallopt(M_MMAP_THRESHOLD, LARGEST_BLOCK)
