"""Takes cheap readings of each process, often enough to show a trend."""

import json
import subprocess
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import psutil

from dlprof.records import schema
from dlprof.supervisor.processes.launch import child_environment, python_module
from dlprof.supervisor.resources.tree import ProcessTree
from dlprof.system import procfs
from dlprof.system.machine import allowed_cpus
from dlprof.video import SUFFIXES

MAX_PROCESSES = 32
VIDEOS_SURVEYED = 3
SURVEY_PATIENCE_S = 10.0


@dataclass(frozen=True)
class Role:
    """What a process is within its rank: the main process, a worker or a helper."""

    name: schema.Role
    worker: int | None = None
    inherited_bytes: int | None = None

    def of(self, pid: int, rank: int) -> schema.Who:
        return {"rank": rank, "pid": pid, "role": self.name, "worker": self.worker}


RoleOf = Callable[[int], Role | None]  # by process id, if it is known yet


class ProcessMonitor:
    """Reads each process's CPU time, heap, descriptors and threads, and notes its open videos."""

    def __init__(self, tree: ProcessTree, role: RoleOf) -> None:
        self._tree, self._role = tree, role
        self._videos: dict[str, None] = {}

    def read(self, when: schema.When) -> list[schema.Process]:
        """Return a record for each main process and worker, or the lowest ranks' if too many."""
        roles = {pid: self._role(pid) for pid in self._tree.processes}
        members = [(pid, role) for pid, role in roles.items() if role and role.name != "helper"]
        members.sort(key=lambda member: self._tree.ranks[member[0]])
        records = []
        for pid, role in members[:MAX_PROCESSES]:
            with suppress(psutil.Error):
                records.append(self._record(when, role.of(pid, self._tree.ranks[pid])))
        return records

    def survey(self) -> list[schema.Video]:
        """Describe the noted videos after timing, in a subprocess, as a damaged one can hang."""
        videos, self._videos = self._videos, {}
        if not videos:
            return []
        with suppress(subprocess.SubprocessError, OSError, ValueError):
            done = subprocess.run(
                python_module("dlprof.video.facts", *videos),
                capture_output=True,
                timeout=SURVEY_PATIENCE_S,
                env=child_environment(),
            )
            return list(json.loads(done.stdout))
        return []

    def _record(self, when: schema.When, who: schema.Who) -> schema.Process:
        process = self._tree.processes[who["pid"]]
        files = procfs.open_files(process.pid)
        for file in files.values():
            if file.lower().endswith(SUFFIXES) and len(self._videos) < VIDEOS_SURVEYED:
                self._videos[file] = None
        is_linux = hasattr(process, "rlimit")
        cpus = process.cpu_affinity() if is_linux else None
        return {
            "kind": "process",
            **when,
            **who,
            "cpu_s": sum(process.cpu_times()[:2]),
            "heap_bytes": procfs.anonymous_bytes(process.pid),
            "descriptors": len(files) or None,
            "descriptor_limit": process.rlimit(psutil.RLIMIT_NOFILE)[0] if is_linux else None,
            "threads": process.num_threads(),
            "running_threads": procfs.running_threads(process.pid),
            "pinned_to": None if cpus is None or set(cpus) >= allowed_cpus() else cpus,
        }
