"""Runs the pipelines in scripts/pipelines/others, which time their own epochs."""

import os
import re
import subprocess
import sys
import tempfile
from statistics import median
from typing import NamedTuple

from dlprof.records import schema
from dlprof.records.run import read_run
from dlprof.storage.folders import cache_folder

from harness import PIPELINES, execute, folder, show

SCRIPTS, EPOCHS, WORKERS = PIPELINES / "others", 4, (2, 4)


class Clocked(NamedTuple):
    first_s: float
    later_s: float
    checksum: str


def clocked(command, epochs=EPOCHS):
    """Time a script's epochs by its own clock, with an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        done = subprocess.run(
            [sys.executable, *map(str, command), f"--epochs={epochs}"],
            cwd=SCRIPTS,
            env=os.environ | {"DLPROF_SAMPLE_CACHE": cache},
            capture_output=True,
            text=True,
        )
    if done.returncode or "runs without" in done.stderr:
        sys.exit(f"{command} failed:\n{done.stdout}{done.stderr}")
    first, *later = map(float, re.findall(r"epoch_s (\S+)", done.stdout) or [0])
    return Clocked(first, median(later or [0]), re.search(r"checksum (\w+)", done.stdout)[1])


def script_of(name, data=""):
    script = [f"with_{name}.py", cache_folder() / "bench-others" / f"{name}{data}"]
    if not (script[1] / "done").exists():
        clocked(script, epochs=0)
    return script


def fixed(name, script, allow="identical"):
    """Return the command that applies what `fix` keeps, and its stated gain in later epochs."""
    out = folder()
    fix = [sys.executable, "-m", "dlprof", "fix", "--out", out, "--allow", allow]
    took_s = execute([*fix, *script], SCRIPTS)
    run = read_run(out)
    kept = [each for each in run.select(schema.Fix) if each["kept"]]
    caches = [each["cache"] for each in kept if "cache" in each]
    stated = caches[0]["later_speedup"] if caches else run.select(schema.Remedy)[0]["speedup"]
    first = f", and {caches[0]['first_speedup']:.2f}x at first" if caches and stated else ""
    size = "".join(f"; {each['sample_bytes'] / 2**20:.2f} MiB a sample" for each in caches)
    names = ", ".join(each["name"] for each in kept) or "nothing"
    show(f"{name}: {names}{size}; stated {stated or 1:.2f}x{first}; fix took {took_s:.0f} s")
    return ["-m", "dlprof", "apply", out / "fixes.yaml", *script] if kept else script, stated or 1
