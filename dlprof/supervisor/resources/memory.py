"""Reads the memory of a process tree: its PSS, plus the batches that no process has mapped."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from dlprof.system.procfs import anonymous_bytes, open_files

SHM = "/dev/shm/"
SEGMENT_PSS = re.compile(rb" /dev/shm/.*?\nPss: +(\d+) kB", re.DOTALL)
# Telling one kind of shared memory from another takes a second, slower scan.
WORTH_SORTING_BYTES = 4 << 20


@dataclass(frozen=True)
class ProcessMemory:
    rss: int
    pss: int | None
    uss: int | None
    shared_pss: int = 0  # the part of PSS that is shared memory
    anonymous: int = 0
    segment_pss: int = 0  # the part of that in /dev/shm. Pinned memory is shared, but is not there
    written: int | None = None  # private pages that the process has written to

    def copied(self, inherited: int | None) -> int | None:
        """How much of the heap that a forked worker began with it no longer shares."""
        if inherited is None or self.written is None:
            return None
        own = max(0, self.written - self.shared_pss)
        return max(0, min(own, inherited - (self.anonymous - own)))


def scan(process: psutil.Process) -> ProcessMemory | None:
    """A full reading, for which the kernel walks every page. None for a process that has gone."""
    try:
        text = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
    except OSError:
        return _scan_portably(process)
    kib = {name: int(value) for name, value in re.findall(r"(\w+): +(\d+) kB", text)}
    if "Pss" not in kib:
        return None
    return ProcessMemory(
        rss=kib["Rss"] * 1024,
        pss=kib["Pss"] * 1024,
        uss=(kib["Private_Clean"] + kib["Private_Dirty"]) * 1024,
        shared_pss=kib.get("Pss_Shmem", 0) * 1024,
        segment_pss=_segment_pss(process.pid, kib.get("Pss_Shmem", 0) * 1024),
        anonymous=kib["Anonymous"] * 1024,
        written=kib["Private_Dirty"] * 1024,
    )


def resident_bytes(process: psutil.Process) -> int:
    """From a counter. It is 0 for a process that has gone."""
    with suppress(psutil.Error):
        return int(process.memory_info().rss)
    return 0


def _segment_pss(pid: int, shared_pss: int) -> int:
    if shared_pss < WORTH_SORTING_BYTES:
        return shared_pss
    with suppress(OSError):
        return 1024 * sum(map(int, SEGMENT_PSS.findall(Path(f"/proc/{pid}/smaps").read_bytes())))
    return shared_pss


def _scan_portably(process: psutil.Process) -> ProcessMemory | None:
    with suppress(psutil.Error):
        try:
            info = process.memory_full_info()
        except psutil.AccessDenied:
            return ProcessMemory(process.memory_info().rss, None, None)
        if info.rss:
            pss = getattr(info, "pss", None)
            return ProcessMemory(info.rss, pss, info.uss, 0, anonymous_bytes(process.pid) or 0)
    return None


def segment_bytes(pids: Iterable[int]) -> int | None:
    """The shared-memory segments that the processes hold, each counted once.

    A queued batch is a file that its worker keeps open, or under torch's `file_system` strategy
    a file named after its worker.
    """
    if not os.path.isdir("/proc/self/fd") or not os.path.isdir(SHM):
        return None
    prefixes = tuple(f"torch_{pid}_" for pid in pids)
    paths = [SHM + name for name in os.listdir(SHM) if name.startswith(prefixes)]
    paths += [link for pid in pids for link in _open_segments(pid)]
    sizes = {}
    for path in paths:
        with suppress(OSError):
            status = os.stat(path)
            if status.st_dev == os.stat(SHM).st_dev:  # the descriptor may have been reused
                sizes[status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())


def _open_segments(pid: int) -> list[str]:
    files = open_files(pid).items()
    return [link for link, file in files if file.startswith(SHM) and file.endswith(" (deleted)")]
