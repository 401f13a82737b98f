"""Finds the samples that open a file in native code, where no guard would see it change.

The sample is made again in a fork, where such an open fails.
"""

import gc
import os
import resource
import select
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from dlprof.fixes.state import files
from dlprof.system import procfs

COPYING_A_DESCRIPTOR = ("dup", "fromfile")
PATIENCE_S, LOOK_S, STUCK_LOOKS = 60.0, 0.02, 8
NATIVE = "it opens a file in native code, where a change to that file cannot be seen"


class ClearedPaths:
    """Remembers which code paths are known to open files only where `files.py` sees it."""

    def __init__(self) -> None:
        self._cleared: set[object] = set()
        self._suspects: list[set[object]] = []

    def is_accounted_for(self, path: set[object], check: Callable[[], bool]) -> bool:
        """Return whether `path` opens no file unseen. Call `check` only if it has new code."""
        if not (new := path - self._cleared):
            return True
        if any(each - self._cleared <= new for each in self._suspects):
            return False
        if is_cleared := check():
            self._cleared |= new
            self._suspects = [each for each in self._suspects if each - self._cleared]
        else:
            self._suspects.append(new)
        return is_cleared


class ForkResult(NamedTuple):
    repeats: bool  # it gives the same result each time
    opens_unseen: bool


def try_in_fork(make: Callable[[], object], known: object = None) -> ForkResult:
    """Test `make` in a fork, so no generator moves here. A failure counts as an unseen open.

    A result that is `known` already spares making it twice.
    """
    answer, answering = os.pipe()
    with files.unnoted():
        pid = os.fork()
    if not pid:
        try:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # native code would complain
            gc.freeze()  # freeing an inherited decoder would wait for threads that are not here
            _revive_fsspec()
            os.write(answering, bytes(_try_here(make, known)))
        finally:
            os._exit(0)
    os.close(answering)
    try:
        found = _has_answered(pid, answer) and os.read(answer, 2)
        return ForkResult(*map(bool, found or (False, True)))
    finally:
        os.close(answer)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def _has_answered(pid: int, answer: int) -> bool:
    """Wait for the fork, unless it waits for a library's threads, which it does not have."""
    stuck_looks = 0
    for _ in range(round(PATIENCE_S / LOOK_S)):
        if select.select([answer], [], [], LOOK_S)[0]:
            return True
        with files.unnoted():
            stuck_looks = (stuck_looks + 1) * procfs.waits_for_locks(pid)
        if stuck_looks >= STUCK_LOOKS:
            break
    return False


def _try_here(make: Callable[[], object], known: object) -> ForkResult:
    if known is not None:
        with suppress(Exception), _only_known_opens():
            if make() == known:
                return ForkResult(repeats=True, opens_unseen=False)
    usual = make()
    try:
        with _only_known_opens():
            if make() == usual:
                return ForkResult(repeats=True, opens_unseen=False)
    except Exception:
        return ForkResult(repeats=make() == usual, opens_unseen=True)
    repeats = make() == usual
    return ForkResult(repeats, opens_unseen=repeats)


def _revive_fsspec() -> None:
    """Give fsspec's filesystems a new event loop, since a fork lacks the old loop's thread."""
    if module := sys.modules.get("fsspec.asyn"):
        # Only on use: beside an idle loop, a fork that is stuck would not look it.
        module.AsyncFileSystem.loop = property(lambda _: module.get_loop())


@contextmanager
def _only_known_opens() -> Iterator[None]:
    """Within the block, make every open fail unless `files.py` would see it."""
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    is_on, is_announced, is_open, copying = True, False, True, 0

    def allow(is_allowed: bool) -> None:
        nonlocal is_open
        if is_allowed != is_open:
            resource.setrlimit(resource.RLIMIT_NOFILE, usual if is_allowed else (0, usual[1]))
            is_open = is_allowed

    def audit(event: str, _args: Any) -> None:
        nonlocal is_announced
        if is_on and event in (*files.OPENING, "mmap.__new__"):
            allow(is_announced := True)

    def profile(_frame: Any, event: str, called: Any) -> None:
        nonlocal is_announced, copying
        if event.startswith("c_") and getattr(called, "__name__", "") in COPYING_A_DESCRIPTOR:
            copying += 1 if event == "c_call" else -1
        if event in ("c_return", "c_exception"):
            is_announced = False
        allow(is_announced or copying > 0 or files.is_unnoted())

    sys.addaudithook(audit)
    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)
        is_on = False
        allow(True)
