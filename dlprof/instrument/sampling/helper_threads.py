"""Probes a loader that provides no batch info, by sampling its helper threads and processes.

Their stacks are sampled in a burst, a short period that the supervisor leaves out of the rate.
"""

import functools
import itertools
import multiprocessing
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from dlprof.instrument.core import guard
from dlprof.instrument.core.collector import collector, watch_collector
from dlprof.instrument.core.guard import hide_hooks, safely
from dlprof.instrument.core.importable import is_importable
from dlprof.instrument.core.ownership import ProbeSettings, this_process
from dlprof.instrument.core.source import describe_lines, describe_paths
from dlprof.instrument.sampling.gil import GilMeter, interval_for, switch_interval
from dlprof.instrument.sampling.lines import PERIOD_S, REPORT_EVERY_S
from dlprof.instrument.sampling.sampler import StackSample, Subscriber, stack_sampler
from dlprof.instrument.sampling.threads import LoaderSample, SampledTimes, ThreadReader
from dlprof.system.procfs import anonymous_bytes, thread_queued
from dlprof.wire import shared
from dlprof.wire.journal import Journal

# Each burst first measures the GIL for this long, which needs the usual switch interval.
GIL_S = 0.4
# A burst whose supervisor has gone must end too.
LONGEST_S = 15.0
# Looking at many threads is slow, and may take this share of the time.
BUDGET = 0.1
WORKERS_POLL_S = 0.02


class HelperSampler(Subscriber):
    """Samples the threads of the process that takes the batches, or of one `worker` process."""

    def __init__(
        self, settings: ProbeSettings, names: Sequence[str] = (), worker: int | None = None
    ):
        self._settings, self._names, self._worker = settings, names, worker
        self._board = shared.open_board(settings.scratch)
        self._fetcher: int | None = None
        self._has_begun, self._is_closed = not settings.probes, False
        self._numbers = itertools.count()
        self.batches = self.samples = 0  # delivered
        self._undo, self._has_ended = ExitStack(), threading.Event()
        self._gil: GilMeter | None = None  # from the start of the burst
        self._sums: _HelperSums | None = None  # once the GIL has been measured
        self._burst_s = self._cost_s = 0.0

    def fetch(self, advance: Callable[[Any], Any], iterator: Any) -> Any:
        self._fetcher = threading.get_ident()
        if not self._has_begun:
            safely(self._begin_if_wanted)
        return advance(iterator)

    def adopt_process(self, workers: int, process: Any) -> None:
        """Have a worker process sampled too, if it will be able to import dlprof."""
        method = process._start_method or multiprocessing.get_start_method(allow_none=True)
        if process._target is not None and (method == "fork" or is_importable()):
            number = next(self._numbers) % workers
            process._target = functools.partial(
                _run_sampled_worker, self._settings, number, process._target
            )

    def close(self) -> None:
        """End the burst, and wait until the GIL's switch interval has been restored."""
        self._is_closed = True
        if self.is_subscribed:
            self._has_ended.wait(LONGEST_S)

    def interval_s(self) -> float | None:
        if not self._gil:  # a worker waits for the burst
            return PERIOD_S if self._is_wanted() else WORKERS_POLL_S if self._is_worker else None
        is_over = not self._is_wanted() or self._burst_s > LONGEST_S
        return None if is_over else max(PERIOD_S, self._cost_s / BUDGET)

    def on_sample(self, sample: StackSample) -> None:
        if not self._gil:
            self._gil = GilMeter() if self._is_wanted() else None
            return
        self._burst_s += sample.seconds
        if self._sums:
            self._look(sample, self._sums)
        elif self._burst_s < GIL_S:
            self._gil.add_nap(sample.late_s)
        else:
            self._begin_sampling(self._gil.share)

    def on_end(self) -> None:
        switch_interval.restore(self)
        self._undo.close()
        if self._sums and self._sums.seconds:
            safely(self._report, self._sums)
        self._has_ended.set()

    @property
    def _is_worker(self) -> bool:
        return self._worker is not None

    def _is_wanted(self) -> bool:
        return shared.is_sampling(self._board, self._settings.loader) and not self._is_closed

    def _begin_if_wanted(self) -> None:
        if self._is_wanted():
            self._has_begun = True
            stack_sampler.subscribe(self)

    def _begin_sampling(self, gil_share: float) -> None:
        boundary = _run_sampled_worker if self._is_worker else HelperSampler.fetch
        self._reader = ThreadReader(self._settings, [boundary.__code__], names=self._names)
        self._journal, self._gil_share = Journal(self._settings.scratch), gil_share
        watch_collector(self._undo)
        switch_interval.shorten(interval_for(gil_share), self)
        self._sums = _HelperSums(self.batches, self.samples)

    def _look(self, sample: StackSample, sums: "_HelperSums") -> None:
        cpu_s = time.thread_time()
        sums.add_look(self._reader.look(sample, self._fetcher, is_prefetched=True), sample.seconds)
        self._cost_s = time.thread_time() - cpu_s
        if sums.seconds >= REPORT_EVERY_S:
            self._report(sums)

    def _report(self, sums: "_HelperSums") -> None:
        self._sums = following = _HelperSums(self.batches, self.samples)
        self._journal.send(
            {
                "event": "sampled",
                "loader": self._settings.loader,
                "worker": self._worker,
                "seconds": sums.seconds,
                "batches": following.batches_before - sums.batches_before,
                "samples": following.samples_before - sums.samples_before,
                "own_s": sums.own_s,
                "fetching_s": sums.fetching_s,
                "busy_s": [sums.busy_s[nth] for nth in range(len(sums.busy_s))],
                "queued_s": sums.queued_s(),
                "gc_s": collector.nanoseconds_since(sums.began) / 1e9,
                "gil_share": self._gil_share,
                "stages": sums.stages,
                "lines": describe_lines(sums.places),
                "paths": describe_paths(sums.paths),
            }
        )


class _HelperSums(SampledTimes):
    """The totals of the samples taken since the last report."""

    def __init__(self, batches_before: int, samples_before: int) -> None:
        super().__init__()
        self.batches_before, self.samples_before = batches_before, samples_before
        self.began = time.perf_counter_ns()
        self._queued = {each: thread_queued(each.native_id) for each in threading.enumerate()}
        self.seconds = self.own_s = self.fetching_s = 0.0
        self.busy_s: dict[int, float] = defaultdict(float)  # with more than so many helpers at work

    def add_look(self, look: LoaderSample, seconds: float) -> None:
        self.seconds += seconds
        for nth, helper in enumerate(look.helpers):
            self.busy_s[nth] += seconds
            self.add(helper, seconds)
        if fetcher := look.fetcher:
            self.fetching_s += seconds
            if not fetcher.is_blocked or (fetcher.is_in_users_code and not look.helpers):
                self.own_s += seconds
                self.add(fetcher, seconds)

    def queued_s(self) -> float | None:
        """Return the threads' total wait for a core, each capped at its time on the loader."""
        if thread_queued(threading.get_native_id()) is None:
            return None
        waits = (
            (thread_queued(thread.native_id) or 0) - (self._queued.get(thread) or 0)
            for thread in self.threads
        )
        return sum(map(min, (max(0, wait) / 1e9 for wait in waits), self.threads.values()))


def _run_sampled_worker(
    settings: ProbeSettings, number: int, target: Callable[..., Any], /, *a: Any, **k: Any
) -> Any:
    """Run a worker process's `target`, after reporting the worker and starting its sampler."""
    this_process.is_worker = True
    safely(_announce_worker, settings, number)
    try:
        return target(*a, **k)
    except BaseException as error:
        safely(hide_hooks, error)
        raise


def _announce_worker(settings: ProbeSettings, number: int) -> None:
    guard.report_to(settings.scratch)
    inherited = anonymous_bytes(os.getpid())
    Journal(settings.scratch).send({"event": "hello", "worker": number, "inherited": inherited})
    if settings.probes:
        stack_sampler.subscribe(HelperSampler(settings, worker=number))
