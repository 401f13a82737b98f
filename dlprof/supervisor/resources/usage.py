"""Follows a trial's memory and CPU use on one machine, within a budget of its own CPU time."""

import time
from typing import NamedTuple

import psutil

from dlprof.records import highest, schema
from dlprof.supervisor.resources import memory
from dlprof.supervisor.resources.memory import RollingScan
from dlprof.supervisor.resources.tree import ProcessTree
from dlprof.supervisor.resources.vitals import ProcessMonitor, RoleOf
from dlprof.system import procfs
from dlprof.system.machine import allowed_cpus, throttled_period_counts

# The share of one core that scans may take, and the same again for the glances between them.
BUDGET = 0.015
# Records are at least this far apart, and at least this share of the trial so far.
MIN_GAP_S = 0.5
WIDENING = 1 / 24
# Beyond this sum of resident sizes, the budget pays for a scan only every half minute or so.
LARGE_BYTES = 32 << 30
# A smaller process, such as a shell's `sleep`, comes and goes without spoiling the total.
SMALL_BYTES = 8 << 20


class _Totals(NamedTuple):
    pss: int | None = None
    shm: int | None = None
    memory: int | None = None


class UsageMonitor:
    """Reads a process tree's memory and CPU use, by full scans and cheap glances between them.

    A scan reads every process's PSS. A glance adds what the heaps grew since, and counts the queued
    batches, so that a peak between two scans is seen.
    """

    def __init__(self, tree: ProcessTree, role: RoleOf) -> None:
        self._tree, self._role = tree, role
        self._vitals = ProcessMonitor(tree, role)
        self._scanned: dict[int, memory.ProcessMemory] = {}
        self._process_peaks: dict[int, int] = {}
        self._other_shared = 0  # mapped from /dev/shm, but no batch, such as a dataset's own
        self._peaks = _Totals()
        self._next_scan = self._next_glance = self._next_usage = self._next_detail = 0.0
        self._is_stale = True
        self._rolling: RollingScan | None = None  # set once the tree has exceeded LARGE_BYTES
        self.latest_bytes: int | None = None

    def poll(self, now_s: float, moment: schema.Moment | None = None) -> list[schema.Reading]:
        """Take whatever reading is due. A named moment always gets a scan and records."""
        if moment is None and now_s < self._next_glance:
            return []
        began = time.thread_time()
        self._tree.refresh()
        self._is_stale = self._is_stale or self._has_changed_since(self._scanned)
        scan_cost, is_scan = 0.0, bool(moment) or now_s >= self._next_scan
        if not self._rolling and (is_scan or self._is_stale) and self._is_large():
            self._rolling = RollingScan(self._tree, self._inherited, BUDGET)
        if self._rolling:
            scanning = time.thread_time()
            self._roll(self._rolling, now_s)
            scan_cost, is_scan = time.thread_time() - scanning, True
        elif is_scan:
            self._scan()
            scan_cost = time.thread_time() - began
            self._next_scan = now_s + max(MIN_GAP_S, scan_cost / BUDGET)
        totals = self._estimated(self._rolling) if self._rolling else self._totals(is_scan, moment)
        self._next_glance = now_s + (time.thread_time() - began - scan_cost) / BUDGET
        if totals.memory is not None:
            self.latest_bytes = totals.memory
        self._peaks = _Totals(*(highest(pair) for pair in zip(totals, self._peaks, strict=True)))

        records: list[schema.Reading] = []
        when = schema.When(time_s=now_s, moment=moment or "running")
        gap = max(MIN_GAP_S, now_s * WIDENING)
        if is_scan and (moment or now_s >= self._next_detail):
            records += self._memory_records(when)
            self._next_detail = now_s + gap
        if moment or now_s >= self._next_usage:
            records.append(self._usage_record(when, totals))
            self._peaks, self._next_usage = _Totals(), now_s + gap
            records += self._vitals.read(when)
        if self._rolling:  # with so many processes, the records cost as much as the glance
            self._next_glance = now_s + (time.thread_time() - began - scan_cost) / BUDGET
        if moment == "end":
            records += self._vitals.survey()
        return records

    def forget_peaks(self) -> None:
        self._peaks, self._process_peaks = _Totals(), {}

    def _scan(self) -> None:
        # Shares of common pages shift when a process comes or goes, so such a scan is redone.
        for _ in range(2):
            scans = {pid: memory.scan(process) for pid, process in self._tree.processes.items()}
            readings = {pid: reading for pid, reading in scans.items() if reading}
            self._tree.refresh()
            self._is_stale = self._has_changed_since(readings)
            if not self._is_stale:
                break
        self._keep(readings)

    def _has_changed_since(self, readings: dict[int, memory.ProcessMemory]) -> bool:
        """Return whether a process larger than `SMALL_BYTES` has come or gone."""
        present = self._tree.processes
        sizes = [reading.rss for pid, reading in readings.items() if pid not in present]
        sizes += [memory.resident_bytes(present[pid]) for pid in present.keys() - readings.keys()]
        return max(sizes, default=0) > SMALL_BYTES

    def _is_large(self) -> bool:
        sizes = filter(None, map(procfs.resident_sizes, self._tree.processes))
        return sum(map(sum, sizes)) > LARGE_BYTES

    def _inherited(self, pid: int) -> int | None:
        role = self._role(pid)
        return role.inherited_bytes if role else None

    def _roll(self, rolling: RollingScan, now_s: float) -> None:
        rolling.advance(now_s)
        self._keep(rolling.readings)

    def _estimated(self, rolling: RollingScan) -> _Totals:
        segments, own = memory.segment_bytes(list(self._tree.processes)), rolling.total()
        return _Totals(None, segments, own and own + (segments or 0))

    def _keep(self, readings: dict[int, memory.ProcessMemory]) -> None:
        self._scanned = readings
        self._process_peaks = {
            pid: max(reading.pss or 0, self._process_peaks.get(pid, 0))
            for pid, reading in self._scanned.items()
        }

    def _totals(self, is_scan: bool, moment: schema.Moment | None) -> _Totals:
        segments = memory.segment_bytes(list(self._tree.processes))
        readings = self._scanned.values()
        totals = _Totals(shm=segments)
        if self._is_stale or not readings or any(reading.pss is None for reading in readings):
            return totals
        pss = sum(reading.pss or 0 for reading in readings)
        mapped = sum(reading.segment_pss for reading in readings)
        for pid, reading in () if is_scan else self._scanned.items():
            anonymous = procfs.anonymous_bytes(pid)
            if anonymous is None and reading.rss > SMALL_BYTES:
                return totals
            pss += (anonymous or 0) - reading.anonymous
        if moment == "before_loader":
            self._other_shared = max(0, mapped - (segments or 0))
        shared = max((segments or 0) + self._other_shared, mapped if is_scan else 0)
        return _Totals(pss, segments, pss - mapped + shared)

    def _memory_records(self, when: schema.When) -> list[schema.Memory]:
        return [
            {
                "kind": "memory",
                **when,
                **role.of(pid, self._tree.ranks[pid]),
                "inherited_bytes": role.inherited_bytes,
                "rss_bytes": reading.rss,
                "pss_bytes": reading.pss,
                "uss_bytes": reading.uss,
                "copied_bytes": reading.copied(role.inherited_bytes),
                "peak_pss_bytes": self._process_peaks[pid] or None,
            }
            for pid, reading in self._scanned.items()
            if pid in self._tree.ranks and (role := self._role(pid))
        ]

    def _usage_record(self, when: schema.When, totals: _Totals) -> schema.Usage:
        """Return a `usage` record. CPU times are running totals: the trial's, and those of other
        programs on the same cores."""
        own = self._tree.cpu_seconds()
        allowed = allowed_cpus()
        busy = sum(
            sum(getattr(times, kind, 0.0) for kind in ("user", "nice", "system", "steal"))
            for cpu, times in enumerate(psutil.cpu_times(percpu=True))
            if cpu in allowed
        )
        throttled, periods = throttled_period_counts()
        ram = psutil.virtual_memory()
        record: schema.Usage = {
            "kind": "usage",
            **when,
            "pss_bytes": totals.pss,
            "shm_bytes": totals.shm,
            "memory_bytes": totals.memory,
            "peak_pss_bytes": self._peaks.pss,
            "peak_shm_bytes": self._peaks.shm,
            "peak_memory_bytes": self._peaks.memory,
            "cpu_s": own,
            "other_cpu_s": busy - own - time.process_time(),
            "machine_used_bytes": ram.total - ram.available,
            "machine_total_bytes": ram.total,
            "cpu_periods": periods,
            "throttled_periods": throttled,
        }
        return record | {"is_estimate": True} if self._rolling else record
