"""What the fixes have to tell the user of a running script."""

import contextlib
import os
import sys

_said: set[str] = set()


def say(line: str) -> None:
    """Once in each process. Not through sys.stderr, which is the script's."""
    if line not in _said and sys.__stderr__ is not None:
        _said.add(line)
        with contextlib.suppress(OSError):
            os.write(2, f"dlprof: {line}\n".encode(errors="replace"))


def say_from_workers(line: str) -> None:
    """What every worker finds, the first one says."""
    from torch.utils.data import get_worker_info

    if not getattr(get_worker_info(), "id", 0):
        say(line)
