"""Reads cheap Linux-only counters. Each is None or empty elsewhere, or if the process has gone."""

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
    """Return a process's heap size, cheaply enough to follow it between full scans."""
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
    """Return whether a process still runs the program of the one that it was forked from."""
    with suppress(OSError):
        flags = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()[6]
        return bool(int(flags) & FORKED_WITHOUT_EXEC)
    return False


def own_anonymous_bytes() -> int | None:
    return anonymous_bytes(os.getpid())


def running_threads(pid: int) -> int | None:
    """Return how many of a process's threads are on a core, or waiting for one, right now."""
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
    """Return the CPU nanoseconds of a thread of this process. This avoids Python's
    `pthread_getcpuclockid`, which can crash on a thread that has just ended."""
    if sys.platform != "linux" or native_id is None:
        return None
    try:
        return time.clock_gettime_ns(~native_id << 3 | 6)
    except OSError:
        return None


def thread_queued(native_id: int | None) -> int | None:
    """Return the nanoseconds that a thread of this process has waited for a core."""
    try:
        return int(Path(f"/proc/self/task/{native_id}/schedstat").read_bytes().split()[1])
    except (OSError, IndexError):
        return None


def open_files(pid: int) -> dict[str, str]:
    """Return the target of each of a process's descriptors, by the path of its link in /proc."""
    targets = {}
    with suppress(OSError):
        for name in os.listdir(folder := f"/proc/{pid}/fd/"):
            with suppress(OSError):
                targets[folder + name] = os.readlink(folder + name)
    return targets


class ThreadCounter:
    """Reads a /proc file of the calling thread's totals. It stays open, so a read is one call."""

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


def waits_for_locks(pid: int) -> bool:
    """Return whether every thread of a process is waiting for a lock or a condition."""
    with suppress(OSError):
        places = [each.read_text() for each in Path(f"/proc/{pid}/task").glob("*/wchan")]
        return bool(places) and all("futex" in each for each in places)
    return False
