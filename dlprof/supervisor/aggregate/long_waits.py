"""Finds a loader's stalls among its batches, and what the late worker was doing meanwhile."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dlprof.analysis.drift import Moment, recurrence
from dlprof.records import schema
from dlprof.supervisor.aggregate.windows import Rows, lost_times
from dlprof.wire import events
from dlprof.wire import journal as column
from dlprof.wire.journal import NONE

SHORTEST_NS = 500_000_000
# A stall lasts this many times the usual time from one batch to the next. Workers deliver in
# rounds, so it must also outlast the usual time to make a batch, by this factor.
CYCLE_FACTOR, MAKE_TIME_FACTOR = 3, 1.5
RECENT_BATCHES, FEWEST = 64, 4  # batches
WORST_KEPT, WORSE = 20, 1.1
MOMENTS_KEPT, CLUES_KEPT = 512, 4096


class _Clue(NamedTuple):
    rank: int
    worker: int
    time_s: float
    sample: str | None
    file: str | None
    look: events.LateBatch | None


@dataclass
class _Rank:
    batches: int = 0
    starting: int = 0  # the batches that are left of an epoch's start
    round: int = 1
    cycles: deque[int] = field(default_factory=lambda: deque(maxlen=RECENT_BATCHES))
    makings: deque[int] = field(default_factory=lambda: deque(maxlen=RECENT_BATCHES))


class LongWaits:
    """Counts the unusually long waits for a batch, and writes a record for each of the worst."""

    def __init__(self, write: Callable[[schema.LongWait], None]) -> None:
        self._write = write
        self._ranks: dict[int, _Rank] = {}
        self._clues: deque[_Clue] = deque(maxlen=CLUES_KEPT)
        self._found: list[tuple[int, int, list[int], int]] = []  # rank, batch, row and wait
        self._moments: deque[Moment] = deque(maxlen=MOMENTS_KEPT)
        self._worst: list[float] = []
        self._count, self._lost_s = 0, 0.0

    def handle(self, event: events.FromLoop | events.FromProbe) -> None:
        number = event["rank"]
        rank = self._ranks.get(number) or self._ranks.setdefault(number, _Rank())
        match event["event"]:
            case "loader" | "pipeline":
                rank.round = rank.starting = max(1, event["workers"])
            case "epoch":
                rank.starting = rank.round
            case "rows":
                self._add(number, rank, event["rows"])
            case "late":
                own = event["worker"], event["time_s"], event["sample"], event["file"]
                self._clues.append(_Clue(number, *own, event))
            case "slow_sample" if event["sample"]["duration_s"] * 1e9 > SHORTEST_NS / 2:
                slow = event["sample"]
                own = slow["worker"], event["time_s"], str(slow["index"]), slow["file"]
                self._clues.append(_Clue(number, *own, None))

    def _add(self, number: int, rank: _Rank, rows: Rows) -> None:
        skipped = min(rank.starting, len(rows))
        first, rows = rank.batches + skipped, rows[skipped:]
        rank.starting, rank.batches = rank.starting - skipped, first + len(rows)
        rank.cycles.extend(
            (rows[:, column.DONE] - rows[:, column.ASKED])[-RECENT_BATCHES:].tolist()
        )
        made = rows[rows[:, column.MADE] != NONE][-RECENT_BATCHES:]
        rank.makings.extend((made[:, column.MADE] - made[:, column.MAKING]).tolist())
        waits = lost_times(rows)
        for nth in (
            (waits >= SHORTEST_NS).nonzero()[0].tolist() if len(rank.cycles) > FEWEST else ()
        ):
            usual = (
                np.median(rank.makings) if rank.makings else rank.round * _trimmed_mean_cycle(rank)
            )
            if waits[nth] > max(CYCLE_FACTOR * np.median(rank.cycles), MAKE_TIME_FACTOR * usual):
                self._found.append((number, first + nth, rows[nth].tolist(), int(waits[nth])))

    def review(self) -> None:
        """Record the new waits. `handle` is too early: a worker's journal may be read later."""
        found, self._found = self._found, []
        for rank, batch, row, waited in found:
            seconds, time_s = waited / 1e9, row[column.ASKED] / 1e9
            self._count, self._lost_s = self._count + 1, self._lost_s + seconds
            self._moments.append(Moment(rank, row[column.WORKER], batch, time_s))
            if len(self._worst) < WORST_KEPT or seconds > WORSE * self._worst[0]:
                self._worst = sorted([*self._worst, seconds])[-WORST_KEPT:]
                self._write(self._described(rank, batch, row, seconds))

    def _described(self, rank: int, batch: int, row: list[int], seconds: float) -> schema.LongWait:
        worker, start_s, end_s = (
            row[column.WORKER],
            row[column.MAKING] / 1e9,
            row[column.MADE] / 1e9,
        )
        own = [
            each
            for each in self._clues
            if (each.rank, each.worker) == (rank, worker) and start_s <= each.time_s <= end_s
        ]
        # If no single sample appears in most of the clues, the whole batch was slow.
        samples = Counter(each.sample for each in own).most_common(1)
        if is_one_sample := bool(samples and samples[0][1] > len(own) / 2):
            own = [each for each in own if each.sample == samples[0][0]]
        looks = [each.look for each in own if each.look]
        lines = Counter(repr(each["frames"]) for each in looks)
        look = max(looks, key=lambda each: lines[repr(each["frames"])], default=None)
        return {
            "kind": "long_wait",
            "rank": rank,
            "time_s": row[column.ASKED] / 1e9,
            "duration_s": seconds,
            "batch": batch,
            "worker": None if worker == NONE else worker,
            "sample": own[0].sample if is_one_sample else None,
            "file": next((each.file for each in own if each.file and is_one_sample), None),
            "path": look["frames"] if look else [],
            "inside": look["inside"] if look else None,
        }

    def records(self) -> list[schema.LongWaits]:
        self.review()
        if not self._count:
            return []
        found = recurrence(list(self._moments), max(each.round for each in self._ranks.values()))
        return [
            {
                "kind": "long_waits",
                "count": self._count,
                "lost_s": self._lost_s / len(self._ranks),
                "period_batches": found.batches if found else None,
                "period_s": found.seconds if found else None,
                "is_per_worker": bool(found and found.is_per_worker),
            }
        ]


def _trimmed_mean_cycle(rank: _Rank) -> float:
    """Return the mean time between batches, without the longest, which may be the stall."""
    return float(np.mean(sorted(rank.cycles)[:-1]))
