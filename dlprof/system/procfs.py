"""Cheap counters that only Linux has. Each is None elsewhere, and for a process that has gone."""

import os
import re
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dlprof.system.descriptor import Descriptor

FORKED_WITHOUT_EXEC = 0x40


def anonymous_bytes(pid: int) -> int | None:
    """From a counter, so it is cheap enough to follow the heap between scans."""
    try:
        _, resident, backed, *_ = map(int, Path(f"/proc/{pid}/statm").read_bytes().split())
    except (OSError, ValueError) as error:
        if isinstance(error, OSError) and error.errno is None:  # the error of a script's alarm
            raise
        return None
    return (resident - backed) * os.sysconf("SC_PAGE_SIZE") if resident else None


class ResidentSizes(NamedTuple):
    anonymous: int
    files: int


def resident_sizes(pid: int) -> ResidentSizes | None:
    with suppress(OSError):
        found = re.findall(rb"Rss(?:Anon|File):\s+(\d+)", Path(f"/proc/{pid}/status").read_bytes())
        return ResidentSizes(*(1024 * int(each) for each in found)) if len(found) == 2 else None
    return None


def is_forked(pid: int) -> bool:
    """Whether it still runs the program of the process that it was forked from."""
    with suppress(OSError):
        flags = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()[6]
        return bool(int(flags) & FORKED_WITHOUT_EXEC)
    return False


def own_anonymous_bytes() -> int | None:
    return anonymous_bytes(os.getpid())


def running_threads(pid: int) -> int | None:
    """Those that are on a core, or waiting for one, at this moment."""
    try:
        threads = os.listdir(folder := f"/proc/{pid}/task")
    except OSError:
        return None
    running = 0
    for thread in threads:
        with suppress(OSError):
            running += Path(folder, thread, "stat").read_bytes().rpartition(b") ")[2][:1] == b"R"
    return running


def thread_cpu(native_id: int | None) -> int | None:
    """Nanoseconds, of a thread of this process. Python's own way to its clock can crash on one that
    has just ended."""
    if sys.platform != "linux" or native_id is None:
        return None
    try:
        return time.clock_gettime_ns(~native_id << 3 | 6)
    except OSError:
        return None


def thread_queued(native_id: int | None) -> int | None:
    """Nanoseconds that a thread of this process has waited for a core."""
    try:
        return int(Path(f"/proc/self/task/{native_id}/schedstat").read_bytes().split()[1])
    except (OSError, IndexError):
        return None


def open_files(pid: int) -> dict[str, str]:
    """What each descriptor's link points to."""
    targets = {}
    with suppress(OSError):
        for name in os.listdir(folder := f"/proc/{pid}/fd/"):
            with suppress(OSError):
                targets[folder + name] = os.readlink(folder + name)
    return targets


class ThreadCounter:
    """Running totals about the calling thread. The file stays open, so a reading is one call."""

    def __init__(self, name: str) -> None:
        self._path = f"/proc/thread-self/{name}"
        self._thread: int | None = None
        self._file: Descriptor | None = None

    def read(self) -> list[bytes]:
        try:
            if self._thread != (thread := threading.get_ident()):
                self.close()
                self._thread = thread
                self._file = Descriptor(self._path, os.O_RDONLY)
            return os.pread(self._file.number, 256, 0).split() if self._file else []
        except OSError as error:
            if error.errno is None:  # not the system's, but the TimeoutError of a script's alarm
                raise
            return []

    def close(self) -> None:
        self._thread = self._file = None
