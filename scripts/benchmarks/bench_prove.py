"""One worker decodes JPEGs, and training waits for it. Each try has 3 minutes. The replays draw
neighbours from 250 recorded runs of that command, which differ by 13%, or by 5% without the
speed of the cores.

It takes about an hour. Arguments name some parts: gain, tries, replays.
"""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from statistics import median

from dlprof.analysis import comparison
from dlprof.records import schema
from dlprof.records.run import read_run

import changed
import replays
from harness import PIPELINES, SCRATCH, finish, folder, show, verdict

PHOTOS = Path(SCRATCH.name, "photos")
TRIES, REPLAYS = 10, 4000
MORE_WORK = 1.1
# That fit into three minutes.
PAIRS = 12


def prove(a, b, *options):
    """The run, and the seconds that it took."""
    out, began = folder(), time.perf_counter()
    lines = [f"{sys.executable} changed.py {PHOTOS} {changes}" for changes in (a, b)]
    command = [sys.executable, "-m", "dlprof", "prove", "--out", out, *options, *lines]
    done = subprocess.run(command, cwd=PIPELINES, capture_output=True, text=True)
    if not (run := read_run(out)).select(schema.Proof):
        sys.exit(done.stdout + done.stderr)
    return run, time.perf_counter() - began


def proof_of(run):
    return run.select(schema.Proof)[0]


def gain():
    for _ in range(3):
        run, took = prove("twice", "")
        start_up_s = sum(loader["time_s"] for loader in run.select(schema.Loader))
        verdict(
            proof_of(run)["outcome"] == "faster" and took - start_up_s <= 90,
            f"half the work: {took - start_up_s:.0f} s beyond {start_up_s:.0f} s of start-up. {proof_of(run)['message']}",
            "90 s",
        )


def tries():
    found, noise = {"": [], "more_work": []}, []
    for _ in range(TRIES):
        for change, proofs in found.items():
            run, took = prove("", change, "--budget", "3m")
            proofs.append(proof := proof_of(run))
            show(f"{change or 'itself'}: {took:.0f} s, {proof['pairs']} pairs. {proof['message']}")
            turns = [] if change else run.select(schema.Turn)
            noise += [[t["samples_per_s"], t["core_speed"], t["busy_cores"]] for t in turns]
            if file := os.environ.get("NOISE_FILE"):
                Path(file).write_text(json.dumps([[round(x, 2) for x in run] for run in noise]))
    false = sum(proof["outcome"] in ("faster", "slower") for proof in found[""])
    level = sum(proof["outcome"] == "level" for proof in found[""])
    verdict(
        false <= 0.05 * TRIES,
        f"against itself: {false} of {TRIES} called changed, {level} level",
        "5%",
    )
    caught = sum(proof["outcome"] == "slower" for proof in found["more_work"])
    speedup = median(proof["speedup"] for proof in found["more_work"])
    verdict(
        caught >= 0.85 * TRIES,
        f"10% more work: caught in {caught} of {TRIES}, at a median of {speedup:.3f}",
        "85%",
    )


def replayed():
    noise = replays.recorded_noise()
    for pairs in (PAIRS, 4 * PAIRS):
        same = replays.outcomes(noise, 1, pairs, REPLAYS)
        false = (same["faster"] + same["slower"]) / REPLAYS
        verdict(
            false <= 0.05,
            f"replays of {pairs} pairs, against itself: {false:.1%} called changed, {same['level'] / REPLAYS:.0%} level",
            "5%",
        )
        caught = replays.outcomes(noise, 1 / MORE_WORK, pairs, REPLAYS)["slower"] / REPLAYS
        verdict(
            caught >= 0.85, f"replays of {pairs} pairs, 10% more work: {caught:.1%} caught", "85%"
        )
    plain = [turn._replace(core_speed=None) for turn in noise]
    caught = replays.outcomes(plain, 1 / MORE_WORK, PAIRS, REPLAYS)["slower"] / REPLAYS
    show(f"without the speed of the cores, {PAIRS} pairs would catch {caught:.1%}")
    for label, speedup in (("against itself", 1), ("10% more work", 1 / MORE_WORK)):
        show(f"dlprof compare on 3 runs and the next 3, {label}: {dict(compared(noise, speedup))}")


def compared(noise, speedup):
    rates, found = [turn.rate for turn in noise], Counter()
    for start in range(len(rates) - 5):
        before, after = (
            rates[start : start + 3],
            [r * speedup for r in rates[start + 3 : start + 6]],
        )
        sides = (comparison.Repeats("rate", each, [], comparison.DRIFT) for each in (before, after))
        figure = comparison.compare_figure("throughput", *sides)
        found["undecided" if figure["undecided"] else figure["verdict"]] += 1
    return found


PARTS = {"gain": gain, "tries": tries, "replays": replayed}

if __name__ == "__main__":
    changed.generate(PHOTOS)
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
    finish()
