"""The probe in a thread that makes batches: a worker, or the main thread with 0 workers."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from time import perf_counter_ns
from typing import Any

from torch.utils.data import get_worker_info

from dlprof.instrument.core import session
from dlprof.instrument.core.collector import watch_collector
from dlprof.instrument.core.guard import quietly, report_failure, safely
from dlprof.instrument.core.ownership import ProbeSettings
from dlprof.instrument.core.stages import current
from dlprof.instrument.objects.transforms import TransformIndex
from dlprof.instrument.sampling.gil import switch_interval
from dlprof.instrument.sampling.lines import LATE_NS, LineSampler, StallWatch, StartupSampler
from dlprof.instrument.sampling.threads import probed_codes
from dlprof.instrument.worker.epochs import RepeatProbe, SampleTimer, WorkerEpoch
from dlprof.instrument.worker.inspection import Inspector
from dlprof.instrument.worker.media import watch_media
from dlprof.instrument.worker.readers import watch_readers
from dlprof.instrument.worker.requests import watch_requests
from dlprof.instrument.worker.timing import BatchTimer
from dlprof.instrument.worker.tracer import Tracer
from dlprof.system.procfs import ThreadCounter
from dlprof.wire import shared
from dlprof.wire.journal import NONE, Journal, unique_name
from dlprof.wire.shared import BATCH, COLLATE, DOING, IDLE, INDEX, LABEL_BYTES, SAMPLE, TICKS

# Samples quicker than this are not timed one by one: the clock would be much of their cost.
TINY_SAMPLE_NS = 30_000
# Beside a sample this slow, its checksum costs nothing.
SLOW_SAMPLE_NS = 20_000_000
TRACED_BATCHES = 3

_watching_libraries = threading.Lock()


@dataclass(slots=True)
class BatchInfo:
    """A batch's size, worker and timings, which travel with it to the training loop."""

    samples: int
    worker: int
    making: int
    made: int
    is_timed: bool = False
    receive: int = NONE
    pin: int = NONE


def uncollated(sample: Any) -> Any:
    """Return the sample unchanged. This collate_fn is for timing samples alone, and is no stage."""
    return sample


class WorkerProbe:
    """Publishes which sample is being read, times stages, and reports slow samples and errors.

    `make`, `each`, `each_quickly` and `collate` run the user's code, and never raise our errors.
    """

    def __init__(self, settings: ProbeSettings, worker: int, undo: ExitStack) -> None:
        self._settings, self._worker, self._undo = settings, worker, undo
        self._journal = Journal(settings.scratch)
        self._board = shared.open_board(settings.scratch)
        self._slot = shared.Slot(settings.scratch / f"{unique_name()}.slot", create=True)
        self._cells = self._slot.cells
        self._timer = BatchTimer(self._journal, settings.loader)
        self._sampler: LineSampler | None = None
        self._tracer: Tracer | None = None  # only while a batch is being made
        self._io = ThreadCounter("io")
        self._inspector = Inspector(self._journal, settings.loader, worker)
        self.starting: StartupSampler | None = None
        self._stalls: StallWatch | None = None
        self._times = SampleTimer(self._journal, settings.loader, worker, self._slot)
        self._identity = RepeatProbe(self._journal, settings.loader, worker)
        self._batches = self._samples = self._burst_batches = 0
        self._is_tiny = self._are_slow = self._is_timed = self._is_sampled = False
        self._making = 0
        self._collated = NONE
        self._epoch: Any = None  # only while a batch is being made
        self.turn = threading.Lock()  # for threads that share an iterator

    def make(
        self, epoch: WorkerEpoch, fetch: Callable[[Any], Any], index: Any
    ) -> tuple[Any, BatchInfo | None]:
        """Return `fetch(index)` and its batch info, which counts the samples given to `collate`."""
        self._epoch, batch_info = epoch, None
        try:
            try:
                self._begin_batch(index)
            except Exception as error:
                report_failure(error)
            batch = fetch(index)
            if self._is_timed or self._is_sampled or self._tracer or self.starting:
                self._switch_off()
        except BaseException as error:
            self._switch_off()
            if not isinstance(error, StopIteration):
                safely(self._report_fault, error)
            self._epoch, self._tracer, self._cells[DOING] = None, None, IDLE
            raise
        self._cells[DOING] = IDLE
        try:
            batch_info = self._end_batch(batch, index)
        except Exception as error:
            report_failure(error)
        finally:
            self._epoch = self._tracer = None
        return batch, batch_info

    def each(self, indices: Sequence[Any]) -> Iterator[Any]:
        """Yield the indices. The caller reads one sample between each and the next."""
        shown, fingerprinter = self._slot.page, self._epoch.fingerprinter
        timer, times = self._timer, self._times
        if timer.hears_calls:
            timer.calls.switch_off()
        pages = safely(self._pages, indices) or [b""] * len(indices)
        for index, page in zip(indices, pages, strict=False):
            shown[: len(page)] = page
            current.file = None
            began = perf_counter_ns()
            if timer.hears_calls:
                timer.calls.switch_on()
            yield index
            if timer.hears_calls:
                timer.calls.switch_off()
            try:
                took = perf_counter_ns() - began
                if timer.hears_calls:
                    timer.end_sample()
                is_slow = took > times.slowest[0] or took > LATE_NS
                if is_slow and self._settings.probes and not self._is_sampling():
                    times.report_slow(took, index, is_first=not self._samples)
                self._samples += 1
                times.of_batch.append(took)
                if fingerprinter:
                    fingerprinter.files.append(current.file)
            except Exception as error:
                report_failure(error)

    def _pages(self, indices: Sequence[Any]) -> list[bytes]:
        """Build all slot pages at once, since each sample evicts this code from the CPU caches."""
        pages, locate = [], self._epoch.locate
        for ticks, index in enumerate(indices, start=self._cells[TICKS] + 1):
            if index is None:  # a stream has no indices, so give the position in it
                page = shared.sample_page(
                    ticks, f"{self._epoch.streamed} of this worker's stream", None
                )
                self._epoch.streamed += 1
            else:
                page = shared.sample_page(ticks, index, locate(index) if locate else None)
            pages.append(page)
        return pages

    def each_quickly(self, indices: Sequence[Any]) -> Iterator[Any]:
        """Yield the indices as `each` does, at a tenth of the cost while the samples are tiny."""
        if self._is_tiny and type(indices) is list and indices and type(indices[0]) is int:
            return self._show_only(indices)
        return self.each(indices)

    def _show_only(self, indices: list[Any]) -> Iterator[Any]:
        cells = self._cells
        cells[DOING], cells[LABEL_BYTES] = SAMPLE, 0
        for index in indices:
            current.file = None
            try:  # noqa: SIM105 (suppress() would cost more than the rest)
                cells[INDEX] = index
            except (TypeError, ValueError):
                pass
            yield index

    def all_at_once(self, indices: Any) -> None:
        """Publish the indices of a batch whose samples the dataset reads in one call."""
        shown = (
            [str(index) for index in indices[:8]] if isinstance(indices, list) else [str(indices)]
        )
        more = ", ..." if isinstance(indices, list) and len(indices) > 8 else ""
        self._slot.show_label(f"[{', '.join(shown)}{more}]")
        self._slot.show_file("")
        self._cells[DOING] = BATCH

    def collate(self, collate: Callable[[Any], Any], data: Any, samples: int) -> Any:
        self._collated = samples
        if self._epoch.fingerprinter:
            self._epoch.fingerprinter.data = data
        if collate is uncollated:
            return data
        self._cells[DOING] = COLLATE
        if self._is_timed:
            timer = self._timer
            if timer.hears_calls:
                timer.calls.switch_off()
            safely(timer.begin_collating)
            if timer.hears_calls:
                timer.calls.switch_on()
        return collate(data)

    def close(self) -> None:
        self._cells[DOING] = IDLE
        self._journal.close()

    def _switch_off(self) -> None:
        if tracer := self._tracer:
            tracer.is_on = False
            if sys.gettrace() is tracer:
                sys.settrace(None)
        if self.starting:
            self.starting.is_over, self.starting = True, None
        if self._timer.hears_calls:
            self._timer.calls.switch_off()
        current.stopwatch = None
        safely(switch_interval.restore if self._is_sampled else self._timer.stop)

    def _begin_batch(self, index: Any) -> None:
        self._is_timed = self._is_sampled = False
        self._collated, has_probes = NONE, self._settings.probes
        self._cells[TICKS] += 1
        if has_probes and not self._batches:
            self._begin_first_batch()
        if has_probes and self._epoch.batches < 2:
            self._look_around(self._epoch)
        if has_probes:
            self._inspector.before_batch(self._epoch.dataset, index)
        if has_probes and (self._are_slow or self._is_sampling()):
            self._identity.follow(self._epoch)
        self._making = perf_counter_ns()
        if self._stalls:
            self._stalls.begin(self._making)
        if has_probes and self._is_sampling():
            self._join_burst()
        elif has_probes and self._timer.is_due:
            self._is_timed = True
            self._timer.start(self._epoch.steps)

    def _begin_first_batch(self) -> None:
        self._inspector.before_first_batch(self._epoch.roots)
        dataset, boundaries = self._epoch.own_dataset, [WorkerProbe.make.__code__]
        self._stalls = StallWatch(self._settings, self._worker, self._slot, boundaries, dataset)
        if self._worker == 0 and not self.starting:
            self.starting = StartupSampler(self._settings, "start", boundaries)

    def _look_around(self, epoch: WorkerEpoch) -> None:
        """Find the transforms, libraries and generators to watch. Do so before an epoch, and again
        after the very first batch, which imports and builds things."""
        if not epoch.batches:
            self._identity.begin_epoch(epoch)
        if not epoch.batches or self._batches == 1:
            epoch.steps = quietly(TransformIndex, epoch.roots)
            if _watching_libraries.acquire(blocking=False):  # else another thread is at it
                try:
                    watch_readers(self._undo)
                    watch_media(self._undo)
                    watch_requests(self._undo)
                    watch_collector(self._undo)
                finally:
                    _watching_libraries.release()
        # A stream's first batch may draw on a generator that its workers share by design.
        if self._batches == int(epoch.is_stream) and get_worker_info():
            self._identity.find_generators(epoch)  # only processes get copies

    def _end_batch(self, batch: Any, index: Any) -> BatchInfo:
        made, epoch = perf_counter_ns(), self._epoch
        took = made - self._making
        batch_info = BatchInfo(self._collated, self._worker, self._making, made, self._is_timed)
        self._batches += 1
        epoch.batches += 1
        self._is_tiny = took < TINY_SAMPLE_NS * self._collated and not epoch.locate
        self._are_slow = took > SLOW_SAMPLE_NS * max(1, self._collated)
        if self._settings.probes:
            self._timer.count(self._making, made)
        if self._stalls:
            self._stalls.end(took)
        if self._is_timed:
            self._timer.report(batch, abs(self._collated))
        if epoch.fingerprinter or self._identity.generators:
            self._identity.report(epoch, index)
        if self._tracer:
            samples = abs(self._collated)
            self._journal.send(self._tracer.report(self._settings.loader, samples))
        if self._times.of_batch:
            is_usual = self._batches > 1 and not self._tracer
            self._times.end_batch(is_wanted=is_usual and self._settings.probes)
        if self._settings.probes:
            self._inspector.after_batch(epoch.dataset, epoch.collate)
        return batch_info

    def _join_burst(self) -> None:
        """Sample or trace this batch of the burst. Only its first few batches alternate."""
        self._timer.effort.begin_cycle()  # the burst's own work is no part of it
        if not self._batches:
            return
        nth = self._burst_batches = self._burst_batches + 1
        cells, dataset = self._cells, self._epoch.own_dataset
        if nth == 1 and self._worker == 0:
            self._inspector.locate_libraries(self._epoch.roots)
            self._making = perf_counter_ns()
        if nth % 2 == 0 and nth <= 2 * TRACED_BATCHES:
            self._tracer = Tracer(dataset, functools.partial(cells.__getitem__, TICKS), self._io)
            self._tracer.start()
            return
        self._is_sampled = True
        switch_interval.shorten()
        self._sampler = self._sampler or LineSampler(
            self._settings,
            [WorkerProbe.make.__code__],
            dataset,
            is_wanted=self._is_sampling,
            is_busy=lambda: cells[DOING] != IDLE and self._is_sampled,
        )
        self._sampler.follow_this_thread()

    def _is_sampling(self) -> bool:
        return shared.is_sampling(self._board, self._settings.loader)

    def _report_fault(self, error: BaseException) -> None:
        if current.file and self._cells[DOING] == SAMPLE and self._settings.probes:
            self._slot.show_file(current.file)
        activity = self._slot.read()
        doing = str(activity) if activity.doing else "making a batch"
        raised = session.describe_error(error)
        self._journal.send({"event": "fault", "worker": self._worker, "activity": doing, **raised})
        self._inspector.after_batch(self._epoch.dataset, self._epoch.collate)


probed_codes.add(id(WorkerProbe.make.__code__))
