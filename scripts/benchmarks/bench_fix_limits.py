"""`dlprof fix` on a loader that nothing can speed up, and on a script with a set-up of 2
minutes."""

import os
import sys

from dlprof.records import schema
from dlprof.records.run import read_run

from harness import execute, finish, folder, show, verdict

RUNS, MOST_KEPT, START_UP_S, BUDGET_S = 20, 1, 120, 600


def fix(*command):
    out = folder()
    took_s = execute([sys.executable, "-m", "dlprof", "fix", "--out", out, *command])
    return read_run(out), (out / "fixes.yaml").exists(), took_s


def without_anything_to_gain():
    runs = [fix("--epochs=1", "at_its_limit.py") for _ in range(RUNS)]
    timed = sum(1 for run, *_ in runs for each in run.select(schema.Fix) if each["speedup"])
    kept = sum(has_a_plan for _, has_a_plan, _ in runs)
    show(f"{timed} fixes were timed in the loop, in {sum(s for *_, s in runs) / RUNS:.0f} s a run")
    verdict(
        kept <= MOST_KEPT and timed >= RUNS,
        f"{kept} of {RUNS} runs kept a fix",
        f"at most {MOST_KEPT}",
    )


def with_a_slow_start():
    from bench_fix import data

    run, has_a_plan, took_s = fix("slow_start.py", str(START_UP_S), data("small"))
    (remedy,) = run.select(schema.Remedy)
    is_done = has_a_plan and remedy["confirmed"] and "ran out" not in remedy["message"]
    verdict(
        is_done and took_s <= BUDGET_S,
        f"after {took_s:.0f} s: {remedy['message']}",
        f"{BUDGET_S} s",
    )


if __name__ == "__main__":
    for part in (without_anything_to_gain, with_a_slow_start):
        if os.environ.get("ONLY", "") in part.__name__:
            part()
    finish()
