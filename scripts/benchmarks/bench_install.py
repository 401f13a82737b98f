"""Installs dlprof as a user would, into an environment with torch 2.6 and an older pandas: from a
wheel, and from a git URL. There it runs the first sweep, and follows the walk-through to the letter.

OLD_VENV=DIR keeps that environment for the next time, since it takes 6 GB of packages."""

import csv
import os
import re
import shutil
import subprocess
import sys
import time
import venv
from pathlib import Path
from statistics import median

from dlprof.records import schema
from dlprof.records.run import read_run

import walkthrough
from harness import PIPELINES, execute, finish, folder, show, verdict

REPOSITORY = PIPELINES.resolve().parents[1]
OLD = ["torch==2.6.0", "torchvision==0.21.0", "pandas==2.0.3", "numpy<2"]
SWEEP = ["-m", "loader.num_workers=0,1,2,4", "mp_context=fork,spawn"]


def installed(home):
    return set(subprocess.check_output([home / "bin/pip", "freeze"], text=True).splitlines())


def install(home, label, requirement):
    execute([home / "bin/pip", "uninstall", "--yes", "dlprof"])
    before = installed(home)
    execute([home / "bin/pip", "install", requirement])
    replaced = sorted(before - installed(home))
    verdict(not replaced, f"from a {label}: it replaced {', '.join(replaced) or 'no package'}")


def sweep(home, label):
    (elsewhere := folder()).mkdir()
    seconds = execute([home / "bin/dlprof", *SWEEP], cwd=elsewhere)
    with next(elsewhere.glob("outputs/*/*/results.csv")).open() as file:
        good = sum(
            row["status"] == "ok" and row["steady"] == "True" for row in csv.DictReader(file)
        )
    verdict(good == 8, f"from a {label}: {good} of 8 rows ok and steady, in {seconds:.0f} s")


def walk_through(home):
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
            rates.append(median(map(int, own)))
    seconds = time.perf_counter() - began
    (remedy,) = read_run(clone / "runs/fix").select(schema.Remedy)
    verdict(
        remedy["confirmed"] and seconds < 600,
        f"the walk-through took {seconds:.0f} s. {remedy['message']}",
    )
    show(f"by the script's own clock, it gained {rates[-1] / rates[0]:.2f}x")


if __name__ == "__main__":
    home, wheels = Path(os.environ.get("OLD_VENV") or folder()), folder()
    venv.create(home, symlinks=True, with_pip=True)
    execute([home / "bin/pip", "install", *OLD])
    execute([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", wheels, REPOSITORY])
    install(home, "wheel", next(wheels.glob("*.whl")))
    walk_through(home)
    sweep(home, "wheel")
    install(home, "git URL", f"git+{REPOSITORY.as_uri()}")
    sweep(home, "git URL")
    finish()
