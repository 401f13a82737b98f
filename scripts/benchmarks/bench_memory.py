"""The peak memory of four pipelines against the kernel's counters for the whole machine."""

import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

from dlprof import units
from dlprof.records.run import read_run

from harness import PIPELINES, command, finish, folder, verdict

LARGE = ["dataset=synthetic", "dataset.resolution=512", "loader.batch_size=32"]
CASES = {
    "images, 2 workers": [],
    "96 MiB batches, queues full": [
        *LARGE,
        "loader.num_workers=4",
        "loader.prefetch_factor=4",
        "workload.step_time=0.4",
    ],
    "96 MiB batches, queues empty": [*LARGE, "loader.num_workers=2"],
    "96 MiB batches, spawn": [*LARGE, "mp_context=spawn", "workload.step_time=0.4"],
}


def counters(path, *names):
    text = Path(path).read_text()
    return sum(int(re.search(rf"^{name}:\s+(\d+)", text, re.MULTILINE)[1]) for name in names) * 1024


def machine_peak(process):
    """The most that the machine's heaps and shared memory grew, less the supervisor's own, plus
    the trial's share of the program files that it maps."""
    before = counters("/proc/meminfo", "AnonPages", "Shmem")
    supervisor, peak, files, listed = psutil.Process(process.pid), 0, 0, 0.0
    outside = [supervisor]
    while process.poll() is None:
        with suppress(psutil.Error, OSError, TypeError):
            if time.monotonic() > listed + 1:
                listed, family = time.monotonic(), supervisor.children(recursive=True)
                outside = [supervisor, *(p for p in family if "guardian" in " ".join(p.cmdline()))]
                rollups = [f"/proc/{p.pid}/smaps_rollup" for p in family if p not in outside]
                files = max(files, sum(counters(rollup, "Pss_File") for rollup in rollups))
            own = sum(counters(f"/proc/{p.pid}/status", "RssAnon") for p in outside)
            peak = max(peak, counters("/proc/meminfo", "AnonPages", "Shmem") - before - own)
        time.sleep(0.005)
    return peak + files


if __name__ == "__main__":
    for label, overrides in CASES.items():
        out, quiet = folder(), subprocess.DEVNULL
        process = subprocess.Popen(
            command(out, *overrides), cwd=PIPELINES, stdout=quiet, stderr=quiet
        )
        truth, summary = machine_peak(process), read_run(out).summary
        error = summary["peak_memory_bytes"] / truth - 1
        verdict(
            abs(error) <= 0.05,
            f"{label}: {units.size(summary['peak_memory_bytes'])} against {units.size(truth)}, "
            f"{error:+.1%} | PSS alone {summary['peak_pss_bytes'] / truth - 1:+.0%}",
            "5%",
        )
    finish()
