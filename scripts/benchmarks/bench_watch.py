"""What `dlprof watch` adds to a step of 1 ms, and to a run of a million batches. TraceML
publishes 170 to 580 µs."""

import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

from dlprof import units

from harness import PIPELINES, finish, folder, show, size_of, verdict

SCRIPT = PIPELINES / "watched.py"
LOOP = ["3000", "0.001"]  # steps, and the seconds of each, which are not counted


def watch(*arguments):
    return [sys.executable, "-m", "dlprof", "watch", "--out", folder(), SCRIPT, *arguments]


def step_seconds(command):
    (place := folder()).mkdir()
    done = subprocess.run(command, cwd=place, capture_output=True, text=True, check=True)
    return float(re.search(r"seconds per step: (\S+)", done.stdout)[1])


def long_run(batches):
    """RSS of dlprof's processes and of the script as the loop goes on, and the files left."""
    command = watch(str(batches), "0")
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    stats, readings = command[5] / "stats.jsonl", []
    while process.poll() is None:
        with suppress(psutil.Error, OSError, ValueError):
            if stats.stat().st_size > 10_000:  # batches have begun
                # Ours are the stand-in, its witness and the supervisor.
                sizes = sorted(each.memory_info().rss for each in (process, *process.children()))
                readings.append((sum(sizes[:-1]), sizes[-1]))
        time.sleep(0.2)
    assert process.returncode == 0
    return readings, size_of(command[5])


if __name__ == "__main__":
    bare = [sys.executable, SCRIPT, *LOOP]
    rounds = [
        [step_seconds(each) for each in (bare, watch(*LOOP), watch(*LOOP, "--gpu"))]
        for _ in range(7)
    ]
    for nth, label in enumerate(("", ", timing a GPU or an imitation of one"), start=1):
        cost = median(times[nth] - times[0] for times in rounds)
        verdict(cost <= 100e-6, f"watching adds {units.seconds(cost)} a step{label}", "100 µs")
    if traceml := shutil.which("traceml", path=Path(sys.executable).parent):
        theirs = step_seconds(
            [traceml, "run", "--mode=summary", SCRIPT, "--args", *LOOP, "--traceml"]
        )
        show(
            f"TraceML adds {units.seconds(theirs - median(times[0] for times in rounds))} here; it publishes 170 to 580 µs"
        )
    else:
        show("TraceML publishes 170 to 580 µs; pip install traceml-ai to measure it here")
    (_, few), (readings, many) = long_run(100_000), long_run(1_000_000)
    for label, series in zip(("watch", "script"), zip(*readings, strict=True), strict=True):
        early, late = series[len(series) // 10], series[-len(series) // 10]
        verdict(
            late <= early + 2**22,
            f"the {label}'s RSS is {units.size(early)} a tenth into a million batches, and {units.size(late)} at nine tenths",
            "flat",
        )
    verdict(
        many <= 2 * few,
        f"results take {units.size(few)} for 0.1 million batches, and {units.size(many)} for a million",
        "twice",
    )
    finish()
