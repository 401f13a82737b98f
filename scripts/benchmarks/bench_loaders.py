"""Each library's loader, with a planted sleep of 2 ms a sample and a step of 4 ms, watched and
under `dlprof.profile`, against the script's own timer.

Arguments name some loaders.
"""

import json
import subprocess
import sys

from dlprof.records.run import read_run

from harness import PIPELINES, execute, finish, folder, verdict
from libraries import LOADERS

SAMPLES = 4800
POINTS = 0.03
PROFILE = """
import pathlib, sys, dlprof, libraries, plain_function
name, data, samples, out = sys.argv[1:]
build = libraries.LOADERS.get(name, lambda *_: lambda: plain_function.get_batch(0))
loader = build(pathlib.Path(data), 2 * int(samples))
dlprof.profile(loader, step_time=libraries.STEP_S, out=out)
"""


def printed(*command):
    done = subprocess.run(list(map(str, command)), cwd=PIPELINES, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def check(name, run, timer, is_same=True):
    wait, top = run.summary["wait_share"], run.select("hot_line")[0]["function"]
    verdict(
        is_same and abs(wait - timer["wait_share"]) <= POINTS and top == "plant",
        f"{name}: waits {wait:.1%}, by its own timer {timer['wait_share']:.1%}; hottest is {top}"
        + ("" if is_same else "; other batches, or another count"),
        "3 points, and the planted line",
    )


def main(names):
    (data := folder()).mkdir(parents=True)
    for name in names or [*LOADERS, "function"]:
        file = "plain_function.py" if name == "function" else "libraries.py"
        script, out = (file, data, SAMPLES, name), folder()
        alone = printed(sys.executable, *script)
        timer = printed(sys.executable, "-m", "dlprof", "watch", "--out", out, *script)
        run = read_run(out)
        is_same = (timer["digest"], run.summary["samples"]) == (alone["digest"], SAMPLES)
        check(f"{name}, watched", run, timer, is_same)
        execute([sys.executable, "-c", PROFILE, name, data, str(SAMPLES), out := folder()])
        check(f"{name}, profiled", read_run(out), alone)
    finish()


if __name__ == "__main__":
    main(sys.argv[1:])
