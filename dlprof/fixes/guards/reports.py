"""Observes each batch in the worker that makes it, and sends a report for `checked.py` to check."""

import pickle
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from dlprof.errors import first_line
from dlprof.fixes import notices
from dlprof.fixes.base import LoaderHooks, Read, copy_indices
from dlprof.fixes.guards import moves
from dlprof.fixes.guards.audit import Audit, try_in_fork
from dlprof.fixes.state import files, library_settings, native_opens
from dlprof.fixes.state.large_values import Keys, Reads, noting_reads
from dlprof.fixes.state.snapshot import UNREADABLE, Snapshot, call_or_default
from dlprof.instrument.core.guard import quietly
from dlprof.instrument.dataloader import internals
from dlprof.instrument.objects.batches import members
from dlprof.instrument.objects.generators import RandomStates, generators_of

SHARES = "its batches share their memory with the dataset"


def shares_with_dataset(batch: Any, snapshot: Snapshot, reads: list[Reads]) -> bool:
    """Return whether `batch` shares memory with the dataset, or with the records in `reads`."""
    records = {address for each in reads for item in each.items() for address in _addresses(item)}
    return any(each in records or snapshot.holds(each) for each in _addresses(batch))


def _addresses(value: Any) -> Iterator[int]:
    """Yield the address of each mutable part of `value`. An array's is that of its first item."""
    if isinstance(value, torch.Tensor):
        if type(value).__name__ != "Pending" and value.layout is torch.strided and value.numel():
            yield value.data_ptr()
    elif isinstance(value, np.ndarray):
        if value.size and value.flags.writeable:
            yield value.__array_interface__["data"][0]
    elif not isinstance(value, str | bytes | int | float):
        if isinstance(value, list | dict | set):
            yield id(value)
        for _, part in members(value) or ():
            yield from _addresses(part)


# The cells that the main process shares with its workers. The last three are generators' states.
AUDIT_IS_DUE, BASE_SEED, MAIN_STATES, CELLS = 0, 1, slice(2, 5), 5
FIRST_SAMPLES = 4  # of each worker, which are checked for native opens
REMOTE = "it reads over a network, where a change in mid-epoch cannot be seen"
WRITES = "reading it writes files or runs programs, and workers may choose the same name"


@dataclass
class Report:
    """What a worker observed while it made one batch."""

    dropped: dict[str, str]  # why a fix has given up, by its name
    cache_hits: int
    impurity: str | None = None  # what reading has changed
    used_generators: set[int] = field(default_factory=set)  # positions in GLOBAL_GENERATORS
    stamps: dict[tuple[str, bool], files.Stamp] = field(default_factory=dict)
    records: list[tuple[Keys, bytes | None]] = field(default_factory=list)  # of each collection
    settings: str | None = None  # the names of the libraries' globals that were read
    audited: Any = None  # the index of a sample
    audit: Audit | None = None  # for the main process to finish
    audit_passed: bool | None = None
    audit_s: float | None = None


@dataclass
class ReportedBatch:
    """A batch with its report. The report is not a field, so the probes do not count its size."""

    batch: Any

    def carrying(self, report: Report, was_never_sent: bool = False) -> "ReportedBatch":
        self.report, self.was_never_sent = report, was_never_sent
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Put a pickling error in the report, as a queue would swallow it and hang the loop."""
        if not self.was_never_sent:
            return ReportedBatch, (self.batch,), {"report": self.report}
        try:
            return _received, (bytes(ForkingPickler.dumps(self.batch)), self.report)
        except Exception as error:
            self.report.impurity = f"a batch cannot leave its worker ({first_line(error)})"
            return ReportedBatch, (None,), {"report": self.report}

    def pin_memory(self) -> "ReportedBatch":
        self.batch = internals.pin(self.batch)
        return self


def _received(pickled: bytes, report: Report) -> ReportedBatch:
    return ReportedBatch(pickle.loads(pickled)).carrying(report)


@dataclass
class Reporting:
    """Makes a report of each batch. Its hooks go around those of all the fixes."""

    collate: Callable[[Any], Any]
    worker_init: Callable[[int], None] | None
    cells: Any
    snapshot: Snapshot | None  # of the main process, which only a forked worker can use
    is_batched: bool
    is_exact: bool
    is_moved: bool  # to another number of workers
    is_from_main: bool  # moved, and the script's loader has no workers
    is_kept: bool  # from one epoch to the next, as the script's own are not
    is_first: bool  # the loader has given no batch yet
    reporter: "_Reporter | None" = None  # in the process that makes the batches

    @property
    def hooks(self) -> LoaderHooks:
        collate = self._collate if self.is_from_main else None
        return LoaderHooks(read=self._read, collate=collate, send=self._send)

    def _collate(self, collate: Callable[[Any], Any], samples: Any) -> Any:
        assert self.reporter
        return self.reporter.collate_noting(collate, samples)

    def _read(self, read: Read, dataset: Any) -> Read:
        if self.reporter is None or self.is_kept:
            self._seed(dataset, is_first=self.reporter is None)
        self.reporter = self.reporter or _Reporter(self, dataset)
        self.reporter.read_with_fixes = read
        return self.reporter.read

    def _seed(self, dataset: Any, is_first: bool) -> None:
        worker = getattr(get_worker_info(), "id", 0)
        if not is_first:
            internals.seed_as_a_new_worker(self.cells[BASE_SEED])
            if self.worker_init:
                self.worker_init(worker)
        if self.is_from_main:
            moves.reseed_globals(self.cells[MAIN_STATES], worker)
        elif self.is_moved:
            if self.worker_init:
                moves.reseed_globals(moves.global_states(), worker)
            moves.reseed_owned([dataset, self.collate], worker)

    def report(self, batch: Any) -> Report:
        """Return the report of the batch that has just been collated."""
        assert self.reporter
        return self.reporter.finish(batch)

    def _send(self, batch: Any) -> Any:
        return ReportedBatch(batch).carrying(self.report(batch), self.is_from_main)


class _Reporter:
    read_with_fixes: Read

    def __init__(self, options: Reporting, dataset: Any) -> None:
        self._options, self._dataset, self._snapshot = options, dataset, options.snapshot
        self._checks_each = options.is_moved or options.is_kept
        # Only a worker that the script has too may open a file at first, or use its own generator.
        self._is_strict = options.is_from_main or options.is_kept
        self._impurity: str | None = None
        self._reads: list[Reads] = []
        self._batches = 0
        self._may_audit, self._was_audited = True, False

    def read(self, indices: Any) -> Any:
        self._batches += 1
        cells = self._options.cells
        self._is_audited = self._may_audit and bool(cells[AUDIT_IS_DUE])
        if not (self._is_audited or self._checks_each):
            return self.read_with_fixes(indices)
        began = time.perf_counter()
        if self._is_audited:
            cells[AUDIT_IS_DUE] = False
        if self._batches == 1 or not self._checks_each:
            self._take_snapshot()
        self._indices = copy_indices(indices)
        self._index = self._indices[:1] if self._is_audited else []
        self._states, self._global_states = self._generators.mark(), moves.global_states()
        self._audit_s = time.perf_counter() - began
        try:
            return self._read_noting(indices)
        except Exception:
            if not self._reads:
                raise
        self._generators.rewind(self._states)  # a collection's stand-in may be to blame
        samples = self.read_with_fixes(indices)
        self._impurity = f"the use of {self._reads[0].collection.label} cannot be followed"
        return samples

    def _read_noting(self, indices: Any) -> Any:
        assert self._snapshot
        if get_worker_info():
            files.install_hooks()
        traces = self._is_strict and self._batches == 1
        is_from_main = self._options.is_from_main
        wanted = [e for e in self._snapshot.collections if is_from_main or not e.is_constant]
        with noting_reads(wanted) as reads, files.noting(traces) as sources:
            self._reads, self._sources = reads, sources
            return self.read_with_fixes(indices)

    def collate_noting(self, collate: Callable[[Any], Any], samples: Any) -> Any:
        """Collate the samples. A collate function may read files too."""
        with files.noting() as sources:
            batch = collate(samples)
        self._sources.add(sources)
        return batch

    def finish(self, batch: Any) -> Report:
        report = Report(*notices.take_worker_status())
        if not (self._is_audited or self._checks_each):
            return report
        assert self._snapshot
        if self._snapshot.change() and self._batches == 1 and not self._is_strict:
            self._take_snapshot()
            self._index = []
        self._impurity = self._impurity or call_or_default(UNREADABLE, self._find_impurity, batch)
        if self._checks_each:
            report.impurity = self._impurity
        if self._sources.calls:
            report.settings = library_settings.read_by(self._sources.calls)
        if self._options.is_from_main:
            self._note_what_was_read(report)
        self._may_audit = not (self._impurity or self._snapshot.obstacle)
        if self._index and self._may_audit:
            self._may_audit = bool(quietly(self._audit, report))
        return report

    def _take_snapshot(self) -> None:
        collate = self._options.collate
        apart = [] if self._is_strict else generators_of([self._dataset, collate])
        self._snapshot = moves.snapshot_of(self._dataset, collate, self._snapshot, apart)
        self._generators = RandomStates([self._dataset])

    def _find_impurity(self, batch: Any) -> str | None:
        snapshot = self._snapshot
        assert snapshot
        changed = (each.collection.label for each in self._reads if not each.are_unchanged())
        if name := snapshot.change() or next(changed, None):
            return f"{name} changes as samples are read"
        if self._options.is_from_main and shares_with_dataset(batch, snapshot, self._reads):
            return SHARES
        if self._sources.writes:
            return WRITES
        obstacle = snapshot.obstacle if self._is_strict else None
        return obstacle or (self._find_unseen_source() if self._options.is_from_main else None)

    def _find_unseen_source(self) -> str | None:
        """Return why the loop could change what this batch was read from without being seen."""
        if self._sources.is_remote or self._sources.objects:
            return REMOTE
        if self._sources.uses_threads:
            return files.THREADS
        is_first = self._options.is_first and self._batches == 1
        if is_first and self._try_in_fork(self._indices[:FIRST_SAMPLES]).opens_unseen:
            return native_opens.NATIVE
        return None

    def _try_in_fork(self, indices: list[Any]) -> native_opens.ForkResult:
        return try_in_fork(self._dataset, indices, self._states, self._options.is_batched)

    def _note_what_was_read(self, report: Report) -> None:
        states = zip(self._global_states, moves.global_states(), strict=True)
        report.used_generators = {nth for nth, (old, new) in enumerate(states) if old != new}
        report.stamps = self._sources.files
        report.records = [(each.keys, each.collection.checksum(each.keys)) for each in self._reads]

    def _audit(self, report: Report) -> bool:
        """Audit one sample into `report`, and return whether the dataset can be audited again."""
        began, options, (index,) = time.perf_counter(), self._options, self._index
        # A fork cannot share a connection, and lacks a library's threads.
        is_local = not (self._sources.doubt or self._sources.objects)
        if is_local and (options.is_from_main or not self._was_audited):
            found = self._try_in_fork([index])
            if found.opens_unseen and options.is_from_main:
                report.impurity = native_opens.NATIVE
            if report.impurity or not found.repeats:  # a second read would move a hidden generator
                return False
        self._was_audited = True
        form = options.is_batched, options.is_exact
        audit = Audit.of(self.read_with_fixes, self._dataset, index, self._states, *form)
        # A connection that the main process opened would be shared by its later workers.
        if options.is_from_main and is_local:
            report.audit = audit
        else:
            report.audit_passed = audit.passes(self._dataset)
        report.dropped |= notices.take_worker_status()[0]
        report.audited, report.audit_s = index, self._audit_s + time.perf_counter() - began
        return bool(report.audit) or report.audit_passed is not None
