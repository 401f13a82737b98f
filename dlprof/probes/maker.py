"""The probe in a thread that makes batches: a worker, or the main thread with 0 workers."""

import heapq
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter_ns
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from dlprof.probes import tracebacks
from dlprof.probes.collector import collector, watch_collector
from dlprof.probes.effort import Effort
from dlprof.probes.fingerprints import Witness
from dlprof.probes.generators import Generators
from dlprof.probes.lines import LineSampler
from dlprof.probes.readers import watch_readers
from dlprof.probes.sources import layers, locator
from dlprof.probes.stages import Stopwatch, current
from dlprof.probes.structure import pictures, weigh
from dlprof.probes.transforms import watch_transforms
from dlprof.wire import shared
from dlprof.wire.journal import Journal, unique_name
from dlprof.wire.rows import NONE
from dlprof.wire.shared import BATCH, COLLATE, DOING, IDLE, INDEX, LABEL_BYTES, SAMPLE, TICKS

# Stages are timed on as many batches as this share of the worker's time pays for.
TIMING_BUDGET = 0.003
OPENING_CREDIT_NS = 2_000_000
STAGE_COST_NS = 6_000  # twice what it takes with warm caches, since real work leaves them cold
# Samples quicker than this are not timed one by one: the clock would be much of their cost.
TINY_SAMPLE_NS = 30_000
SLOWEST_KEPT = 5
COUNTERS_COST_NS = 40_000
# The first samples of this many passes are fingerprinted.
WITNESSED_PASSES = 3

_instrumenting = threading.Lock()  # thread workers share their dataset


@dataclass(frozen=True)
class Settings:
    """What a worker needs to know to report. It pickles, so it reaches spawned workers."""

    scratch: Path
    loader: int
    probes: bool


@dataclass(slots=True)
class Receipt:
    """Travels with a batch to the consumer."""

    samples: int
    worker: int
    making: int
    made: int
    is_timed: bool = False
    receive: int = NONE
    pin: int = NONE


def uncollated(sample: Any) -> Any:
    """A collate_fn for measuring samples alone, which is no stage."""
    return sample


def instrument(dataset: Any, collate: Any, undo: ExitStack) -> None:
    with _instrumenting:
        with suppress(Exception):  # an object too odd to search only loses its stages
            watch_transforms([dataset, collate], undo)
        watch_readers(undo)
        watch_collector(undo)


class Maker:
    """Shows which sample is being read, times stages, and reports slow samples and errors."""

    def __init__(self, settings: Settings, worker: int, dataset: Any, undo: ExitStack) -> None:
        self._settings, self._worker, self._dataset, self._undo = settings, worker, dataset, undo
        self._journal = Journal(settings.scratch)
        self._board = shared.open_board(settings.scratch)
        self._slot = shared.Slot(settings.scratch / f"{unique_name()}.slot", create=True)
        self._cells = self._slot.cells
        self._locate = locator(dataset)
        self._sampler: LineSampler | None = None
        self._credit = OPENING_CREDIT_NS
        self._slowest = [0] * SLOWEST_KEPT
        self._batches = self._samples = 0
        self._is_tiny = False
        self._streamed = 0
        self._collated = NONE
        self._effort = Effort()
        self._passes = 0
        self._witness: Witness | None = None
        self._generators: Generators | None = None
        # A stream's first batch may draw on a generator that its workers share by design.
        self._batches_before_draws = int(isinstance(dataset, IterableDataset))

    def begin_pass(self, collate: Any) -> None:
        self._streamed = 0
        self._collate = collate
        if self._settings.probes:
            instrument(self._dataset, collate, self._undo)
            self._passes += 1
            self._witness = Witness(self._locate) if self._passes <= WITNESSED_PASSES else None

    def make(self, fetch: Callable[[Any], Any], index: Any) -> tuple[Any, Receipt]:
        """Run `fetch(index)`. Its receipt counts the samples that went through `collate`."""
        if self._batches == self._batches_before_draws:
            self._note_generators()
        making, collected = perf_counter_ns(), collector.nanoseconds
        self._collated = NONE
        self._cells[TICKS] += 1
        stopwatch = current.stopwatch = self._choose_probe()
        try:
            batch = fetch(index)
        except StopIteration:
            raise
        except BaseException as error:
            self._report_fault(error)
            raise
        finally:
            current.stopwatch = None
            self._cells[DOING] = IDLE
        made = perf_counter_ns()
        receipt = Receipt(self._collated, self._worker, making, made, stopwatch is not None)
        self._credit += int((made - making) * TIMING_BUDGET)
        self._effort.count(made - making, collector.nanoseconds - collected)
        if stopwatch:
            self._report_stages(stopwatch, batch, receipt)
        if self._witness or self._generators:
            self._report_identity(index)
        self._is_tiny = made - making < TINY_SAMPLE_NS * self._collated and not self._locate
        self._batches += 1
        if self._batches == 1 and self._settings.probes:  # readers that were imported lazily
            instrument(self._dataset, self._collate, self._undo)
        return batch, receipt

    def each(self, indices: Sequence[Any]) -> Iterator[Any]:
        """Yield the indices. The caller reads one sample between each and the next."""
        shown = self._slot.page
        for index, page in zip(indices, self._pages(indices), strict=True):
            shown[: len(page)] = page
            current.file = None
            began = perf_counter_ns()
            yield index
            took = perf_counter_ns() - began
            if took > self._slowest[0]:
                self._report_slow(took, index)
            self._samples += 1
            if self._witness:
                self._witness.files.append(current.file)

    def _pages(self, indices: Sequence[Any]) -> list[bytes]:
        """Made all at once, since each sample's work drives this code out of the CPU's caches."""
        pages, locate = [], self._locate
        for ticks, index in enumerate(indices, start=self._cells[TICKS] + 1):
            if index is None:  # a stream has no indices, so give the position in it
                page = shared.sample_page(ticks, f"{self._streamed} of this worker's stream", None)
                self._streamed += 1
            else:
                page = shared.sample_page(ticks, index, locate(index) if locate else None)
            pages.append(page)
        return pages

    def each_quickly(self, indices: Sequence[Any]) -> Iterator[Any]:
        """Like `each`, at a tenth of the cost for as long as the samples are tiny."""
        if not self._is_tiny or type(indices) is not list or type(indices[0]) is not int:
            return self.each(indices)
        return self._show_only(indices)

    def _show_only(self, indices: list[Any]) -> Iterator[Any]:
        cells = self._cells
        cells[DOING], cells[LABEL_BYTES] = SAMPLE, 0
        for index in indices:
            try:  # noqa: SIM105 (suppress() would cost more than the rest)
                cells[INDEX] = index
            except (TypeError, ValueError):
                pass
            yield index

    def all_at_once(self, indices: Any) -> None:
        """Show a batch whose samples the dataset reads in one call."""
        shown = (
            [str(index) for index in indices[:8]] if isinstance(indices, list) else [str(indices)]
        )
        more = ", ..." if isinstance(indices, list) and len(indices) > 8 else ""
        self._slot.show_label(f"[{', '.join(shown)}{more}]")
        self._slot.show_file("")
        self._cells[DOING] = BATCH

    def collate(self, collate: Callable[[Any], Any], data: Any, samples: int) -> Any:
        self._collated = samples
        if self._witness:
            self._witness.data = data
        if collate is uncollated:
            return data
        self._cells[DOING] = COLLATE
        if stopwatch := current.stopwatch:
            stopwatch.active = stopwatch.root  # a generator may be paused inside a stage
            stopwatch.enter("collate")
        batch = collate(data)
        if stopwatch:
            stopwatch.leave()
        return batch

    def close(self) -> None:
        self._cells[DOING] = IDLE
        self._journal.close()

    def _choose_probe(self) -> Stopwatch | None:
        """A stopwatch for this batch, unless lines are being sampled or the budget is spent."""
        if not self._settings.probes:
            return None
        if not self._is_sampling():
            # The first batch pays for imports and caches, so the second is always timed too.
            if self._credit <= 0 and self._batches >= 2:
                return None
            self._effort.start()
            return Stopwatch()
        self._effort.begin_cycle()  # the sampler's own work is no part of it
        if self._batches and not (self._sampler and self._sampler.is_alive()):
            self._start_sampler()
        return None

    def _is_sampling(self) -> bool:
        return bool(self._board[shared.SAMPLING] == self._settings.loader + 1)

    def _start_sampler(self) -> None:
        cells, loader = self._cells, self._settings.loader
        self._sampler = LineSampler(
            report=lambda journal, lines: journal.send("lines", loader=loader, lines=lines),
            journal=Journal(self._settings.scratch),
            boundary=Maker.make.__code__,
            dataset=next(
                (d for d in layers(self._dataset) if not type(d).__module__.startswith("torch.")),
                self._dataset,
            ),
            is_wanted=self._is_sampling,
            is_busy=lambda: cells[DOING] != IDLE,
        )
        self._sampler.start()

    def _report_stages(self, stopwatch: Stopwatch, batch: Any, receipt: Receipt) -> None:
        stages, amounts = stopwatch.stop(), self._effort.stop()
        with suppress(Exception):  # tensors with no storage, such as nested ones
            amounts |= weigh(batch)._asdict() | pictures(batch)._asdict() | {"weighed": 1}
        self._journal.send(
            "stages",
            loader=self._settings.loader,
            stages=stages,
            amounts=amounts | {"samples": abs(receipt.samples), "decoded": stopwatch.pixels},
            is_first=not self._batches,
        )
        calls = sum(stage[-1] for stage in stages)
        self._credit -= calls * STAGE_COST_NS + COUNTERS_COST_NS + perf_counter_ns() - receipt.made

    def _note_generators(self) -> None:
        if self._settings.probes and get_worker_info():  # only processes get copies
            with suppress(Exception):  # a generator of an unknown make only goes unchecked
                self._generators = Generators([self._dataset, self._collate])

    def _report_identity(self, index: Any) -> None:
        witness, generators = self._witness, self._generators
        self._witness = self._generators = None
        about = {"loader": self._settings.loader, "worker": self._worker}
        with suppress(Exception):  # and so does a sample of one
            if generators:
                self._journal.send("generators", **about, used=generators.used())
            if witness:
                statement = witness.statement(index)
                self._journal.send("fingerprints", **about, nth=self._passes, **statement)
                self._witness = witness if witness.room else None

    def _report_slow(self, took: int, index: Any) -> None:
        if not self._settings.probes or self._is_sampling():
            return
        heapq.heapreplace(self._slowest, took)
        activity = self._slot.read()
        self._journal.send(
            "slow_sample",
            loader=self._settings.loader,
            worker=self._worker,
            index=index if type(index) is int else activity.index,
            file=current.file or activity.file,
            duration_s=took / 1e9,
            first_in_worker=not self._samples,
        )

    def _report_fault(self, error: BaseException) -> None:
        if current.file and self._cells[DOING] == SAMPLE and self._settings.probes:
            self._slot.show_file(current.file)
        activity = self._slot.read()
        self._journal.send(
            "fault",
            pid=os.getpid(),
            worker=self._worker,
            activity=str(activity) if activity.doing else "making a batch",
            **tracebacks.describe(error),
        )
