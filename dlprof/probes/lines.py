"""A stack sampler that charges a thread's wall time to lines of the user's code.

It needs a short switch interval to see inside Python loops, which changes how the process's
threads share the GIL. So it runs only in a burst that the supervisor leaves out of the rate, and
without that interval in a start that has turned out to be slow.
"""

import threading
import time
from collections.abc import Callable, Collection
from types import CodeType
from typing import Any

from dlprof.probes.places import describe, describe_paths
from dlprof.probes.sampler import StackSample, Subscriber, stack_sampler
from dlprof.probes.settings import Settings
from dlprof.probes.threads import Charges, Lookout
from dlprof.records import schema
from dlprof.wire.journal import Journal

PERIOD_S = 0.001
REPORT_EVERY_S = 0.1
# A start is sampled once it has lasted this long, sparsely, and not for ever.
SLOW_START_S, START_PERIOD_S, LONGEST_START_S = 0.25, 0.02, 600.0


class LineSampler(Subscriber):
    """Samples one thread whenever `is_busy()`, for as long as `is_wanted()`.

    While that thread waits for others, they share its time.
    """

    period_s, delay_s = PERIOD_S, 0.0

    def __init__(
        self,
        settings: Settings,
        boundaries: Collection[CodeType],
        dataset: Any,
        is_wanted: Callable[[], bool],
        is_busy: Callable[[], bool],
        work: schema.Work = "making",
    ) -> None:
        self._thread_id, self._work, self._loader = 0, work, settings.loader
        self._is_wanted, self._is_busy = is_wanted, is_busy
        self._lookout = Lookout(settings, boundaries, dataset)
        self._journal = Journal(settings.scratch)
        self._own, self._helped, self._unreported_s = Charges(), Charges(), 0.0
        self._begins = time.monotonic() + self.delay_s

    def follow_this_thread(self) -> None:
        self._thread_id = threading.get_ident()
        stack_sampler.subscribe(self)

    def interval_s(self) -> float | None:
        return self.period_s if self._is_wanted() else None

    def on_sample(self, sample: StackSample) -> None:
        if time.monotonic() < self._begins:
            return
        look = self._lookout.look(sample, self._thread_id, is_prefetched=False)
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
        self._own, self._helped, self._unreported_s = Charges(), Charges(), 0.0
        self._journal.send(
            {
                "event": "lines",
                "loader": self._loader,
                "work": self._work,
                "lines": describe(own.places) + describe(helped.places),
                "paths": describe_paths(own.paths) + describe_paths(helped.paths),
                "helped": helped.stages,
            }
        )


class Starting(LineSampler):
    """Samples the thread that creates it, from a while after that until it `is_over`."""

    period_s, delay_s = START_PERIOD_S, SLOW_START_S

    def __init__(
        self, settings: Settings, work: schema.Work, boundaries: Collection[CodeType]
    ) -> None:
        self.is_over, deadline = False, time.monotonic() + LONGEST_START_S

        def is_wanted() -> bool:
            return not self.is_over and time.monotonic() < deadline

        super().__init__(settings, boundaries, None, is_wanted, lambda: not self.is_over, work)
        self.follow_this_thread()
