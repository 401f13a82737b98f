"""`dlprof attach`: samples a job that was started without dlprof, and never stops or changes it."""

import platform
import time
from contextlib import suppress
from pathlib import Path

import psutil

from dlprof.records import Record, highest, labelled, schema, select
from dlprof.supervisor.resources.tree import ProcessTree
from dlprof.supervisor.resources.usage import UsageMonitor
from dlprof.supervisor.resources.vitals import Role
from dlprof.workloads.attach import spy
from dlprof.workloads.attach.spy import SamplingPace
from dlprof.workloads.attach.stacks import StackTally

POLL_S = 0.25


def observe(job: psutil.Process, pace: SamplingPace) -> list[Record]:
    """Sample `job`'s stacks, memory and CPU use, and return the records."""
    tree, folder = ProcessTree({job.pid: 0}), Path(job.cwd())
    tree.refresh()
    usage, readings = UsageMonitor(tree, lambda _: Role("helper")), []
    began = reading_due = time.monotonic()
    parents: dict[int, int] = {}
    with spy.recording(job.pid, pace.seconds, pace.rate) as recording:
        while recording.is_going():
            if time.monotonic() >= reading_due:
                readings += usage.poll(time.monotonic() - began)
                reading_due += pace.reading_s
            else:
                tree.refresh()
            for pid in tree.processes.keys() - parents.keys():
                with suppress(psutil.Error):
                    parents[pid] = tree.processes[pid].ppid()
            time.sleep(POLL_S)
        took_s = time.monotonic() - began
        tally = StackTally(recording.threads(), folder, parents)
    for each in select(readings, schema.Memory):
        each["role"] = tally.role_of(each["pid"])
    totals = select(readings, schema.Usage)
    outside: schema.Outside = {
        "kind": "outside",
        "duration_s": took_s,
        **tally.figures(),
        "busy_cores": _busy_cores(totals),
        "peak_memory_bytes": highest(each["peak_memory_bytes"] for each in totals),
    }
    located = [labelled(each, node=platform.node()) for each in readings]
    return [labelled(each, trial=0) for each in (*located, *tally.hot_lines(pace.rate), outside)]


def _busy_cores(totals: list[schema.Usage]) -> float | None:
    """Return mean busy cores up to the peak CPU total, since a job's counters end with it."""
    last = max(totals, key=lambda each: each["cpu_s"], default=None)
    if last is None or last is totals[0]:
        return None
    return (last["cpu_s"] - totals[0]["cpu_s"]) / (last["time_s"] - totals[0]["time_s"])
