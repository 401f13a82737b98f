"""Tracks which loader a thread or process works for, and the settings of that loader's probes."""

import multiprocessing
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from dlprof.instrument.core.guard import safely
from dlprof.instrument.core.hooks import Call, around, hook
from dlprof.instrument.core.side_table import SideTable


@dataclass(frozen=True)
class ProbeSettings:
    """The settings of one loader's probes. They are picklable, so they reach spawned workers."""

    scratch: Path
    loader: int
    probes: bool


class OwningLoader:
    """Represents a loader as the owner of the threads and processes that it starts."""

    def __init__(self, settings: ProbeSettings) -> None:
        self.settings = settings
        self.is_a_function = False  # a function may take its batches from a real loader
        self.adopt_process: Callable[[Any], None] | None = None


class _ThisThread(threading.local):
    owner: OwningLoader | None = None  # whose iter() or next() is running


class _ThisProcess:
    is_worker = False
    is_unwatched = False  # it was watched, and runs on without that


this_thread, this_process = _ThisThread(), _ThisProcess()
_owners: SideTable[OwningLoader] = SideTable()  # by thread


def present_owner() -> OwningLoader | None:
    return this_thread.owner or _owners.get(id(threading.current_thread()))


def is_inside_loader() -> bool:
    """Return whether this thread works for a loader, so that any loader it uses is nested."""
    owner = present_owner()
    if this_process.is_worker or (owner is not None and not owner.is_a_function):
        return True
    worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return bool(worker_info and worker_info() and multiprocessing.parent_process())


def is_owned(thread: threading.Thread, settings: ProbeSettings) -> bool:
    owner = _owners.get(id(thread))
    return this_process.is_worker or (owner is not None and owner.settings == settings)


def hook_starts(undo: ExitStack) -> None:
    hook(threading.Thread, "start", _start, undo)
    hook(BaseProcess, "start", _start, undo)


@around
def _start(proceed: Call, newcomer: Any, /, *args: Any, **kwargs: Any) -> None:
    safely(_adopt, newcomer)
    proceed(newcomer, *args, **kwargs)


def _adopt(newcomer: Any) -> None:
    if (owner := present_owner()) is None:
        return
    if isinstance(newcomer, threading.Thread):
        _owners.put(newcomer, owner)
    elif owner.adopt_process:
        owner.adopt_process(newcomer)
