"""A stack sampler that charges a worker's wall time to lines of the user's code.

It needs a short switch interval to see inside Python loops, which changes how the process's
threads share the GIL. So it runs only in a burst that the supervisor leaves out of the rate.
"""

import _thread
import random
import threading
import time
from collections.abc import Callable
from types import CodeType
from typing import Any

from dlprof.probes.guard import safely
from dlprof.probes.places import describe
from dlprof.probes.settings import Settings
from dlprof.probes.threads import Charges, Lookout
from dlprof.wire import events
from dlprof.wire.journal import Journal

PERIOD_S = 0.001
REPORT_EVERY_S = 0.1


class LineSampler:
    """Samples the thread that creates it, whenever `is_busy()`, for as long as `is_wanted()`.
    While that waits for other threads, they share its time."""

    def __init__(
        self,
        settings: Settings,
        boundary: CodeType,
        dataset: Any,
        is_wanted: Callable[[], bool],
        is_busy: Callable[[], bool],
    ) -> None:
        self.thread_id = threading.get_ident()
        self._loader, self._journal = settings.loader, Journal(settings.scratch)
        self._is_wanted, self._is_busy = is_wanted, is_busy
        self._lookout = Lookout(settings, boundary, dataset)
        self._is_alive = False

    def start(self) -> None:
        """Not as a threading.Thread: a script may count those, or join them all."""
        self._is_alive = True
        _thread.start_new_thread(safely, (self._run,))

    def is_alive(self) -> bool:
        return self._is_alive

    def _run(self) -> None:
        try:
            while self._is_wanted():
                self._journal.send(self._sample_for(REPORT_EVERY_S))
        finally:
            self._is_alive = False

    def _sample_for(self, seconds: float) -> events.Lines:
        jitter = random.Random()  # its own stream; the dataset's must not move
        own, helped = Charges(), Charges()
        start = last = time.perf_counter()
        while time.perf_counter() < start + seconds and self._is_wanted():
            time.sleep(PERIOD_S * jitter.uniform(0.5, 1.5))
            look = self._lookout.look(self.thread_id, is_prefetched=False)
            now = time.perf_counter()
            if look.fetcher and self._is_busy():
                # Weighted, since a call that holds the GIL delays the sample.
                for helper in look.helpers:
                    helped.add(helper, now - last, 1 / len(look.helpers))
                if not look.helpers:
                    own.add(look.fetcher, now - last)
            last = now
        lines = describe(own.places) + describe(helped.places)
        return {"event": "lines", "loader": self._loader, "lines": lines, "helped": helped.stages}
