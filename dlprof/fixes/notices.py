"""Prints the fixes' messages and warnings while the user's script runs."""

import contextlib
import multiprocessing.util
import os
import sys

from dlprof import units
from dlprof.fixes.plan import STRICT_VARIABLE

_said: set[str] = set()
_given_up: dict[str, str] = {}  # since the last report, with the reasons


class Ledger:
    """Counts what the fixes have done in this process, for a one-line summary at exit."""

    def __init__(self) -> None:
        self.fixes: dict[str, dict[str, None]] = {}  # the fixes that ran, by loader name
        self.cache_hits = self.audited = 0
        self.is_counting = False  # a guard counts these, and a stream has none
        self.unreported_hits = 0  # in the process that makes the batches
        self.is_silent = False  # while fixes are only being tried

    def note_fixes(self, loader: str, names: list[str]) -> None:
        if self.is_silent:
            return
        if not self.fixes and is_first_rank():  # unlike atexit, this also runs in a forked rank
            multiprocessing.util.Finalize(None, self._say_summary, exitpriority=0)
        self.fixes.setdefault(loader, {}).update(dict.fromkeys(names))

    def _say_summary(self) -> None:
        if self.fixes:
            print_once(self.summary())

    def summary(self) -> str:
        ran = (f"{name} ran with {', '.join(own) or 'no fix'}" for name, own in self.fixes.items())
        counts = units.count(self.cache_hits, "cache hit"), units.count(self.audited, "sample")
        guarded = f" {counts[0]}, {counts[1]} audited." if self.is_counting else ""
        return f"{'; '.join(ran)}.{guarded}"


ledger = Ledger()


def print_once(line: str) -> None:
    """Print `line` once per process, bypassing `sys.stderr`, which belongs to the script."""
    if line not in _said and sys.__stderr__ is not None and not ledger.is_silent:
        _said.add(line)
        with contextlib.suppress(OSError):
            os.write(2, f"dlprof: {line}\n".encode(errors="replace"))


def print_from_first_worker(line: str) -> None:
    """Print a line that every worker would print, from the first worker only."""
    from torch.utils.data import get_worker_info

    if not getattr(get_worker_info(), "id", 0):
        print_once(line)


def warn_dropped(line: str) -> None:
    """Say that a loader runs without a fix, or end the script under `--strict`."""
    fail_if_strict(line)
    print_once(line)


def fail_if_strict(line: str) -> None:
    if os.environ.get(STRICT_VARIABLE):
        print_once(f"--strict ends the script here. Without that flag, {line}")
        raise SystemExit(1)


def give_up(fix: str, reason: str) -> None:
    """Report that a running fix has stopped working. The guard is told with the next batch."""
    _given_up[fix] = reason
    print_from_first_worker(f"a loader runs without {fix}: {reason}.")


def take_worker_status() -> tuple[dict[str, str], int]:
    """Return the fixes that have given up, and the cache's hits, since the last call."""
    news = dict(_given_up), ledger.unreported_hits
    _given_up.clear()
    ledger.unreported_hits = 0
    return news


def is_first_rank() -> bool:
    from torch import distributed

    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank() == 0
    return os.environ.get("RANK", "0") == "0"
