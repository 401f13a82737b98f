"""Reads the memory of a process tree, or estimates it where the tree is too large to scan."""

import os
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import psutil

from dlprof.supervisor.resources.tree import ProcessTree
from dlprof.system import procfs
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
    segment_pss: int = 0  # the part of `shared_pss` in /dev/shm, so without pinned memory
    written: int | None = None  # private pages that the process has written to

    def copied(self, inherited: int | None) -> int | None:
        """Return how much of the heap that a forked worker inherited it no longer shares."""
        if inherited is None or self.written is None:
            return None
        own = max(0, self.written - self.shared_pss)
        return max(0, min(own, inherited - (self.anonymous - own)))


def scan(process: psutil.Process) -> ProcessMemory | None:
    """Read a process's memory in full, which walks every page. Return None if it has gone."""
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
    """Return the RSS from a cheap counter, or 0 for a process that has gone."""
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
    """Return the size of the shared-memory segments that the processes hold, each counted once.

    A queued batch is a file that its worker keeps open, or under torch's `file_system` strategy a
    file named after its worker.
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


class _TrackedProcess(NamedTuple):
    is_forked: bool
    inherited: int  # the heap that it began with, or had when it was first seen
    scanned_s: float = -1.0
    reading: ProcessMemory | None = None


class RollingScan:
    """Estimates the memory of a process tree that is too large to scan as a whole.

    A process's PSS changes whenever another comes or goes, but its private memory does not. So
    processes can be scanned one at a time, and counters say what has changed since.
    """

    def __init__(
        self, tree: ProcessTree, inherited: Callable[[int], int | None], budget: float
    ) -> None:
        self._tree, self._inherited, self._budget = tree, inherited, budget
        self._known: dict[int, _TrackedProcess] = {}
        self._next_s = 0.0
        self._copied = 0.0  # inherited bytes that the mean worker has copied; outlasts a restart

    @property
    def readings(self) -> dict[int, ProcessMemory]:
        return {pid: each.reading for pid, each in self._known.items() if each.reading}

    def advance(self, now_s: float) -> None:
        """Scan the process that has waited longest, forked ones first, if the budget allows."""
        self._known = {pid: self._known.get(pid) or self._new(pid) for pid in self._tree.processes}
        if now_s < self._next_s or not self._known:
            return
        began = time.thread_time()
        pid = min(
            self._known, key=lambda p: (self._known[p].scanned_s, not self._known[p].is_forked)
        )
        reading = scan(self._tree.processes[pid])
        self._known[pid] = self._known[pid]._replace(scanned_s=now_s, reading=reading)
        self._next_s = now_s + (time.thread_time() - began) / self._budget
        forks = [each for each in self._known.values() if each.is_forked and each.reading]
        if copied := [each.reading.copied(each.inherited) or 0 for each in forks if each.reading]:
            self._copied = fmean(copied)

    def _new(self, pid: int) -> _TrackedProcess:
        is_forked = procfs.is_forked(pid) and pid not in self._tree.roots
        return _TrackedProcess(is_forked, self._inherited(pid) or procfs.anonymous_bytes(pid) or 0)

    def total(self) -> int | None:
        """Return the tree's memory, without shared memory. Mapped files count once, as in the
        process that has most of them."""
        heaps, files = 0.0, 0
        for pid, known in self._known.items():
            if sizes := procfs.resident_sizes(pid):
                heaps += self._own(known, sizes.anonymous)
                files = max(files, sizes.files)
        return round(heaps + files) or None

    def _own(self, known: _TrackedProcess, anonymous: int) -> float:
        if not known.is_forked:
            return anonymous
        if (reading := known.reading) and reading.written is not None:
            return max(0, reading.written - reading.shared_pss + anonymous - reading.anonymous)
        return max(0, anonymous - known.inherited) + self._copied
