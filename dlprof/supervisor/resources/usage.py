"""Follows a trial's memory and CPU use on one machine, within a budget of its own CPU time."""

import time

import psutil

from dlprof.records import Record
from dlprof.supervisor.resources import memory
from dlprof.supervisor.resources.tree import ProcessTree
from dlprof.supervisor.resources.vitals import Role, Vitals
from dlprof.system import procfs
from dlprof.system.cgroups import throttling
from dlprof.system.machine import allowed_cpus

# The share of one core that scans may take, and the same again for the glances between them.
BUDGET = 0.015
# Records are at least this far apart, and at least this share of the trial so far.
MIN_GAP_S = 0.5
WIDENING = 1 / 24


class UsageMonitor:
    """A scan reads every process's PSS. A glance adds what the heaps grew since, and counts the
    queued batches, so that a peak between two scans is seen."""

    def __init__(self, tree: ProcessTree, role: Role) -> None:
        self._tree, self._role = tree, role
        self._vitals = Vitals(tree, role)
        self._scanned: dict[int, memory.ProcessMemory] = {}
        self._process_peaks: dict[int, int] = {}
        self._other_shared = 0  # shared memory that is not a segment, such as anonymous mappings
        self._peaks: Record = {}
        self._next_scan = self._next_glance = self._next_usage = self._next_detail = 0.0
        self._is_stale = True
        self.latest_bytes: int | None = None

    def poll(self, now_s: float, moment: str | None = None) -> list[Record]:
        """Take whatever reading is due. A named moment always gets a scan and records."""
        if moment is None and now_s < self._next_glance:
            return []
        began = time.thread_time()
        self._is_stale |= self._tree.refresh()
        scan_cost = 0.0
        if is_scan := bool(moment) or now_s >= self._next_scan:
            self._scan()
            scan_cost = time.thread_time() - began
            self._next_scan = now_s + max(MIN_GAP_S, scan_cost / BUDGET)
        totals = self._totals(is_scan, moment)
        self._next_glance = now_s + (time.thread_time() - began - scan_cost) / BUDGET
        if totals["memory_bytes"] is not None:
            self.latest_bytes = totals["memory_bytes"]
        for key, value in totals.items():
            known = [v for v in (value, self._peaks.get(f"peak_{key}")) if v is not None]
            self._peaks[f"peak_{key}"] = max(known, default=None)

        records = []
        labels = {"time_s": now_s, "moment": moment or "running"}
        gap = max(MIN_GAP_S, now_s * WIDENING)
        if is_scan and (moment or now_s >= self._next_detail):
            records += [labels | record for record in self._process_records()]
            self._next_detail = now_s + gap
        if moment or now_s >= self._next_usage:
            records.append({"kind": "usage"} | labels | totals | self._peaks | self._machine())
            self._peaks, self._next_usage = {}, now_s + gap
            records += [labels | record for record in self._vitals.read()]
        return records + (self._vitals.survey() if moment == "end" else [])

    def forget_peaks(self) -> None:
        self._peaks, self._process_peaks = {}, {}

    def _scan(self) -> None:
        # Shares of common pages shift when a process comes or goes, so such a scan is redone.
        for _ in range(2):
            readings = {pid: memory.scan(process) for pid, process in self._tree.processes.items()}
            self._is_stale = self._tree.refresh()
            if not self._is_stale:
                break
        self._scanned = {pid: reading for pid, reading in readings.items() if reading}
        self._process_peaks = {
            pid: max(reading.pss or 0, self._process_peaks.get(pid, 0))
            for pid, reading in self._scanned.items()
        }

    def _totals(self, is_scan: bool, moment: str | None) -> Record:
        segments = memory.segment_bytes(list(self._tree.processes))
        readings = self._scanned.values()
        totals: Record = {"pss_bytes": None, "shm_bytes": segments, "memory_bytes": None}
        if self._is_stale or not readings or any(reading.pss is None for reading in readings):
            return totals
        pss = sum(reading.pss or 0 for reading in readings)
        mapped = sum(reading.shared_pss for reading in readings)
        for pid, reading in () if is_scan else self._scanned.items():
            if (anonymous := procfs.anonymous_bytes(pid)) is None:
                return totals
            pss += anonymous - reading.anonymous
        if moment == "before_loader":
            self._other_shared = max(0, mapped - (segments or 0))
        shared = max((segments or 0) + self._other_shared, mapped if is_scan else 0)
        return totals | {"pss_bytes": pss, "memory_bytes": pss - mapped + shared}

    def _process_records(self) -> list[Record]:
        return [
            {
                "kind": "memory",
                "rank": self._tree.ranks.get(pid),
                "pid": pid,
                **role,
                "rss_bytes": reading.rss,
                "pss_bytes": reading.pss,
                "uss_bytes": reading.uss,
                "copied_bytes": reading.copied(role["inherited_bytes"]),
                "peak_pss_bytes": self._process_peaks[pid] or None,
            }
            for pid, reading in self._scanned.items()
            if (role := self._role(pid))
        ]

    def _machine(self) -> Record:
        """CPU seconds are running totals: the trial's, and other programs' on the same cores."""
        own = self._tree.cpu_seconds()
        allowed = allowed_cpus()
        busy = sum(
            sum(getattr(times, kind, 0.0) for kind in ("user", "nice", "system", "steal"))
            for cpu, times in enumerate(psutil.cpu_times(percpu=True))
            if cpu in allowed
        )
        throttled, periods = throttling()
        ram = psutil.virtual_memory()
        return {
            "cpu_s": own,
            "other_cpu_s": busy - own - time.process_time(),
            "machine_used_bytes": ram.total - ram.available,
            "machine_total_bytes": ram.total,
            "cpu_periods": periods,
            "throttled_periods": throttled,
        }
