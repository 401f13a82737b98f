"""Makes native code fail if it opens a file, since the cache would not see that file change."""

import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dlprof.fixes.runtime import files

COPYING_A_DESCRIPTOR = ("dup", "fromfile")


@contextmanager
def only_known_opens() -> Iterator[None]:
    """Meanwhile this process can open nothing, except at the moments when `files.py` sees it."""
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
