"""Cheap readings of each process, often enough to show a slope, and the videos that they read."""

import json
import subprocess
from collections.abc import Callable
from contextlib import suppress

import psutil

from dlprof.records import Record
from dlprof.supervisor.processes.launch import child_environment, python_module
from dlprof.supervisor.resources.tree import ProcessTree
from dlprof.system import procfs
from dlprof.system.machine import allowed_cpus
from dlprof.video import SUFFIXES

MAX_PROCESSES = 32
VIDEOS_SURVEYED = 3
SURVEY_PATIENCE_S = 10.0

Role = Callable[[int], Record | None]  # the `role` and `worker` of a process, if it is known yet


class Vitals:
    def __init__(self, tree: ProcessTree, role: Role) -> None:
        self._tree, self._role = tree, role
        self._videos: dict[str, None] = {}

    def read(self) -> list[Record]:
        """Of the lowest ranks, where a machine has many."""
        roles = {pid: self._role(pid) for pid in self._tree.processes}
        members = [(pid, role) for pid, role in roles.items() if role and role["role"] != "helper"]
        members.sort(key=lambda member: self._tree.ranks[member[0]])
        records = []
        for pid, role in members[:MAX_PROCESSES]:
            with suppress(psutil.Error):
                about = {"kind": "process", "rank": self._tree.ranks[pid], "pid": pid}
                about |= {"role": role["role"], "worker": role["worker"]}
                records.append(about | self._counters(self._tree.processes[pid]))
        return records

    def survey(self) -> list[Record]:
        """Once the timing is over, and in another process, since a damaged video can hang."""
        videos, self._videos = self._videos, {}
        if not videos:
            return []
        with suppress(subprocess.SubprocessError, OSError, ValueError):
            done = subprocess.run(
                python_module("dlprof.video.survey", *videos),
                capture_output=True,
                timeout=SURVEY_PATIENCE_S,
                env=child_environment(),
            )
            return [{"kind": "video"} | facts for facts in json.loads(done.stdout)]
        return []

    def _counters(self, process: psutil.Process) -> Record:
        files = procfs.open_files(process.pid)
        for file in files.values():
            if file.lower().endswith(SUFFIXES) and len(self._videos) < VIDEOS_SURVEYED:
                self._videos[file] = None
        is_linux = hasattr(process, "rlimit")
        cpus = process.cpu_affinity() if is_linux else None
        return {
            "cpu_s": sum(process.cpu_times()[:2]),
            "heap_bytes": procfs.anonymous_bytes(process.pid),
            "descriptors": len(files) or None,
            "descriptor_limit": process.rlimit(psutil.RLIMIT_NOFILE)[0] if is_linux else None,
            "threads": process.num_threads(),
            "running_threads": procfs.running_threads(process.pid),
            "pinned_to": None if cpus is None or set(cpus) >= allowed_cpus() else cpus,
        }
