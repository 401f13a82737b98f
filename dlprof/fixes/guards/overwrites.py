"""Notices when the training loop overwrites a file, which workers may have read already.

Workers name the files that they read, but may miss one that a rare sample opens in native code.
"""

import functools
import os
import sys
import threading
import weakref
from contextlib import suppress
from typing import Any

from dlprof.instrument.core.hooks import Call, around, for_good, hook

# For each of Python's audit events, the argument that names the file.
REPLACING = {"os.rename": 1, "os.remove": 0, "os.truncate": 0}
PROGRAMS = ("subprocess.Popen", "os.system")
EVENTS = frozenset({"open", *REPLACING, *PROGRAMS})
# These open their file where Python does not see it. Each has the argument that names it.
NATIVE_WRITERS = (
    ("torch", "save", 1),
    ("cv2", "imwrite", 0),
    ("safetensors.torch", "save_file", 1),
)


class Overwrites:
    """Holds the first of the older files that the loop's thread has overwritten or removed."""

    def __init__(self) -> None:
        self.first: str | None = None
        self.thread: int | None = None  # the loop's, while it is outside the loader
        self._created: set[str] = set()
        _listen()
        for module, name, nth in NATIVE_WRITERS:
            if hasattr(sys.modules.get(module), name):
                hook(sys.modules[module], name, _native_writer(nth), for_good)
        _listening.add(self)

    def note(self, path: Any) -> None:
        if isinstance(path, str | bytes | os.PathLike):
            name = os.fsdecode(path)
            if not os.path.lexists(name):
                self._created.add(name)
            elif os.path.isfile(name) and name not in self._created and "__pycache__" not in name:
                self.first = self.first or f"the file {name}"


_listening: "weakref.WeakSet[Overwrites]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_listening.clear)


def _of_this_thread() -> list[Overwrites]:
    with suppress(RuntimeError):  # another thread has just added one
        return [each for each in _listening if each.thread == threading.get_ident()]
    return []


@functools.cache
def _listen() -> None:
    sys.addaudithook(_audit)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    for each in _of_this_thread() if event in EVENTS else ():
        if event in PROGRAMS:
            each.first = each.first or "whatever another program has written"
        elif event in REPLACING:
            each.note(args[REPLACING[event]])
        elif args[2] & (os.O_WRONLY | os.O_RDWR) and not args[2] & os.O_APPEND:
            each.note(args[0])


@functools.cache
def _native_writer(nth: int) -> Call:
    @around
    def write(proceed: Call, /, *args: Any, **kwargs: Any) -> Any:
        for each in _of_this_thread():
            for path in args[nth : nth + 1] or kwargs.values():
                each.note(path)
        return proceed(*args, **kwargs)

    return write
