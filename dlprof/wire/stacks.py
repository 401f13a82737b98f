"""Stacks of a process that has crashed or hangs, through faulthandler."""

import faulthandler
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# A real-time signal where there is one: training frameworks claim SIGUSR1 and SIGUSR2.
DUMP_SIGNAL: int = signal.SIGRTMIN + 6 if hasattr(signal, "SIGRTMIN") else signal.SIGUSR2


def stack_file(scratch: Path, pid: int) -> Path:
    return scratch / f"{pid}-fault.stack"


def _open_stack_file(scratch: Path) -> int:
    return os.open(stack_file(scratch, os.getpid()), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)


@contextmanager
def lending_stacks(scratch: Path) -> Iterator[None]:
    """For a process that is not dlprof's own: stacks on request only, and only meanwhile."""
    fd = _open_stack_file(scratch)
    faulthandler.register(DUMP_SIGNAL, fd)
    try:
        yield
    finally:
        faulthandler.unregister(DUMP_SIGNAL)
        os.close(fd)


def offer_stacks(scratch: Path) -> None:
    """Write this process's stacks to its stack file when it crashes or is asked to."""
    try:
        fd = _open_stack_file(scratch)
    except OSError:  # the supervisor has gone
        return
    faulthandler.disable()  # a forked worker inherits "enabled" without the handlers
    faulthandler.enable(fd)
    faulthandler.register(DUMP_SIGNAL, fd)
