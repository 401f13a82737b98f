"""The probe for a loader that hands in no receipts. Its crew are the threads and processes that
work for it. Their stacks are sampled in a burst that the supervisor leaves out of the rate."""

import _thread
import functools
import itertools
import multiprocessing
import os
import random
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from dlprof.probes import guard
from dlprof.probes.collector import collector, watch_collector
from dlprof.probes.gil import held_share, interval_for, switch_interval
from dlprof.probes.guard import hide_hooks, safely
from dlprof.probes.importable import is_importable
from dlprof.probes.lines import PERIOD_S, REPORT_EVERY_S
from dlprof.probes.ownership import this_process
from dlprof.probes.places import describe, describe_paths
from dlprof.probes.settings import Settings
from dlprof.probes.threads import Charges, Look, Lookout
from dlprof.system.procfs import anonymous_bytes, thread_queued
from dlprof.wire import events, shared
from dlprof.wire.journal import Journal

# Each burst begins with this long a look at the GIL, which needs the usual switch interval.
GIL_S = 0.4
# A burst whose supervisor has gone must end too.
LONGEST_S = 15.0
# Looking at many threads is slow, and may take this share of the time.
BUDGET = 0.1
WORKERS_POLL_S = 0.02


class _Progress(NamedTuple):
    time_s: float
    batches: int
    samples: int


class Crew:
    """In the process that takes the batches, or in one `worker` process."""

    def __init__(self, settings: Settings, names: Sequence[str] = (), worker: int | None = None):
        self._settings, self._names, self._worker = settings, names, worker
        self._board = shared.open_board(settings.scratch)
        self._fetcher: int | None = None
        self._has_begun, self._is_closed = not settings.probes, False
        self._sampling = threading.Lock()
        self._numbers = itertools.count()
        self.batches = self.samples = 0  # delivered
        self._at_last_look = self._progress()

    def fetch(self, advance: Callable[[Any], Any], iterator: Any) -> Any:
        self._fetcher = threading.get_ident()
        if not self._has_begun:
            safely(self._begin_if_wanted)
        return advance(iterator)

    def adopt_process(self, workers: int, process: Any) -> None:
        """A fresh Python must be able to import the probes."""
        method = process._start_method or multiprocessing.get_start_method(allow_none=True)
        if process._target is not None and (method == "fork" or is_importable()):
            number = next(self._numbers) % workers
            process._target = functools.partial(_work, self._settings, number, process._target)

    def close(self) -> None:
        """Returns once the switch interval is as it was."""
        self._is_closed = True
        with self._sampling:
            pass

    def await_burst(self) -> None:
        while not self._is_wanted():
            time.sleep(WORKERS_POLL_S)
        self._sample()

    def _is_wanted(self) -> bool:
        return shared.is_sampling(self._board, self._settings.loader) and not self._is_closed

    def _begin_if_wanted(self) -> None:
        if self._is_wanted():
            self._has_begun = True
            # Not as a threading.Thread: a script may count those, or join them all.
            _thread.start_new_thread(safely, (self._sample,))

    def _sample(self) -> None:
        journal, deadline = Journal(self._settings.scratch), time.monotonic() + LONGEST_S
        boundary = Crew.fetch if self._worker is None else _work
        lookout = Lookout(self._settings, [boundary.__code__], names=self._names)
        with self._sampling, ExitStack() as undo:
            gil_share = held_share(GIL_S)
            watch_collector(undo)
            undo.callback(switch_interval.restore)
            switch_interval.shorten(interval_for(gil_share))
            self._at_last_look = self._progress()
            while self._is_wanted() and time.monotonic() < deadline:
                journal.send(self._report(lookout, gil_share))

    def _progress(self) -> _Progress:
        return _Progress(time.perf_counter(), self.batches, self.samples)

    def _report(self, lookout: Lookout, gil_share: float) -> events.Sampled:
        """From the last look of the report before, as the threads' CPU times are."""
        jitter, sums = random.Random(), _Sums()  # its own stream; the dataset's must not move
        first, began = self._at_last_look, time.perf_counter_ns()
        queued = {thread: thread_queued(thread.native_id) for thread in threading.enumerate()}
        end_s, cost_s = time.perf_counter() + REPORT_EVERY_S, 0.0
        while time.perf_counter() < end_s:
            time.sleep(max(PERIOD_S, cost_s / BUDGET) * jitter.uniform(0.5, 1.5))
            cpu_s = time.thread_time()
            look = lookout.look(self._fetcher, is_prefetched=True)
            now, cost_s = self._progress(), time.thread_time() - cpu_s
            sums.add_look(look, now.time_s - self._at_last_look.time_s)
            self._at_last_look = now
        last = self._at_last_look
        return {
            "event": "sampled",
            "loader": self._settings.loader,
            "worker": self._worker,
            "seconds": last.time_s - first.time_s,
            "batches": last.batches - first.batches,
            "samples": last.samples - first.samples,
            "own_s": sums.own_s,
            "fetching_s": sums.fetching_s,
            "busy_s": [sums.busy_s[nth] for nth in range(len(sums.busy_s))],
            "queued_s": sums.queued_s(queued),
            "gc_s": collector.nanoseconds_since(began) / 1e9,
            "gil_share": gil_share,
            "stages": sums.stages,
            "lines": describe(sums.places),
            "paths": describe_paths(sums.paths),
        }


class _Sums(Charges):
    def __init__(self) -> None:
        super().__init__()
        self.own_s = self.fetching_s = 0.0
        self.busy_s: dict[int, float] = defaultdict(float)  # with more than so many helpers at work

    def add_look(self, look: Look, seconds: float) -> None:
        for nth, helper in enumerate(look.helpers):
            self.busy_s[nth] += seconds
            self.add(helper, seconds)
        if fetcher := look.fetcher:
            self.fetching_s += seconds
            if not fetcher.is_blocked or (fetcher.is_in_users_code and not look.helpers):
                self.own_s += seconds
                self.add(fetcher, seconds)

    def queued_s(self, before: dict[threading.Thread, int | None]) -> float | None:
        """A thread's wait for a core counts as far as it was at work for the loader."""
        if thread_queued(threading.get_native_id()) is None:
            return None
        waits = (
            (thread_queued(thread.native_id) or 0) - (before.get(thread) or 0)
            for thread in self.threads
        )
        return sum(map(min, (max(0, wait) / 1e9 for wait in waits), self.threads.values()))


def _work(settings: Settings, number: int, target: Callable[..., Any], /, *a: Any, **k: Any) -> Any:
    """A worker process."""
    this_process.is_worker = True
    safely(_report_for_work, settings, number)
    try:
        return target(*a, **k)
    except BaseException as error:
        safely(hide_hooks, error)
        raise


def _report_for_work(settings: Settings, number: int) -> None:
    guard.report_to(settings.scratch)
    inherited = anonymous_bytes(os.getpid())
    Journal(settings.scratch).send({"event": "hello", "worker": number, "inherited": inherited})
    if settings.probes:
        _thread.start_new_thread(safely, (Crew(settings, worker=number).await_burst,))
