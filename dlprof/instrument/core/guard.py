"""Keeps the probes' own faults away from the code that they observe.

A hook has three parts: our work before, the user's call, and our work after. Our parts go through
`safely` or, where that extra call would cost too much, catch their errors and pass them to
`report_failure`.
"""

import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from types import FrameType
from typing import Any, ParamSpec, TypeVar

from dlprof.system.code_owners import INSTRUMENT
from dlprof.wire.journal import Journal

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

MAX_FAILURES_REPORTED = 10
_OUR_FILES = f"{INSTRUMENT}{os.sep}"

_reported_causes: set[str] = set()
_scratch: Path | None = None


def report_to(scratch: Path) -> None:
    """Send later probe failures to the supervisor too, which lists them in its report."""
    global _scratch
    _scratch = scratch


def is_probe_file(path: str) -> bool:
    """Return whether `path` is in the scratch directory, through which the probes report."""
    return _scratch is not None and path.startswith(f"{_scratch}{os.sep}")


def safely(
    probe: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result | None:
    """Call `probe`. If it raises, report the failure and return None."""
    try:
        return probe(*args, **kwargs)
    except Exception as error:
        report_failure(error)
        return None


def quietly(probe: Callable[..., Result], /, *args: Any) -> Result | None:
    """Call `probe`, or silently return None if it raises, as it may on unusual user objects."""
    try:
        return probe(*args)
    except Exception as error:
        if is_from_signal_handler(error):
            raise
        return None


def report_failure(error: Exception) -> None:
    if is_from_signal_handler(error):
        try:
            raise error
        finally:
            del error  # or it and this frame would keep each other, and the loader, alive
    with suppress(Exception):
        if (cause := repr(error)) not in _reported_causes and len(
            _reported_causes
        ) < MAX_FAILURES_REPORTED:
            _reported_causes.add(cause)
            with suppress(OSError):
                _say(f"dlprof: a probe failed, and training goes on without it: {cause}\n")
            if _scratch:
                Journal(_scratch).send({"event": "probe_failed", "cause": cause})


def hides_frames(hook: Callable[..., Result]) -> Callable[..., Result]:
    """Wrap a hook so that our frames are left out of the tracebacks that pass through it."""

    def hidden(*args: Any, **kwargs: Any) -> Result:
        try:
            return hook(*args, **kwargs)
        except BaseException as error:
            safely(hide_hooks, error)
            raise

    return hidden


def hide_hooks(error: BaseException) -> None:
    """Take our frames out of the traceback of an error that is passing through them."""
    entry, kept = error.__traceback__, []
    while entry is not None:
        if not entry.tb_frame.f_code.co_filename.startswith(_OUR_FILES):
            kept.append(entry)
        entry = entry.tb_next
    for outer, inner in zip(kept, [*kept[1:], None], strict=False):
        outer.tb_next = inner
    error.__traceback__ = kept[0] if kept else None


def is_from_signal_handler(error: Exception) -> bool:
    """Return whether a signal handler of the script's raised `error` while a probe was running.

    A handler that has since been removed is recognised by the frame that it got as an argument.
    """
    handlers = [signal.getsignal(number) for number in range(1, signal.NSIG)]
    codes = [getattr(each, "__code__", None) for each in handlers]
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(
        frame.f_code in codes or _was_given(frame, caller) for caller, frame in pairwise(frames)
    )


def _was_given(frame: FrameType, caller: FrameType) -> bool:
    if frame.f_code.co_filename.startswith(_OUR_FILES):  # some of ours walk the stack
        return False
    values = list(frame.f_locals.values())
    values += [item for value in values if type(value) is tuple for item in value[-1:]]  # *args
    return any(value is caller for value in values)


def _say(line: str) -> None:
    """Write to descriptor 2. Text stuck in sys.stderr's buffer would change the exit status."""
    if sys.__stderr__ is not None:  # else descriptor 2 may be one of the script's files
        os.write(2, line.encode(errors="replace"))
