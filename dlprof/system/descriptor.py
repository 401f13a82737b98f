"""Provides an open file that closes itself without running any Python code.

Python drops an error that a signal handler raises inside a finaliser, so one that is written in
Python could swallow a script's Ctrl-C or alarm.
"""

import os
from collections.abc import Callable
from functools import partial
from operator import attrgetter


class Descriptor:
    """Owns the file descriptor `number`, and closes it when it is garbage-collected."""

    _close: Callable[[], object] = bool  # a no-op, for when the file could not be opened
    __del__ = property(attrgetter("_close"))

    def __init__(self, path: str | os.PathLike[str], flags: int) -> None:
        self.number = os.open(path, flags, 0o600)
        self._close = partial(os.close, self.number)
