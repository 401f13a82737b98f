"""Samples the lines of a script's training loop, between one fetch and the next.

It leaves the switch interval alone, so the script cannot tell, and a stretch of pure Python is seen
only once it has lasted that long.
"""

import sys
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType

from dlprof.probes.places import Place, describe, stack_of
from dlprof.probes.sampler import StackSample, Subscriber, stack_sampler
from dlprof.records import schema
from dlprof.watching.activities import Activities, Doing, Sighting, doing_natively
from dlprof.watching.pauses import Pauses
from dlprof.wire.journal import Journal

# Samples are this far apart at first, and later this share of the time so far.
PERIOD_S, WIDENING = 0.01, 1 / 500
# Each sample takes the GIL for a moment, which a loop of quick steps would feel.
QUICK_STEP_S, QUICK_PERIOD_S = 0.004, 0.04
REPORT_EVERY_S = 0.5
# The first steps compile and allocate. After the budget, a long job runs with no thread of ours.
FIRST_BATCHES = 3
BUDGET_S = 30.0
# A sample that is later than this had to wait for the GIL, or for a core.
LATE_S = 0.001


@dataclass
class Loop:
    """What an observer shows its sampler."""

    pauses: Pauses
    is_open: bool = False
    is_stepping: bool = False
    is_in_main_thread: bool = True
    is_on_gpu: bool = False
    thread: int = 0  # that fetches
    batches: int = 0


@dataclass
class _Report:
    batches_before: int
    seconds: float = 0.0
    blocked_s: float = 0.0  # of a side thread that fetches
    places: dict[schema.LoopActivity, dict[Place, float]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(float))
    )


class LoopSampler(Subscriber):
    """Samples the main thread. Where a side thread fetches, that is the one that may be waiting."""

    def __init__(self, loop: Loop, scratch: Path, loader: int) -> None:
        self._loop, self._loader = loop, loader
        self._journal = Journal(scratch)
        self._activities: Activities | None = None
        self._left_s = BUDGET_S
        self._report, self._sampled_step = _Report(0), 0
        self._previous: Sighting | None = None
        self._step: list[tuple[Place, Doing | None, float]] = []  # samples of the present one
        self._after_model: set[Place] = set()

    def step_begins(self, is_in_main_thread: bool, is_on_gpu: bool) -> None:
        loop = self._loop
        loop.batches += 1
        loop.is_stepping = True
        if self._left_s <= 0 or loop.batches < FIRST_BATCHES:
            return
        loop.thread, loop.is_in_main_thread = threading.get_ident(), is_in_main_thread
        loop.is_on_gpu = is_on_gpu
        if not self.is_subscribed:
            self._activities = self._activities or Activities(_running_code())
            self._report, self._sampled_step = _Report(loop.batches), loop.batches
            self._previous = None
            stack_sampler.subscribe(self)

    def interval_s(self) -> float | None:
        if not self._loop.is_open or self._left_s <= 0:
            return None
        sampled_s = BUDGET_S - self._left_s
        is_quick = sampled_s < QUICK_STEP_S * (self._loop.batches - FIRST_BATCHES)
        return max(QUICK_PERIOD_S if is_quick else PERIOD_S, sampled_s * WIDENING)

    def on_sample(self, sample: StackSample) -> None:
        batches, main, fetcher = self._look(sample)
        previous, self._previous, own_s = self._previous, main, sample.seconds
        # A sample that had to wait for the GIL or a core is let in as the thread leaves its
        # work, unless it waited so long that Python forced a switch.
        if previous and LATE_S < sample.late_s < sys.getswitchinterval():
            self._step.append((previous.place, _doing(previous), sample.late_s))
            own_s -= sample.late_s
        if batches != self._sampled_step:
            self._end_step(batches)
            self._sampled_step = batches
        if main:
            self._step.append((main.place, _doing(main), own_s))
            self._loop.pauses.saves_checkpoints |= main.doing == "saving"
        if fetcher and _doing(fetcher) == "waiting":
            self._report.blocked_s += own_s
        self._report.seconds += sample.seconds
        self._left_s -= sample.seconds

    def on_end(self) -> None:
        self._end_step(self._loop.batches, is_last=True)

    def _look(self, sample: StackSample) -> tuple[int, Sighting | None, Sighting | None]:
        """Return the number of the step, and what the main and the fetching thread are doing."""
        loop, activities = self._loop, self._activities
        assert activities is not None
        batches, is_stepping = loop.batches, loop.is_stepping
        main = stack_of(sample.frames.get(threading.main_thread().ident))
        if loop.is_in_main_thread:
            return batches, activities.see(main) if is_stepping else None, None
        fetcher = stack_of(sample.frames.get(loop.thread)) if is_stepping else []
        return batches, activities.see(main), activities.see(fetcher)

    def _end_step(self, batches: int, is_last: bool = False) -> None:
        samples, self._step, report = self._step, [], self._report
        seconds = sum(spent for *_, spent in samples)
        if self._loop.is_in_main_thread and self._loop.pauses.is_long(round(seconds * 1e9)):
            samples = []
            report.seconds -= seconds
            report.batches_before += 1
        has_launched = False
        for place, doing, spent in samples:
            has_launched = has_launched or doing == "model"
            # A copy then waits for the work that was just queued, and other work overlaps with it.
            if has_launched and (
                doing == "copy" or (doing == "data_work" and self._loop.is_on_gpu)
            ):
                self._after_model.add(place)
            report.places[self._activity(place, doing)][place] += spent
        if is_last or report.seconds >= REPORT_EVERY_S:
            self._report = _Report(batches)
            self._journal.send(
                {
                    "event": "loop_lines",
                    "loader": self._loader,
                    "seconds": report.seconds,
                    "batches": max(0, batches - report.batches_before),
                    "blocked_s": report.blocked_s,
                    "lines": {name: describe(places) for name, places in report.places.items()},
                }
            )

    def _activity(self, place: Place, doing: Doing | None) -> schema.LoopActivity:
        if doing is None or doing == "model" or doing == "saving" or place in self._after_model:
            return "step"
        return doing


def _doing(sighting: Sighting) -> Doing | None:
    return sighting.doing or doing_natively(*sighting.leaf)


def _running_code() -> list[CodeType]:
    return [frame.f_code for frame in stack_of(sys._getframe(1))]
