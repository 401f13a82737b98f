"""Applies a plan's fixes to the loaders that it was proven on, each time that one is iterated."""

import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from dlprof.errors import ConfigError
from dlprof.fixes import notices, plan
from dlprof.fixes.base import Fix
from dlprof.fixes.fixed_loader import make_fixed_loader, refusals, why_not_fixable, with_settings
from dlprof.fixes.guards import moves
from dlprof.fixes.guards.iterator import GuardedIterator, History
from dlprof.fixes.plan import CHANGES, Fingerprint, PlanEntry
from dlprof.fixes.state.fingerprint import PipelineWalker
from dlprof.instrument.core.guard import is_from_signal_handler
from dlprof.instrument.core.hooks import Call, for_good
from dlprof.instrument.core.proxies import is_copy
from dlprof.instrument.core.side_table import SideTable
from dlprof.instrument.dataloader import hooks, internals
from dlprof.instrument.dataloader.hooks import Layer
from dlprof.instrument.loaders.adapters import adapter_for

CODE = ("dataset", "transforms", "collate")
ASKS_FOR_TYPES = "{} asks for a value's exact type, and could tell an image that is put off"

_for_all: list[PlanEntry] = []
_by_dataset: dict[int, tuple[Callable[[], Any], list[PlanEntry]]] = {}
_histories: SideTable[History] = SideTable()  # by the user's loader
_found: set[str] = set()  # the names of the entries that a loader has matched exactly


def attach() -> None:
    """Apply the plan of `dlprof apply` to every loader. Call it once torch has been imported."""
    _for_all[:] = plan.from_environment()
    _subscribe()


def apply(loader: Any, fixes: str | os.PathLike[str] | plan.Plan) -> Any:
    """Give `loader` the fixes that `dlprof fix` proved for it, from its next epoch, and return it.

    `fixes` is the path of a plan, or what `dlprof.fix` returned. The loader's attributes stay as
    they are, so a framework may build it again.
    """
    entries = fixes.entries if isinstance(fixes, plan.Plan) else plan.read(fixes)
    inner = adapter_for(loader).data_loader(loader)
    if reason := why_not_fixable(loader if inner is None else inner):
        raise ConfigError(f"dlprof.apply cannot fix this loader: {reason}.")
    dataset = inner.dataset
    try:
        held: Callable[[], Any] = weakref.ref(dataset)
    except TypeError:  # such as a list
        held = lambda: dataset  # noqa: E731
    _by_dataset[id(dataset)] = held, entries
    _subscribe()
    return loader


def _subscribe() -> None:
    hooks.ITER.subscribe(Layer.FIXES, _iterate_with_fixes, for_good)
    hooks.pass_subclasses_through_iter(for_good)


def _iterate_with_fixes(proceed: Call, loader: Any) -> Any:
    try:
        chosen = _choose_loader(loader)
    except Exception as error:
        if is_from_signal_handler(error):
            raise
        notices.warn_dropped(f"a loader runs without its fixes, which failed: {error!r}")
        chosen = loader
    iterator = proceed(chosen)
    if chosen is not loader and loader.persistent_workers:  # the script may drop it, to restart
        internals.set_persistent_iterator(loader, iterator)
    return iterator


def _choose_loader(loader: Any) -> Any:
    held, own = _by_dataset.get(id(loader.dataset), (None, []))
    entries = own if held and held() is loader.dataset else _for_all
    if not entries or get_worker_info() or is_copy(loader):
        return loader
    history = _histories.get(id(loader))
    if (iterator := internals.persistent_iterator(loader)) is not None:  # it ignores any change
        running = with_settings(loader, history.fixes) if history else loader
        internals.set_persistent_iterator(running, iterator)
        return running
    if history is None:
        _histories.put(loader, history := History())
    return with_plan(loader, entries, history)


def with_plan(loader: Any, entries: list[PlanEntry], history: History) -> Any:
    """Return the loader to iterate for one epoch: a guarded copy, unless no fix is left."""
    fixes = select_fixes(loader, entries, history)
    if history.name:
        notices.ledger.note_fixes(history.name, [])
    if not fixes:
        history.kept.clear()
        return loader
    if isinstance(loader.dataset, IterableDataset):  # its fixes need no way back
        fixed, (refused, _) = make_fixed_loader(loader, fixes), notices.take_worker_status()
        for name, reason in refused.items():
            notices.fail_if_strict(f"{history.name} runs without {name}: {reason}.")
        notices.ledger.note_fixes(history.name, [e.name for e in fixes if e.name not in refused])
        return fixed
    notices.ledger.is_counting = True
    plain, fixed = with_settings(loader, []), with_settings(loader, fixes)
    select = partial(select_fixes, plain, entries, history)
    internals.set_iterator_factory(fixed, partial(GuardedIterator, plain, fixes, history, select))
    return fixed


def select_fixes(loader: Any, entries: list[PlanEntry], history: History) -> list[Fix]:
    """Return the plan's fixes that are still valid and safe for `loader`. Warn about the rest."""
    entry, changed = _entry_for(loader, entries)
    history.fixes = []
    if entry is None:
        notices.print_once(
            f"the plan has nothing for this loader of {type(loader.dataset).__name__}."
        )
        return []
    with suppress(KeyError, OSError):
        os.unlink(os.environ[plan.UNREACHED_VARIABLE])
    # A second loader that resembles a matched one, such as a test loader, is no loss.
    is_another = entry.name in _found and not entry.proven_on["shuffles"] and not history.batches
    history.name, drop = (
        entry.name,
        notices.print_once if is_another and changed else notices.warn_dropped,
    )
    _found.update([] if changed else [entry.name])
    fixes = [fix for fix in entry.fixes if fix.name not in history.dropped]
    if stale := [fix for fix in fixes if set(fix.depends_on) & set(changed)]:
        parts = [CHANGES[p] for p in changed if any(p in fix.depends_on for fix in stale)]
        drop(
            f"{entry.name} has changed since its fixes were checked: {'; '.join(parts)}. It "
            f"runs without {_names(stale)}. Run dlprof fix again to get those back."
        )
        history.note_reason(stale, f"the script changes {' and '.join(parts)} as it runs")
    fixes = [fix for fix in fixes if fix not in stale]
    for find in (partial(_unsafe_reasons, history=history), refusals):
        for name, reason in (refused := find(loader, fixes)).items():
            drop(f"{entry.name} runs without {name}: {reason}.")
            history.reasons.setdefault(name, reason)
        fixes = [fix for fix in fixes if fix.name not in refused]
    if fixes and notices.is_first_rank():
        notices.print_once(f"{entry.name} runs with {_names(fixes)}.")
    history.fixes = fixes
    return fixes


def _entry_for(loader: Any, entries: list[PlanEntry]) -> tuple[PlanEntry | None, list[str]]:
    """Return the entry that is most like the loader, and the parts in which they differ."""
    seen = [PipelineWalker(loader).fingerprint()]
    if not any(_is_as_proven(each, seen[0]) for each in entries):
        seen.append(PipelineWalker(loader, is_first_form=True).fingerprint())

    def changes(entry: PlanEntry) -> list[str]:
        parts = [part for part in CHANGES if all(entry.proven_on[part] != e[part] for e in seen)]
        return [part for part in parts if part != "cores" or not _has_cores(entry, loader, seen[0])]

    def likeness(entry: PlanEntry) -> tuple[bool, bool, int]:
        changed = changes(entry)
        return set(CODE).isdisjoint(changed), "shuffles" not in changed, -len(changed)

    entry = max(entries, key=likeness)
    return (entry, changes(entry)) if any(likeness(entry)[:2]) else (None, [])


def _is_as_proven(entry: PlanEntry, now: Fingerprint) -> bool:
    return all(entry.proven_on[part] == now[part] for part in CODE)


def _has_cores(entry: PlanEntry, loader: Any, now: Fingerprint) -> bool:
    """Return whether the plan's workers still suit this rank, whose core count has changed."""
    workers, proven = with_settings(loader, entry.fixes).num_workers, entry.proven_on["cores"]
    if type(proven) is int and now["cores"] > proven:
        return bool(workers >= loader.num_workers)
    return bool(workers <= now["cores"])


def _unsafe_reasons(loader: Any, fixes: list[Fix], history: History) -> dict[str, str]:
    """Return, by fix name, why the guards cannot vouch for some of the fixes."""
    is_needed = any(fix.defers_images or fix.moves_samples for fix in fixes)
    if not (is_needed or (fixes and not isinstance(loader.dataset, IterableDataset))):
        return {}
    if why_not_fixable(loader):
        return {}
    snapshot, reasons = history.snapshot_of(loader), {}
    for fix in fixes:
        if fix.defers_images and snapshot.asks_for_types:
            reasons[fix.name] = ASKS_FOR_TYPES.format(snapshot.asks_for_types)
        elif fix.moves_samples and (
            reason := moves.why_not_movable(loader, with_settings(loader, [fix]), snapshot)
        ):
            reasons[fix.name] = reason
    return reasons


def _names(fixes: list[Fix]) -> str:
    return ", ".join(fix.name for fix in fixes)
