"""Runs a loader with one set of fixes, and finds changes that would make its batches wrong."""

import ctypes
import multiprocessing
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from dlprof.fixes.base import Fix
from dlprof.fixes.fixed_loader import make_fixed_loader, with_settings
from dlprof.fixes.guards import moves, reports
from dlprof.fixes.guards.order import Order
from dlprof.fixes.guards.overwrites import Overwrites
from dlprof.fixes.guards.reports import Report, ReportedBatch, Reporting
from dlprof.fixes.state import files, library_settings
from dlprof.fixes.state.snapshot import Snapshot
from dlprof.instrument.dataloader import internals
from dlprof.instrument.dataloader.iterators import DrivenIterator


class CheckedIterator:
    """One of torch's iterators over the fixed copy of a loader, with the state to check it."""

    def __init__(
        self,
        loader: Any,
        fixes: list[Fix],
        snapshot: Snapshot,
        earlier: "CheckedIterator | None",
        is_first: bool,
    ) -> None:
        """Start an epoch or, given `earlier`, make the batches that it has not delivered yet."""
        self.fixes, self.snapshot = fixes, snapshot
        self.user: Callable[[], Any] = lambda: None  # the iterator that the script has
        self.batches, self.is_resumed = 0, False
        self.given_up: set[str] = set()  # the names of fixes
        settled = with_settings(loader, fixes)
        self.is_moved = moves.is_a_move(loader, settled)
        self.is_from_main = self.is_moved and not loader.num_workers
        self.is_kept = settled.persistent_workers and not loader.persistent_workers
        self._settings: dict[str, library_settings.LibrarySettings] = {}  # by their names
        self._surroundings = self._read_surroundings(loader) if self.is_kept else None
        self._reporting = self._make_reporting(loader, settled, is_first) if fixes else None
        fixed = (
            make_fixed_loader(loader, fixes, self._reporting.hooks) if self._reporting else settled
        )
        self.order: Order = Order(internals.index_sampler(loader))
        self.order.follow(earlier.order if earlier else None)
        internals.set_index_sampler(fixed, self.order)
        if self.is_from_main:
            fixed.worker_init_fn = fixed.worker_init_fn.without_the_users()
            fixed.in_order = True
        if earlier:  # the script's own generators have given this epoch its seed already
            fixed.generator = moves.derived_generator(earlier.iterator.base_seed)
        self._share_states()
        self._overwrites = Overwrites() if self.is_from_main else None
        self.iterator: DrivenIterator = DrivenIterator(fixed)
        _from_main.update([self] * self.is_from_main)

    def _make_reporting(self, loader: Any, settled: Any, is_first: bool) -> Reporting:
        share: Any = multiprocessing.RawArray if settled.num_workers else lambda _, size: [0] * size
        return Reporting(
            collate=loader.collate_fn,
            worker_init=None if self.is_from_main else loader.worker_init_fn,
            cells=share(ctypes.c_uint64, reports.CELLS),
            snapshot=self.snapshot,
            is_batched=internals.is_batched(loader),
            is_exact=all(fix.sameness != "close" for fix in self.fixes),
            is_moved=self.is_moved,
            is_from_main=self.is_from_main,
            is_kept=self.is_kept,
            is_first=is_first,
        )

    def _share_states(self) -> None:
        """Give the workers seeds that differ between loaders started together, as in zip()."""
        if self._reporting and self.is_from_main:
            _from_main.discard(self)
            taken = {each._place for each in _from_main if not each.is_idle}
            self._place: int = min(set(range(len(taken) + 1)) - taken)
            self._reporting.cells[reports.MAIN_STATES] = moves.global_states(self._place)
            self._advanced: set[int] = set()

    @property
    def running(self) -> list[str]:
        """The names of the fixes at work. Workers count as kept from their second epoch."""
        fixes = [
            f for f in self.fixes if self.is_resumed or not f.settings().get("persistent_workers")
        ]
        return [fix.name for fix in fixes if fix.name not in self.given_up]

    @property
    def is_idle(self) -> bool:
        return self.user() is None or not self.order.unused or self.iterator.is_stopped

    def is_current(self, loader: Any) -> bool:
        """Return whether the kept workers still have all the state that new ones would."""
        if self.iterator.is_stopped or self.snapshot.change() or self._changed_setting():
            return False
        return self._surroundings == self._read_surroundings(loader)

    def _read_surroundings(self, loader: Any) -> object:
        records = [each.checksum(None) or object() for each in self.snapshot.collections]
        parts = loader.collate_fn, loader.worker_init_fn, loader.num_workers
        return parts, records, dict(os.environ), os.getcwd(), library_settings.native()

    def begin_epoch(self, loader: Any, earlier: "CheckedIterator | None" = None) -> None:
        """Start another epoch, giving kept workers the order and seeds that new ones would get."""
        self.order.follow(earlier.order if earlier else None)
        self.batches, seed = 0, self.iterator.base_seed
        self._overwrites = Overwrites() if self.is_from_main else None
        if self._reporting and self.is_kept:
            self.is_resumed = True
            self._share_states()
            iter(self.order)
            source = loader.generator
            if earlier:
                source = moves.derived_generator(earlier.iterator.base_seed)
            seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=source))
            self._reporting.cells[reports.BASE_SEED] = seed
        self.iterator.begin_epoch(loader, seed)
        _from_main.update([self] * self.is_from_main)

    def fetch(self, is_audit_due: bool) -> tuple[Any, Report | None]:
        if self._reporting and is_audit_due:
            self._reporting.cells[reports.AUDIT_IS_DUE] = True
        if self._overwrites:
            self._overwrites.thread = None
        # A worker that was woken now would take the core from the checks.
        batch = self.iterator.next_batch(refills=not self.is_from_main)
        if type(batch) is ReportedBatch:
            return batch.batch, batch.report
        return batch, self._reporting.report(batch) if self._reporting else None

    def change(self, report: Report) -> str | None:
        """Return what the script has changed of this batch's sources since the workers began."""
        if report.settings:
            self._settings.setdefault(
                report.settings, library_settings.LibrarySettings(report.settings)
            )
        if not self._overwrites:  # the script's own workers would not see a change either
            return None
        if changed := self.snapshot.change(skips_items=True) or self._changed_setting():
            return changed
        if len(report.records) != len(self.snapshot.collections):
            return "the dataset"
        for own, (keys, checksum) in zip(self.snapshot.collections, report.records, strict=True):
            if keys != [] and not (checksum and checksum == own.checksum(keys)):
                return own.label
        return files.first_changed(report.stamps) or self._overwrites.first

    def _changed_setting(self) -> str | None:
        has_changed = any(each.have_changed() for each in self._settings.values())
        return "a library's setting" if has_changed else None

    def accept_settings(self) -> None:
        """Accept the libraries' current settings, which an audit in this process may have set."""
        self._settings = {
            names: library_settings.LibrarySettings(names) for names in self._settings
        }

    def mark_as_used(self, report: Report | None) -> None:
        """Record that the loop gets the batch that was just fetched, or its error."""
        awaited = self.iterator.awaited_tasks
        unused = self.order.unused
        unused.pop(next((number for number in unused if number not in awaited), -1), None)
        self.batches += 1
        if report and self.is_from_main:
            moves.advance(report.used_generators - self._advanced)
            self._advanced |= report.used_generators
            self.iterator.refill()
        if self._overwrites:
            self._overwrites.thread = threading.get_ident()


_from_main: "weakref.WeakSet[CheckedIterator]" = weakref.WeakSet()
