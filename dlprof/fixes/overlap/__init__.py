"""The fix for datasets that wait on a network or a slow filesystem."""

import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from dlprof.config.options import Positive
from dlprof.fixes.base import Candidate, Fix, FixContext, LoaderHooks, Phase, why_not_one_by_one
from dlprof.system.procfs import thread_queued

MOST_THREADS = 64
# It is tried if a sample waits for this share of its time, and for this long.
WAITING_SHARE, WAITING_S = 0.3, 0.001
BY_HAND = """\
def __getitems__(self, indices):  # in the dataset. Random draws then come in any order
    with ThreadPoolExecutor({}) as pool:
        return list(pool.map(self.__getitem__, indices))"""
ESCAPING = (
    "it draws random numbers in a way that cannot be kept in order. Call random.random(), and not "
    "a function that was imported from random"
)


@dataclass(frozen=True)
class Overlap(Fix):
    """Makes a batch's samples in threads within each worker, so that their waits overlap."""

    name = "overlap"
    phase = Phase.CALL
    depends_on = ("dataset", "transforms")
    needs_indices = True

    threads: Positive = 32

    @classmethod
    def candidates(cls, context: FixContext) -> Iterator[Candidate]:
        from dlprof.fixes.overlap.threads import has_ungated_draws, why_not_threads
        from dlprof.fixes.state import files
        from dlprof.fixes.state.snapshot import Snapshot

        threads = min(MOST_THREADS, context.batch_size)
        if not (threads > 1 and _waits(context)):
            return
        files.install_hooks()
        snapshot = Snapshot({"dataset": context.dataset})
        with files.noting() as sources:
            context.read()
        change = snapshot.change() or context.first_change
        refusal = why_not_one_by_one(context.dataset)
        refusal = refusal or why_not_threads(context.dataset, change, sources)
        if not refusal and has_ungated_draws(context.read):
            refusal = ESCAPING
        title = f"overlap reads in {threads} threads"
        yield Candidate(cls(threads), title, "dataset", BY_HAND.format(threads), refusal)

    def refusal(self, loader: Any) -> str | None:
        return super().refusal(loader) or why_not_one_by_one(loader.dataset)

    def install(self, loader: Any, fixes: Sequence[Fix]) -> LoaderHooks:
        from dlprof.fixes.overlap.threads import read_overlapped
        from dlprof.fixes.state.snapshot import Snapshot

        snapshot = Snapshot({"dataset": loader.dataset})
        return LoaderHooks(read=partial(read_overlapped, self.threads, snapshot))


def _waits(context: FixContext) -> bool:
    """Return whether samples wait for I/O. Use unread ones, as a page cache hides a slow disk."""
    dataset, count = context.dataset, len(context.indices)
    are_numbered = all(type(each) is int for each in context.indices)
    unread = [(each + len(dataset) // 2) % len(dataset) for each in context.indices if are_numbered]
    began, occupied = time.perf_counter(), _occupied_s()
    for index in unread or context.indices:
        dataset[index]
    took_s = time.perf_counter() - began
    return took_s - (_occupied_s() - occupied) > max(count * WAITING_S, WAITING_SHARE * took_s)


def _occupied_s() -> float:
    """Return the time spent on a core or queued for one, which threads would not shorten."""
    return time.process_time() + (thread_queued(threading.get_native_id()) or 0) / 1e9
