"""Charges a thread's time to lines of the user's code, routinely and while a batch is stalled.

Seeing inside Python loops needs a short switch interval, which changes how threads share the GIL.
So lines are sampled only in a burst that the supervisor leaves out of the rate, and, at the usual
interval, during a slow start.
"""

import threading
import time
from collections.abc import Callable, Collection
from types import CodeType
from typing import Any

from dlprof.instrument.core.ownership import ProbeSettings
from dlprof.instrument.core.source import describe_lines, describe_paths
from dlprof.instrument.sampling.sampler import StackSample, Subscriber, stack_sampler
from dlprof.instrument.sampling.threads import SampledTimes, ThreadReader
from dlprof.records import schema
from dlprof.wire.journal import Journal
from dlprof.wire.shared import Slot

PERIOD_S = 0.001
REPORT_EVERY_S = 0.1
# A start is sampled once it has lasted this long, sparsely, and not for ever.
SLOW_START_S, START_PERIOD_S, LONGEST_START_S = 0.25, 0.02, 600.0


class LineSampler(Subscriber):
    """Samples one thread whenever `is_busy()`, for as long as `is_wanted()`.

    While that thread waits for helper threads, its time is divided among them.
    """

    period_s, delay_s = PERIOD_S, 0.0

    def __init__(
        self,
        settings: ProbeSettings,
        boundaries: Collection[CodeType],
        dataset: Any,
        is_wanted: Callable[[], bool],
        is_busy: Callable[[], bool],
        work: schema.Work = "making",
    ) -> None:
        self._thread_id, self._work, self._loader = 0, work, settings.loader
        self._is_wanted, self._is_busy = is_wanted, is_busy
        self._reader = ThreadReader(settings, boundaries, dataset)
        self._journal = Journal(settings.scratch)
        self._own, self._helped, self._unreported_s = SampledTimes(), SampledTimes(), 0.0
        self._begins = time.monotonic() + self.delay_s

    def follow_this_thread(self) -> None:
        self._thread_id = threading.get_ident()
        stack_sampler.subscribe(self)

    def interval_s(self) -> float | None:
        return self.period_s if self._is_wanted() else None

    def on_sample(self, sample: StackSample) -> None:
        if time.monotonic() < self._begins:
            return
        look = self._reader.look(sample, self._thread_id, is_prefetched=False)
        if look.fetcher and self._is_busy():
            # Weighted, since a call that holds the GIL delays the sample.
            for helper in look.helpers:
                self._helped.add(helper, sample.seconds, 1 / len(look.helpers))
            if not look.helpers:
                self._own.add(look.fetcher, sample.seconds)
        self._unreported_s += sample.seconds
        if self._unreported_s >= REPORT_EVERY_S:
            self._report()

    def on_end(self) -> None:
        if self._unreported_s:
            self._report()

    def _report(self) -> None:
        own, helped = self._own, self._helped
        self._own, self._helped, self._unreported_s = SampledTimes(), SampledTimes(), 0.0
        self._journal.send(
            {
                "event": "lines",
                "loader": self._loader,
                "work": self._work,
                "lines": describe_lines(own.places) + describe_lines(helped.places),
                "paths": describe_paths(own.paths) + describe_paths(helped.paths),
                "helped": helped.stages,
            }
        )


class StartupSampler(LineSampler):
    """Samples the thread that creates it, from `SLOW_START_S` later until `is_over` is set."""

    period_s, delay_s = START_PERIOD_S, SLOW_START_S

    def __init__(
        self, settings: ProbeSettings, work: schema.Work, boundaries: Collection[CodeType]
    ) -> None:
        self.is_over, deadline = False, time.monotonic() + LONGEST_START_S

        def is_wanted() -> bool:
            return not self.is_over and time.monotonic() < deadline

        super().__init__(settings, boundaries, None, is_wanted, lambda: not self.is_over, work)
        self.follow_this_thread()


STALL_POLL_S = 0.2
# A batch is late after this long, and after this many times the usual.
LATE_NS, TIMES_THE_USUAL = 300_000_000, 1.5
# The subscription ends after this many intervals without a batch, and the next batch renews it.
MAX_IDLE_POLLS = 10
FIRST_STALL_REPORTS = 8  # reports of one stall, after which they become ever rarer
USUAL_TIME_BATCHES = 16  # batches that the usual time is a mean of


class StallWatch(Subscriber):
    """Reports a worker's sample and stack while its batch takes much longer than usual."""

    def __init__(
        self,
        settings: ProbeSettings,
        worker: int,
        slot: Slot,
        boundaries: Collection[CodeType],
        dataset: Any,
    ) -> None:
        self._settings, self._worker, self._slot = settings, worker, slot
        self._reader, self._journal = (
            ThreadReader(settings, boundaries, dataset),
            Journal(settings.scratch),
        )
        self._began = self._usual = self._thread_id_of_batch = 0
        self._idle_naps = self._looks = self._seen = 0

    def begin(self, now: int) -> None:
        self._began, self._thread_id_of_batch, self._idle_naps = now, threading.get_ident(), 0
        if not self.is_subscribed:
            stack_sampler.subscribe(self)

    def end(self, took: int) -> None:
        self._usual += (took - self._usual) // USUAL_TIME_BATCHES if self._usual else took

    def interval_s(self) -> float | None:
        return STALL_POLL_S if self._idle_naps < MAX_IDLE_POLLS else None

    def on_sample(self, sample: StackSample) -> None:
        began, is_busy = self._began, self._slot.read().doing
        self._idle_naps = 0 if is_busy else self._idle_naps + 1
        self._looks, self._seen = self._looks if began == self._seen else 0, began
        if is_busy and time.perf_counter_ns() - began > max(LATE_NS, TIMES_THE_USUAL * self._usual):
            self._looks += 1
            if self._looks <= FIRST_STALL_REPORTS or self._looks.bit_count() == 1:
                self._report(sample, began)

    def _report(self, sample: StackSample, began: int) -> None:
        activity = self._slot.read()
        look = self._reader.look(sample, self._thread_id_of_batch, is_prefetched=False)
        seen = next(iter(look.helpers), look.fetcher)
        if seen and activity.doing and began == self._began:
            ((frames, inside, _),) = describe_paths({seen.path: 0.0})
            self._journal.send(
                {
                    "event": "late",
                    "loader": self._settings.loader,
                    "worker": self._worker,
                    "sample": activity.sample,
                    "file": activity.file,
                    "frames": frames,
                    "inside": inside,
                }
            )
