"""Measures the main process's work for each epoch: running the sampler and waking the workers."""

import functools
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from dlprof.instrument.core.guard import quietly, report_failure, safely
from dlprof.instrument.core.hooks import Call
from dlprof.instrument.core.ownership import ProbeSettings
from dlprof.instrument.core.side_table import SideTable
from dlprof.instrument.core.source import running_line
from dlprof.instrument.dataloader import hooks
from dlprof.instrument.dataloader.hooks import Layer
from dlprof.instrument.objects.stale import ForkedState
from dlprof.instrument.objects.walk import fields
from dlprof.instrument.sampling.gil import switch_interval
from dlprof.instrument.sampling.lines import LineSampler, StartupSampler
from dlprof.records import schema
from dlprof.system.code_owners import is_installed
from dlprof.system.procfs import own_anonymous_bytes
from dlprof.wire import shared
from dlprof.wire.journal import Journal


class _Creating(threading.local):
    loader: Any = None
    settings: ProbeSettings | None = None
    clock: Any = None  # of its sampler
    pickled: tuple[int, float] | None = None  # the bytes and the seconds, for its last worker


creating = _Creating()


REPORT_EVERY_NS = 500_000_000
# The lines of a sampler that is quicker than this for a batch are not sampled.
SLOW_NS = 200_000


class SamplerClock:
    """Times one loader's sampler across its iterators. The `run_*` methods run the user's code."""

    def __init__(self, settings: ProbeSettings) -> None:
        self._settings, self._journal = settings, Journal(settings.scratch)
        self._board = shared.open_board(settings.scratch)
        self._lines: LineSampler | None = None
        self._starting: StartupSampler | None = None
        self._snapshot: ForkedState | None = None
        self._heap: int | None = None
        self._is_starting = self._is_users = self._is_sampled = False
        self._epochs = self._start_ns = self._batches = self._spent_ns = self._latest_ns = 0
        self._report_at = 0

    def run_start(self, start: Callable[[], Any], loader: Any) -> Any:
        """Time `start`, which calls the sampler's `__iter__`. That may put off its work, so the
        time of the first item is added to it."""
        safely(self._begin_epoch, loader)
        began = time.perf_counter_ns()
        try:
            return start()
        finally:
            self._start_ns = time.perf_counter_ns() - began

    def run_next(self, advance: Callable[[Any], Any], iterator: Any) -> Any:
        if self._latest_ns > SLOW_NS:
            safely(self._sample_lines)
        began = time.perf_counter_ns()
        try:
            return advance(iterator)
        finally:
            try:
                self._count(began, time.perf_counter_ns())
            except Exception as error:
                report_failure(error)

    def compare_with_workers(self, loader: Any, are_new: bool) -> None:
        roots = [loader.dataset, loader.collate_fn]
        if are_new:
            self._snapshot = quietly(ForkedState, roots, _samplers(loader))
        elif self._snapshot:
            found: list[schema.Clue] | None = quietly(list, self._snapshot.changes(roots))
            if found:
                self._snapshot, loader = None, self._settings.loader
                self._journal.send({"event": "clues", "loader": loader, "all": found})

    def _begin_epoch(self, loader: Any) -> None:
        self._is_starting, self._heap = True, own_anonymous_bytes()
        self._epochs += 1
        self._is_users = any(_is_written_by_user(type(each)) for each in _samplers(loader))
        if self._is_users and self._epochs == 1:
            self._starting = StartupSampler(self._settings, "sampler_start", BOUNDARIES)

    def _sample_lines(self) -> None:
        if self._is_users and self._is_in_burst():
            self._is_sampled = True
            switch_interval.shorten()
            self._lines = self._lines or LineSampler(
                self._settings, BOUNDARIES, None, self._is_in_burst, lambda: True, "sampler"
            )
            self._lines.follow_this_thread()

    def _is_in_burst(self) -> bool:
        return shared.is_sampling(self._board, self._settings.loader)

    def _count(self, began: int, now: int) -> None:
        if self._is_sampled:
            self._is_sampled = False
            switch_interval.restore()
        if self._is_starting:
            self._report_start(self._start_ns + now - began)
            return
        self._latest_ns = now - began
        self._batches += 1
        self._spent_ns += now - began
        if now > self._report_at:
            spent, batches = self._spent_ns, self._batches
            self._spent_ns, self._batches, self._report_at = 0, 0, now + REPORT_EVERY_NS
            loader = self._settings.loader
            self._journal.send({"event": "drawn", "loader": loader, "took": spent, "n": batches})

    def _report_start(self, took: int) -> None:
        self._is_starting, heap = False, own_anonymous_bytes()
        if self._starting:
            self._starting.is_over = True
        self._journal.send(
            {
                "event": "sampler_started",
                "loader": self._settings.loader,
                "took": took,
                "bytes": heap - self._heap if heap and self._heap else None,
                "frame": running_line(),
            }
        )


BOUNDARIES = (SamplerClock.run_start.__code__, SamplerClock.run_next.__code__)

clocks: SideTable[SamplerClock] = SideTable()  # by iterator


def hook_samplers(undo: ExitStack) -> None:
    hooks.RESET_ITERATOR.subscribe(Layer.PROBES, _reset, undo)
    hooks.NEXT_INDICES.subscribe(Layer.PROBES, _next_indices, undo)


def _samplers(loader: Any) -> tuple[Any, ...]:
    own = fields(loader)
    batches = own.get("batch_sampler")
    return own.get("sampler"), batches, fields(batches).get("sampler")


def _is_written_by_user(kind: type) -> bool:
    return kind.__module__ != "builtins" and not is_installed(kind)


def _reset(proceed: Call, iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
    reset = functools.partial(proceed, iterator, loader, *args, **kwargs)
    clock = safely(_clock_for_epoch, iterator, loader)
    clock.run_start(reset, loader) if clock else reset()


def _clock_for_epoch(iterator: Any, loader: Any) -> SamplerClock | None:
    known = clocks.get(id(iterator))
    clock: SamplerClock | None = known or creating.clock
    if clock is None:
        return None
    clocks.put(iterator, clock)
    if iterator._persistent_workers:
        clock.compare_with_workers(loader, are_new=known is None)
    return clock


def _next_indices(proceed: Call, iterator: Any) -> Any:
    clock = clocks.get(id(iterator))
    return clock.run_next(proceed, iterator) if clock else proceed(iterator)
