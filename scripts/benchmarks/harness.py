"""What the benchmarks share: running the real command, and reporting against a target."""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from dlprof.records.run import read_runs

import page

PIPELINES = Path(__file__).parents[1] / "pipelines"
SCRATCH = tempfile.TemporaryDirectory(prefix="dlprof-bench-")
KEPT = os.environ.get("BENCH_DIR")  # a new folder to keep the runs in
SHORTENING = {"ONLY", "ROUNDS", "REPEATS"}

_folders = itertools.count()
_rows = []


def folder():
    return Path(KEPT or SCRATCH.name) / str(next(_folders))


def command(out, *overrides):
    folders = [f"hydra.run.dir={out}", f"hydra.sweep.dir={out}"]
    return [sys.executable, "-m", "dlprof", *overrides, *folders]


def dlprof(*overrides):
    """The runs that the command leaves. Its datasets may come from scripts/pipelines."""
    out = folder()
    execute(command(out, *overrides))
    return read_runs(out)


def execute(arguments, cwd=PIPELINES):
    """Returns the seconds that it took."""
    began = time.perf_counter()
    done = subprocess.run(arguments, cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, arguments))} failed:\n{done.stdout}{done.stderr}")
    return time.perf_counter() - began


def time_and_memory(arguments, with_children=False):
    """The seconds that a command takes, and its peak RSS."""
    began, peak = time.perf_counter(), 0
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = psutil.Popen(arguments, cwd=PIPELINES, **quiet)
    while process.poll() is None:
        with suppress(psutil.Error):
            children = process.children() if with_children else []
            peak = max(peak, sum(each.memory_info().rss for each in (process, *children)))
        time.sleep(0.1)
    if process.returncode:
        sys.exit(f"{' '.join(map(str, arguments))} failed")
    return time.perf_counter() - began, peak


def custom(name, **arguments):
    keys = [f"+dataset.{key}={value}" for key, value in arguments.items()]
    return ["dataset=custom", f"dataset._target_=known.{name}", *keys]


def size_of(directory):
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def show(line):
    print(f"        {line}", flush=True)


def verdict(is_met, result, target):
    print(f"  {'ok  ' if is_met else 'MISS'}  {result} (target: {target})", flush=True)
    _rows.append((is_met, result, target))


def finish(machine=""):
    """Write the benchmark's table, unless only a part of it has run, or in a shortened form."""
    if not (sys.argv[1:] or SHORTENING & os.environ.keys()):
        name = Path(sys.argv[0]).stem.removeprefix("bench_")
        page.write(name, machine + page.this_machine(), _rows)
    sys.exit(not all(is_met for is_met, *_ in _rows))
