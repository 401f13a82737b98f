"""The iterator that a script gets from a loader with fixes.

When a batch fails a check, it is thrown away, and the script's own loader makes it and the rest of
the epoch, in the order that was drawn.
"""

import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dlprof.errors import first_line
from dlprof.fixes import notices
from dlprof.fixes.base import Fix, SpoiledBatch
from dlprof.fixes.fixed_loader import with_settings
from dlprof.fixes.guards.checked import CheckedIterator
from dlprof.fixes.guards.order import SamplerLookahead
from dlprof.fixes.guards.reports import Report
from dlprof.fixes.notices import ledger
from dlprof.fixes.state.snapshot import UNREADABLE, Snapshot, call_or_default
from dlprof.instrument.core.guard import is_from_signal_handler, quietly
from dlprof.instrument.dataloader import internals
from dlprof.instrument.dataloader.iterators import DrivenIterator, IteratorProxy

# After a change, so many batches are made in the main process before workers start anew. Workers
# are given up if they last for fewer than that, so many times in a row.
RESTING_BATCHES, MOST_SHORT_STARTS = 16, 3
# An audit comes after the first batches, and then takes this share of the time at most.
FIRST_AUDIT, AUDIT_SHARE, AUDIT_EVERY_S = 2, 0.002, 1.0
CHANGED = (
    "the script changed {} in mid-epoch, so {} makes its next batches in the main process, as it "
    "would have."
)
WRONG = (
    "WARNING: an audit found that sample {} of {} is not what the script's own loader makes. It "
    "now runs without any fix. Earlier batches may have been wrong too, so please report this."
)
_REFUSED: Any = object()  # in the place of the report of a batch that failed in a worker


@dataclass
class History:
    """The state of one of the script's loaders across epochs. It must not refer to that loader."""

    name: str = ""  # in the plan
    fixes: list[Fix] = field(default_factory=list)  # the loader's current fixes
    dropped: set[str] = field(default_factory=set)  # the names of fixes
    reasons: dict[str, str] = field(default_factory=dict)  # why fixes have not run, by name
    snapshot: Snapshot | None = None
    kept: list[CheckedIterator] = field(default_factory=list)
    batches: int = 0
    short_starts: int = 0
    audit_at: float = 0.0

    def snapshot_of(self, loader: Any) -> Snapshot:
        earlier = self.snapshot if self.snapshot and not self.snapshot.change() else None
        parts = ("dataset", "collate_fn", "worker_init_fn")
        self.snapshot = Snapshot({name: getattr(loader, name) for name in parts}, earlier)
        return self.snapshot

    def drop(self, fixes: list[Fix], reason: str) -> None:
        self.dropped |= (names := {fix.name for fix in fixes})
        self.note_reason(fixes, reason)
        notices.warn_dropped(f"{self.name} runs without {', '.join(sorted(names))}: {reason}.")

    def note_reason(self, fixes: list[Fix], reason: str) -> None:
        for fix in fixes:
            self.reasons.setdefault(fix.name, reason)


class GuardedIterator(IteratorProxy):
    """Gives the loop each batch once it has passed the guards."""

    def __init__(
        self, loader: Any, fixes: list[Fix], history: History, select: Callable[[], list[Fix]]
    ) -> None:
        """Start with `fixes`. `select` returns the fixes that fit the loader when it is called."""
        self._loader, self._history, self._select = loader, history, select
        super().__init__()
        self._resting: int | None = None  # the batches until workers start anew
        self._rehearsal: SamplerLookahead | None = None
        if loader.num_workers or not with_settings(loader, fixes).num_workers:
            self._checked = self._start(fixes, None)
            return
        # Without workers, torch reads nothing until the first next(), and Lightning counts on that.
        self._checked, self._resting = self._start([], None), 0
        self._rehearsal = SamplerLookahead(self._checked.order)

    def current(self) -> DrivenIterator:
        checked: CheckedIterator = object.__getattribute__(self, "_checked")
        return checked.iterator

    def _start(self, fixes: list[Fix], earlier: CheckedIterator | None) -> CheckedIterator:
        checked = (fixes and self._kept(fixes, earlier)) or self._new_checked(fixes, earlier)
        checked.user = weakref.ref(self)
        return checked

    def _kept(self, fixes: list[Fix], earlier: CheckedIterator | None) -> CheckedIterator | None:
        kept = self._history.kept
        for checked in [each for each in kept if each.is_idle]:
            if checked.fixes == fixes and quietly(checked.is_current, self._loader):
                checked.begin_epoch(self._loader, earlier)
                return checked
            kept.remove(checked)
        return None

    def _new_checked(self, fixes: list[Fix], earlier: CheckedIterator | None) -> CheckedIterator:
        assert self._history.snapshot
        try:
            is_first = not self._history.batches
            checked = CheckedIterator(
                self._loader, fixes, self._history.snapshot, earlier, is_first
            )
        except Exception as error:
            if not fixes or is_from_signal_handler(error):
                raise
            self._history.drop(fixes, f"they failed to start ({first_line(error).rstrip('.')})")
            return self._new_checked([], earlier)
        if checked.is_kept:
            self._history.kept.append(checked)
        self._heed(checked, notices.take_worker_status()[0])
        return checked

    def begin_epoch(self) -> None:
        self._checked.begin_epoch(self._loader)

    def next_batch(self) -> Any:
        if self._checked.user() is not self:  # it had run out, and its workers serve another now
            raise StopIteration
        if self._resting == 0:
            self._switch(self._select())
        if self._rehearsal and not self._rehearsal.confirm(self._checked.order):
            notices.print_once(CHANGED.format("its sampler", self._history.name))
            self._rehearsal = None
            self._switch([])
        while True:
            batch, report = self._fetch()
            if report is not _REFUSED and (report is None or self._accepts(report)):
                break
        if not self._checked.batches:
            ledger.note_fixes(self._history.name, self._checked.running)
        self._checked.mark_as_used(report)
        self._history.batches += 1
        if self._resting:
            self._resting -= 1
        return batch

    def _fetch(self) -> tuple[Any, Any]:
        history, checked = self._history, self._checked
        is_due = history.batches >= FIRST_AUDIT and time.monotonic() > history.audit_at
        if is_due:
            history.audit_at = time.monotonic() + AUDIT_EVERY_S
        try:
            return checked.fetch(is_due)
        except StopIteration:
            raise
        except SpoiledBatch as error:
            name, _, reason = str(error).rpartition("SpoiledBatch: ")[2].strip().partition(": ")
            history.drop(
                [fix for fix in checked.fixes if fix.name == name] or checked.fixes, reason
            )
            self._switch(self._select())
            return None, _REFUSED
        except Exception as error:
            if not checked.is_from_main or is_from_signal_handler(error):
                checked.mark_as_used(None)
                raise
            reason = f"a worker failed ({first_line(error).rstrip('.')})"
        self._drop_moves(reason)  # if the error is the script's own, it will come again
        return None, _REFUSED

    def _accepts(self, report: Report) -> bool:
        """Return whether the batch passes. If not, switch to an iterator that makes it again."""
        history, checked = self._history, self._checked
        self._heed(checked, report.dropped)
        if report.impurity and (checked.is_moved or checked.is_resumed):
            self._drop_moves(report.impurity)
            return False
        if report.impurity and checked in history.kept:  # the workers are valid for this epoch only
            history.kept.remove(checked)
            history.drop([fix for fix in checked.fixes if fix.moves_samples], report.impurity)
        if changed := call_or_default(UNREADABLE, checked.change, report):
            self._rest(changed)
            return False
        if report.audit_s is not None and not self._passes_audit(report, report.audit_s):
            history.dropped |= {fix.name for fix in checked.fixes}
            history.note_reason(checked.fixes, "a sample failed its audit")
            notices.warn_dropped(WRONG.format(report.audited, history.name))
            self._switch([])
            return False
        ledger.cache_hits += report.cache_hits
        return True

    def _passes_audit(self, report: Report, took_s: float) -> bool:
        began, verdict = time.monotonic(), report.audit_passed
        if report.audit:
            verdict = quietly(report.audit.passes, self._loader.dataset)
            self._checked.accept_settings()
        took_s += time.monotonic() - began
        self._history.audit_at = max(self._history.audit_at, began + took_s / AUDIT_SHARE)
        ledger.audited += verdict is not None
        return verdict is not False

    def _heed(self, checked: CheckedIterator, dropped: dict[str, str]) -> None:
        """Record the fixes that have given up, and have already warned. Exit under `--strict`."""
        for name, reason in dropped.items():
            checked.given_up.add(name)
            self._history.reasons.setdefault(name, reason)
            notices.fail_if_strict(f"{self._history.name} runs without {name}: {reason}.")

    def _drop_moves(self, reason: str) -> None:
        self._history.drop([fix for fix in self._checked.fixes if fix.moves_samples], reason)
        self._switch(self._select())

    def _rest(self, changed: str) -> None:
        history = self._history
        history.short_starts = (history.short_starts + 1) * (
            self._checked.batches < RESTING_BATCHES
        )
        if history.short_starts >= MOST_SHORT_STARTS:
            return self._drop_moves(f"the script keeps changing {changed} in mid-epoch")
        notices.print_once(CHANGED.format(changed, history.name))
        self._switch([])
        self._resting = RESTING_BATCHES

    def _switch(self, fixes: list[Fix]) -> None:
        earlier, self._resting = self._checked, None
        internals.stop_workers(earlier.iterator.inner)
        if earlier in self._history.kept:
            self._history.kept.remove(earlier)
        self._checked = self._start(fixes, earlier)
