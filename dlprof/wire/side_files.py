"""Files beside the journals: a process's stack dumps, and the functions that may fetch its batches
where it found no loader."""

import faulthandler
import json
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from typing_extensions import TypedDict

# A real-time signal where there is one: training frameworks claim SIGUSR1 and SIGUSR2.
DUMP_SIGNAL: int = signal.SIGRTMIN + 6 if hasattr(signal, "SIGRTMIN") else signal.SIGUSR2


def stack_file(scratch: Path, pid: int) -> Path:
    return scratch / f"{pid}-fault.stack"


def _open_stack_file(scratch: Path) -> int:
    return os.open(stack_file(scratch, os.getpid()), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)


@contextmanager
def stack_dumps_on_request(scratch: Path) -> Iterator[None]:
    """Dump stacks on request only, and only inside the block, for a process that is not ours."""
    fd = _open_stack_file(scratch)
    faulthandler.register(DUMP_SIGNAL, fd)
    try:
        yield
    finally:
        faulthandler.unregister(DUMP_SIGNAL)
        os.close(fd)


def enable_stack_dumps(scratch: Path) -> None:
    """Write this process's stacks to its stack file when it crashes or is asked to."""
    try:
        fd = _open_stack_file(scratch)
    except OSError:  # the supervisor has gone
        return
    faulthandler.disable()  # a forked worker inherits "enabled" without the handlers
    faulthandler.enable(fd)
    faulthandler.register(DUMP_SIGNAL, fd)


SUFFIX = ".scouted"
# A function that has given fewer batches may only have been a helper at start-up.
FEW_BATCHES = 20


class LikelyFetch(TypedDict):
    stepping_s: float
    has_trained: bool  # a backward pass was seen, so this is no set-up
    functions: dict[str, float]  # the likeliest first, each with its share of the time


def read_likely_fetch(scratch: Path) -> LikelyFetch | None:
    found: list[LikelyFetch] = [json.loads(file.read_text()) for file in scratch.glob(f"*{SUFFIX}")]
    return max(found, key=lambda each: each["stepping_s"], default=None)
