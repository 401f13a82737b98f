"""Gives a plan's fixes to the loaders that it was proven on, each time that one is iterated."""

import os
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from dlprof.capture.adapters import adapter_for
from dlprof.errors import ConfigError
from dlprof.fixes import plan
from dlprof.fixes.base import Fix
from dlprof.fixes.plan import CHANGES, Entry, Fingerprint
from dlprof.fixes.runtime.fingerprint import Pipeline
from dlprof.fixes.runtime.saying import say
from dlprof.fixes.runtime.twin import obstacle, refusals, twin_of
from dlprof.probes.guard import hide_hooks, is_from_signal_handler, safely
from dlprof.probes.hooks import for_good, hook
from dlprof.probes.search import fields
from dlprof.probes.side_table import SideTable

CODE = ("dataset", "transforms", "collate")


@dataclass(frozen=True)
class _Running:
    twin: Any
    fixes: list[Fix]
    state: object  # of the dataset, as its workers got it


_for_all: list[Entry] = []
_by_dataset: dict[int, tuple[Callable[[], Any], list[Entry]]] = {}
_running: SideTable[_Running] = SideTable()  # by the user's loader


def attach() -> None:
    """For `dlprof apply`, once torch has been imported."""
    _for_all[:] = plan.from_environment()
    hook(DataLoader, "__iter__", _iter_hook, for_good)


def apply(loader: Any, fixes: str | os.PathLike[str]) -> Any:
    """Returns the loader, whose epochs from now on have the fixes that `dlprof fix` proved for it.

    Its attributes stay as they are, so a framework may build it again.
    """
    entries = plan.read(fixes)
    inner = adapter_for(loader).data_loader(loader)
    if reason := obstacle(loader if inner is None else inner):
        raise ConfigError(f"dlprof.apply cannot fix this loader: {reason}.")
    dataset = inner.dataset
    try:
        held: Callable[[], Any] = weakref.ref(dataset)
    except TypeError:  # such as a list
        held = lambda: dataset  # noqa: E731
    _by_dataset[id(dataset)] = held, entries
    hook(DataLoader, "__iter__", _iter_hook, for_good)
    return loader


def _iter_hook(torchs_iter: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def iterate(self: Any) -> Any:
        try:
            chosen = _to_iterate(self)
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            say(f"a loader runs without its fixes, which failed: {error!r}")
            chosen = self
        try:
            return torchs_iter(chosen)
        except BaseException as error:
            safely(hide_hooks, error)
            raise

    return iterate


def _to_iterate(loader: Any) -> Any:
    held, own = _by_dataset.get(id(loader.dataset), (None, []))
    entries = own if held and held() is loader.dataset else _for_all
    if not entries or get_worker_info() or "dlprof_original" in fields(loader):
        return loader
    running = _running.get(id(loader))
    if loader.persistent_workers and (running or loader._iterator):  # these ignore any change
        return running.twin if running else loader
    pipeline = Pipeline(loader)
    if not (fixes := fitting(loader, entries, pipeline.fingerprint())):
        _running.pop(id(loader), None)
        return loader
    keeps_workers = any(fix.settings().get("persistent_workers") for fix in fixes)
    state = pipeline.state() if keeps_workers else object()
    if not (running and (running.fixes, running.state) == (fixes, state) and _is_idle(running)):
        _running.put(loader, running := _Running(twin_of(loader, fixes), fixes, state))
    return running.twin


def _is_idle(running: _Running) -> bool:
    """Kept workers have one iterator, and the script may still hold that."""
    twin = running.twin
    return (
        twin._iterator is None or sys.getrefcount(twin._iterator) <= 2
    )  # its own, and this call's


def fitting(loader: Any, entries: list[Entry], now: Fingerprint) -> list[Fix]:
    """It says what is applied, and what is not."""

    def likeness(entry: Entry) -> tuple[bool, bool, int]:
        same = {part for part in CHANGES if entry.proven_on[part] == now[part]}
        return same >= set(CODE), "shuffles" in same, len(same)

    entry = max(entries, key=likeness)
    if not any(likeness(entry)[:2]):
        say(f"the plan has nothing for this loader of {type(loader.dataset).__name__}.")
        return []
    changed = [part for part in CHANGES if entry.proven_on[part] != now[part]]
    stale = [fix for fix in entry.fixes if set(fix.depends_on) & set(changed)]
    if stale:
        parts = [CHANGES[p] for p in changed if any(p in fix.depends_on for fix in stale)]
        say(
            f"this loader is not {entry.name} as it was proven. Changed: {'; '.join(parts)}. It "
            f"runs without {_names(stale)}. Run dlprof fix again to get those back."
        )
    fixes = [fix for fix in entry.fixes if fix not in stale]
    for name, reason in (refused := refusals(loader, fixes)).items():
        say(f"{entry.name} runs without {name}: {reason}.")
    if (fixes := [fix for fix in fixes if fix.name not in refused]) and _is_first_rank():
        say(f"{entry.name} runs with {_names(fixes)}.")
    return fixes


def _names(fixes: list[Fix]) -> str:
    return ", ".join(fix.name for fix in fixes)


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"
