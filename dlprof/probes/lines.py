"""A stack sampler that charges a thread's wall time to lines of the user's code.

It needs a short switch interval to see inside Python loops, which changes how the process's
threads share the GIL. So it runs only in a burst that the supervisor leaves out of the rate, and
without that interval in a start that has turned out to be slow.
"""

import _thread
import random
import threading
import time
from collections.abc import Callable, Collection
from types import CodeType
from typing import Any

from dlprof.probes.guard import safely
from dlprof.probes.places import describe, describe_paths
from dlprof.probes.settings import Settings
from dlprof.probes.threads import Charges, Lookout
from dlprof.records import schema
from dlprof.wire import events
from dlprof.wire.journal import Journal

PERIOD_S = 0.001
REPORT_EVERY_S = 0.1
# A start is sampled once it has lasted this long, sparsely, and not for ever.
SLOW_START_S, START_PERIOD_S, LONGEST_START_S = 0.25, 0.02, 600.0


class LineSampler:
    """Samples one thread, whenever `is_busy()`, for as long as `is_wanted()`. While that waits for
    other threads, they share its time."""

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
        self._thread_id, self._work = 0, work
        self._loader, self._scratch = settings.loader, settings.scratch
        self._is_wanted, self._is_busy = is_wanted, is_busy
        self._lookout = Lookout(settings, boundaries, dataset)
        self._is_alive = False

    def follow_this_thread(self) -> None:
        self._thread_id = threading.get_ident()
        if not self._is_alive:
            self._is_alive = True
            # Not as a threading.Thread: a script may count those, or join them all.
            _thread.start_new_thread(safely, (self._run,))

    def is_alive(self) -> bool:
        return self._is_alive

    def _run(self) -> None:
        journal = Journal(self._scratch)
        try:
            time.sleep(self.delay_s)
            while self._is_wanted():
                journal.send(self._sample_for(REPORT_EVERY_S))
        finally:
            self._is_alive = False

    def _sample_for(self, seconds: float) -> events.Lines:
        jitter = random.Random()  # its own stream; the dataset's must not move
        own, helped = Charges(), Charges()
        start = last = time.perf_counter()
        while time.perf_counter() < start + seconds and self._is_wanted():
            time.sleep(self.period_s * jitter.uniform(0.5, 1.5))
            look = self._lookout.look(self._thread_id, is_prefetched=False)
            now = time.perf_counter()
            if look.fetcher and self._is_busy():
                # Weighted, since a call that holds the GIL delays the sample.
                for helper in look.helpers:
                    helped.add(helper, now - last, 1 / len(look.helpers))
                if not look.helpers:
                    own.add(look.fetcher, now - last)
            last = now
        return {
            "event": "lines",
            "loader": self._loader,
            "work": self._work,
            "lines": describe(own.places) + describe(helped.places),
            "paths": describe_paths(own.paths) + describe_paths(helped.paths),
            "helped": helped.stages,
        }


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
