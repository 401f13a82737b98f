"""Each worker makes a batch's samples in threads, so that their waits for a network overlap."""

import threading
import time
from dataclasses import dataclass
from typing import Any

from dlprof.config.options import Positive
from dlprof.fixes.base import Fix, Specimen, Suggestion, reads_in_batches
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
    name = "overlap"
    depends_on = ("dataset", "transforms")
    needs_indices = True

    threads: Positive = 32

    @classmethod
    def suggest(cls, specimen: Specimen) -> Suggestion | None:
        from dlprof.fixes.runtime import files, overlapping, state

        threads = min(MOST_THREADS, specimen.batch_size)
        if not (specimen.read and threads > 1 and _waits(specimen)):
            return None
        files.listen()
        with files.noting() as sources:
            specimen.read()
        refusal = reads_in_batches(specimen.dataset) or overlapping.obstacle(
            specimen.untouched, state.parts_of(specimen.dataset), sources
        )
        if not refusal and overlapping.escaping_draws(specimen.read):
            refusal = ESCAPING
        title = f"overlap reads in {threads} threads"
        return Suggestion(cls(threads), title, "dataset", BY_HAND.format(threads), refusal)

    def refusal(self, loader: Any) -> str | None:
        return super().refusal(loader) or reads_in_batches(loader.dataset)

    def for_epoch(self, loader: Any) -> Fix:
        from dlprof.fixes.runtime import overlapping, state

        return overlapping.Overlapping(self.threads, state.parts_of(loader.dataset, is_brief=True))


def _waits(specimen: Specimen) -> bool:
    """With samples that no page cache holds yet, since a filesystem can be far away too."""
    dataset, count = specimen.dataset, len(specimen.indices)
    are_numbered = all(type(each) is int for each in specimen.indices)
    unread = [
        (each + len(dataset) // 2) % len(dataset) for each in specimen.indices if are_numbered
    ]
    began, occupied = time.perf_counter(), _occupied_s()
    for index in unread or specimen.indices:
        dataset[index]
    took_s = time.perf_counter() - began
    return took_s - (_occupied_s() - occupied) > max(count * WAITING_S, WAITING_SHARE * took_s)


def _occupied_s() -> float:
    """On a core, or in line for one: threads would not shorten that wait."""
    return time.process_time() + (thread_queued(threading.get_native_id()) or 0) / 1e9
