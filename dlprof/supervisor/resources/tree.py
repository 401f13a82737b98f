"""Tracks the processes that belong to a trial."""

import os
from contextlib import suppress

import psutil


class ProcessTree:
    """Tracks some root processes and their descendants. A refresh inspects only new processes."""

    def __init__(self, roots: dict[int, int]) -> None:
        """`roots` maps each root's process id to its rank."""
        self.ranks, self.roots = dict(roots), set(roots)
        self.processes: dict[int, psutil.Process] = {}
        self._strangers = {os.getpid()}

    def refresh(self) -> None:
        """Drop the processes that have ended and add new ones, parents before their children."""
        alive = set(psutil.pids())
        self._strangers &= alive
        self.processes = {pid: p for pid, p in self.processes.items() if pid in alive}
        self.ranks = {pid: rank for pid, rank in self.ranks.items() if pid in alive}
        newcomers: dict[int, tuple[psutil.Process, int]] = {}
        for pid in sorted(alive - self._strangers - self.processes.keys()):
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                newcomers[pid] = process, process.ppid()
        while joining := [
            p for p, (_, parent) in newcomers.items() if {p, parent} & self.ranks.keys()
        ]:
            for pid in joining:
                self.processes[pid], parent = newcomers.pop(pid)
                self.ranks[pid] = self.ranks[pid if pid in self.ranks else parent]
        self._strangers |= newcomers.keys()

    def assign(self, pid: int, rank: int) -> None:
        """Give `pid` and its descendants to `rank`. Under srun, `pid` descends from no root."""
        self.refresh()
        with suppress(psutil.Error):
            family = [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
            if pid not in self.ranks:
                self.roots.add(pid)
            self.ranks |= dict.fromkeys(family, rank)
            self._strangers -= set(family)
            self.refresh()

    def cpu_seconds(self) -> float:
        """Return the CPU time of all members so far, including their children that have ended."""
        seconds = 0.0
        for process in self.processes.values():
            with suppress(psutil.Error):
                seconds += sum(process.cpu_times()[:4])
        return seconds
