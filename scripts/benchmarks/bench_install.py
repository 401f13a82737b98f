"""dlprof is installed from a wheel and from a git URL, into an environment that has torch and
pandas already. There it runs the README's sweep, and the walk-through to the letter.

The environments take 6 GB each. PYTHONS=python3.10,python3.14 names their interpreters, of which
the first gets torch 2.6, and VENVS=DIR keeps them for the next time.
"""

import csv
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import harmonic_mean

from dlprof.records import schema
from dlprof.records.run import read_run

import walkthrough
from harness import PIPELINES, execute, finish, folder, verdict

REPOSITORY = PIPELINES.resolve().parents[1]
OLD = ["torch==2.6.0", "torchvision==0.21.0", "pandas==2.0.3", "numpy<2"]
NEW = ["torch", "torchvision", "pandas"]
SWEEP = ["-m", "loader.num_workers=0,1,2,4", "mp_context=fork,spawn"]


def installed(home):
    return set(subprocess.check_output([home / "bin/pip", "freeze"], text=True).splitlines())


def install(home, label, requirement):
    execute([home / "bin/pip", "uninstall", "--yes", "dlprof"])
    before = installed(home)
    execute([home / "bin/pip", "install", requirement])
    replaced = sorted(before - installed(home))
    verdict(not replaced, f"{label}: it replaced {', '.join(replaced) or 'no package'}", "none")


def sweep(home, label):
    (elsewhere := folder()).mkdir()
    seconds = execute([home / "bin/dlprof", *SWEEP], cwd=elsewhere)
    with next(elsewhere.glob("outputs/*/*/results.csv")).open() as file:
        good = sum(
            row["status"] == "ok" and row["steady"] == "True" for row in csv.DictReader(file)
        )
    verdict(good == 8, f"{label}: {good} of 8 rows ok and steady, in {seconds:.0f} s", "all")


def walk_through(home, label):
    shutil.copytree(REPOSITORY / "examples", (clone := folder()) / "examples")
    variables = os.environ | {"PATH": f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    variables["DLPROF_SAMPLE_CACHE"] = str(clone / "cache")
    began, rates = time.perf_counter(), []
    for command in walkthrough.commands():
        done = subprocess.run(
            command, shell=True, cwd=clone, env=variables, capture_output=True, text=True
        )
        with (clone / "transcript.txt").open("a") as file:
            print(f"$ {command}\n{done.stdout}{done.stderr}", file=file)
        if done.returncode:
            sys.exit(f"{command} failed:\n{done.stdout}{done.stderr}")
        if own := re.findall(r"(\d+) images/s", done.stdout):
            rates.append(harmonic_mean(map(int, own)))  # of all epochs, as the stated gain is
    seconds = time.perf_counter() - began
    (remedy,) = read_run(clone / "runs/fix").select(schema.Remedy)
    verdict(
        remedy["confirmed"] and seconds < 300,
        f"{label}: the walk-through took {seconds:.0f} s, stated {remedy['speedup'] or 1:.1f}x, and gained {rates[-1] / rates[0]:.1f}x over all epochs by the script's clock",
        "a proven gain in 5 minutes",
    )


def try_on(python, packages, wheel):
    """`packages` are what the user has already."""
    home = Path(os.environ.get("VENVS") or folder(), Path(python).name)
    execute([python, "-m", "venv", home])
    execute([home / "bin/pip", "install", *packages])
    (torch,) = (each.replace("==", " ") for each in installed(home) if each.startswith("torch=="))
    label = f"{subprocess.check_output([python, '-V'], text=True).strip()}, {torch}"
    for source, requirement in {
        "a wheel": wheel,
        "a git URL": f"git+{REPOSITORY.as_uri()}",
    }.items():
        install(home, f"{label}, {source}", requirement)
        walk_through(home, f"{label}, {source}")
        sweep(home, f"{label}, {source}")


if __name__ == "__main__":
    wheels, (old, *others) = folder(), os.environ.get("PYTHONS", sys.executable).split(",")
    execute([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", wheels, REPOSITORY])
    for each in (*others, old):
        try_on(each, OLD if each == old else NEW, next(wheels.glob("*.whl")))
    finish()
