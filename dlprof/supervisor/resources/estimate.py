"""The memory of a process tree that is too large to scan as a whole.

A process's PSS changes whenever another comes or goes, but what it has to itself does not. So
processes can be scanned one at a time, and counters say what has changed since.
"""

import time
from collections.abc import Callable
from statistics import fmean
from typing import NamedTuple

from dlprof.supervisor.resources import memory
from dlprof.supervisor.resources.tree import ProcessTree
from dlprof.system import procfs


class _Known(NamedTuple):
    is_forked: bool
    inherited: int  # the heap that it began with, or had when it was first seen
    scanned_s: float = -1.0
    reading: memory.ProcessMemory | None = None


class RollingScan:
    def __init__(
        self, tree: ProcessTree, inherited: Callable[[int], int | None], budget: float
    ) -> None:
        self._tree, self._inherited, self._budget = tree, inherited, budget
        self._known: dict[int, _Known] = {}
        self._next_s = 0.0
        self._copied = 0.0  # of what it inherited, by the usual worker. It outlasts a restart

    @property
    def readings(self) -> dict[int, memory.ProcessMemory]:
        return {pid: each.reading for pid, each in self._known.items() if each.reading}

    def advance(self, now_s: float) -> None:
        """Scans the forked process that has waited longest, if the budget allows."""
        self._known = {pid: self._known.get(pid) or self._new(pid) for pid in self._tree.processes}
        if now_s < self._next_s or not self._known:
            return
        began = time.thread_time()
        pid = min(
            self._known, key=lambda p: (self._known[p].scanned_s, not self._known[p].is_forked)
        )
        reading = memory.scan(self._tree.processes[pid])
        self._known[pid] = self._known[pid]._replace(scanned_s=now_s, reading=reading)
        self._next_s = now_s + (time.thread_time() - began) / self._budget
        forks = [each for each in self._known.values() if each.is_forked and each.reading]
        if copied := [each.reading.copied(each.inherited) or 0 for each in forks if each.reading]:
            self._copied = fmean(copied)

    def _new(self, pid: int) -> _Known:
        is_forked = procfs.is_forked(pid) and pid not in self._tree.roots
        return _Known(is_forked, self._inherited(pid) or procfs.anonymous_bytes(pid) or 0)

    def total(self) -> int | None:
        """Without shared memory. Files count once, as in the process that has most of them."""
        heaps, files = 0.0, 0
        for pid, known in self._known.items():
            if sizes := procfs.resident_sizes(pid):
                heaps += self._own(known, sizes.anonymous)
                files = max(files, sizes.files)
        return round(heaps + files) or None

    def _own(self, known: _Known, anonymous: int) -> float:
        if not known.is_forked:
            return anonymous
        if (reading := known.reading) and reading.written is not None:
            return max(0, reading.written - reading.shared_pss + anonymous - reading.anonymous)
        return max(0, anonymous - known.inherited) + self._copied
