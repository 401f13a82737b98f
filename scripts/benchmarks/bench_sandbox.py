"""A loader's rate in a trial run against the same loader unprotected, by the script's own clock,
over 40 starts of 8 pairs of epochs."""

import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from statistics import fmean, median, stdev

from dlprof.sandbox import Protection, Sandbox, kernel

import small_files
from harness import finish, folder, verdict

# Two processes of one program differ by a percent or two, so there are many starts.
STARTS, PAIRS, T_95 = 40, 8, 2.02
TARGET = 0.02


def start(root, is_protected):
    options = {}
    if is_protected:
        (scratch := folder()).mkdir()
        sandbox = Sandbox(scratch, Protection())
        assert sandbox.overlay
        confine = partial(kernel.confine, sandbox.rules)
        options = {"env": os.environ | sandbox.variables(dict(os.environ)), "preexec_fn": confine}
    command = [sys.executable, small_files.__file__, root, "protected" if is_protected else "plain"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, **pipes, **options)


def seconds(process, name):
    print(name, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def change_in_rate(plain, protected, name):
    ratios = []
    for pair in range(PAIRS + 1):
        took = {each: seconds(each, name) for each in (plain, protected)[:: (-1) ** pair]}
        ratios.append(took[plain] / took[protected])
    return median(ratios[1:]) - 1


def main():
    small_files.generate(root := folder())
    changes = {name: [] for name in small_files.LOADERS}
    for nth in range(STARTS):
        with ExitStack() as stack:
            order = (False, True)[:: (-1) ** nth]
            started = {each: stack.enter_context(start(root, each)) for each in order}
            for name, found in changes.items():
                found.append(change_in_rate(started[False], started[True], name))
    for name, found in changes.items():
        mean, margin = fmean(found), T_95 * stdev(found) / STARTS**0.5
        verdict(
            abs(mean) < TARGET,
            f"{name}: the rate changes by {mean:+.1%} (± {margin:.1%})",
            f"{TARGET:.0%}",
        )


if __name__ == "__main__":
    main()
    finish()
