"""`dlprof fix --epochs 1`, which leaves out the cache, on the scripts in
`scripts/pipelines/ordinary`, with a sleep of 5 ms as the step. Each then times itself with and
without `apply`, and the gain is the median of 5 rounds. The SPDL port is by hand, and its
batches are not compared.

ONLY=name,name picks some.
"""

import os
import re
import subprocess
import sys
import time
from dataclasses import replace
from itertools import pairwise
from statistics import geometric_mean, median
from typing import NamedTuple

from PIL import Image

from dlprof.datasets.sample_data import generate_once, synthetic_photo
from dlprof.fixes import parse_fixes, plan
from dlprof.records import schema
from dlprof.records.run import read_run

from harness import PIPELINES, execute, finish, folder, show, verdict

SCRIPTS = PIPELINES / "ordinary"
# Width, height, distinct pictures, and files.
DATA = {
    "thumbs": (96, 96, 256, 20_000),
    "small": (500, 375, 256, 20_000),
    "12mp": (4000, 3000, 8, 2000),
}
# The rounds, and the seconds that a script times itself. Large photos give few batches a second.
CLOCKS = {"thumbs": (5, 3), "small": (5, 3), "12mp": (3, 9)}
STATED_ERROR, MEDIAN_S = 0.1, 90
WORKERS = (0, 1, 2, 4)


class Case(NamedTuple):
    script: str
    data: str
    allow: str
    reference: str  # the best fixes known for it, which the plan has to match
    flags: tuple = ()
    over_best: float | None = None  # the target against the best loader settings
    has_rival: bool = False


BYTES, ROWS, REDUCED = "workers uint8_images", " jpeg_rows", " reduced_jpeg"
LARGE, FOUR = "workers reuse_memory jpeg_rows", ("--batch-size=4",)
CASES = {
    "torchvision": Case("torchvision_v1.py", "small", "close", BYTES + REDUCED, (), 1.8, True),
    "12mp": Case("own_dataset.py", "12mp", "close", LARGE + REDUCED, FOUR, 3, True),
    "detection": Case("detection.py", "thumbs", "identical", "one_buffer", (), 2),
    "v2": Case("torchvision_v2.py", "small", "equivalent", BYTES),
    "own_dataset": Case("own_dataset.py", "small", "equivalent", BYTES + ROWS),
    "timm": Case("with_timm.py", "small", "close", BYTES + ROWS + REDUCED),
    "lightning": Case("with_lightning.py", "small", "equivalent", BYTES + ROWS),
    "huggingface": Case("with_huggingface.py", "small", "close", BYTES + ROWS + REDUCED),
    "in_memory": Case("thumbnails_in_memory.py", "thumbs", "identical", "whole_batch"),
    "v2_12mp": Case("torchvision_v2.py", "12mp", "equivalent", LARGE, FOUR),
}


def data(name):
    width, height, pictures, files = DATA[name]

    def generate(root):
        for number in range(files):
            file = root / str(number % 8) / f"{number}.jpg"
            file.parent.mkdir(exist_ok=True)
            if number < pictures:
                Image.fromarray(synthetic_photo(width, height, number)).save(file, quality=90)
            else:
                file.hardlink_to(root / str(number % pictures % 8) / f"{number % pictures}.jpg")

    return str(generate_once(f"bench-fix-{name}", generate))


def clocked(command, seconds=3):
    done = subprocess.run(
        [sys.executable, *command, f"--clock={seconds}"],
        cwd=SCRIPTS,
        capture_output=True,
        text=True,
    )
    if not (found := re.search(r"samples/s (\S+)", done.stdout)):
        sys.exit(f"{command} failed:\n{done.stdout}{done.stderr}")
    return float(found[1])


def ratios(fixed, others, count, seconds):
    """The fixed script's speed over each other's, from rounds in which all take turns."""
    commands, rounds = [fixed, *others.values()], []
    for nth in range(count):
        order = -1 if nth % 2 else 1
        rounds.append([clocked(command, seconds) for command in commands[::order]][::order])
    return {
        name: median(rates[0] / rates[nth] for rates in rounds)
        for nth, name in enumerate(others, 1)
    }


def with_best_workers(command, counts):
    return max(([*command, f"--workers={count}"] for count in counts), key=clocked)


def reference_plan(entry, case):
    """Return the path of a plan with the case's reference fixes, or None if `entry` has those."""
    workers = {"workers": {"num_workers": entry.proven_on["cores"]}}
    fixes = parse_fixes([workers if name == "workers" else name for name in case.reference.split()])
    if fixes == entry.fixes:
        return None
    (file := folder()).write_text(plan.as_text([replace(entry, fixes=fixes)], ""))
    return file


def measure(name, case):
    """Return the gain by the script's clock, that over the reference, and the time of `fix`."""
    script, out = [case.script, data(case.data), *case.flags], folder()
    # One epoch rules out the cache, which a clock of a few seconds cannot judge.
    options = ["--out", out, "--allow", case.allow, "--epochs", "1"]
    took_s = execute([sys.executable, "-m", "dlprof", "fix", *options, *script], SCRIPTS)
    run = read_run(out)
    (remedy,) = run.select(schema.Remedy)
    if not remedy["confirmed"]:
        verdict(False, f"{name}: {remedy['message']}", "a fix is kept")
        return 1.0, 0.1, took_s
    others = {"written": script}
    if reference := reference_plan(plan.read(out)[0], case):
        others["reference"] = ["-m", "dlprof", "apply", reference, *script]
    if case.over_best:
        others["best"] = with_best_workers(script, WORKERS)
    if case.has_rival:
        others["SPDL"] = with_best_workers(["with_spdl.py", *script[1:]], WORKERS[2:])
    gains = ratios(
        ["-m", "dlprof", "apply", out / "fixes.yaml", *script], others, *CLOCKS[case.data]
    )
    (proof,) = run.select(schema.Proof)
    kept = [
        each["name"]
        for each in run.select(schema.Fix)
        if each["kept"] and each["loader"] == run.select(schema.Fix)[0]["loader"]
    ]
    show(f"{name}: {', '.join(kept)}; {proof['sameness']}")
    error = proof["speedup"] / gains["written"] - 1
    verdict(
        gains["written"] > 1 and abs(error) <= STATED_ERROR,
        f"{name}: {gains['written']:.2f}x by its own clock, and {proof['speedup']:.2f}x stated ({error:+.0%})",
        "stated within 10%",
    )
    verdict(
        remedy["starts"] == 1,
        f"{name}: fix took {took_s:.0f} s, in {remedy['starts']} start",
        "one start",
    )
    show(f"{name}: {gains.get('reference', 1):.2f}x the speed with the reference fixes")
    if case.over_best:
        verdict(
            gains["best"] >= case.over_best,
            f"{name}: {gains['best']:.2f}x over {others['best'][-1]}",
            f"{case.over_best}x",
        )
    if case.has_rival:
        verdict(
            gains["SPDL"] > 1,
            f"{name}: {gains['SPDL']:.2f}x SPDL's speed, with its {others['SPDL'][-1]}",
            "1x",
        )
    return gains["written"], gains.get("reference", 1.0), took_s


def cost_of_apply():
    """With fixes that have nothing to work on, against none, in turns within one process."""
    import torch

    from dlprof import apply
    from dlprof.fixes.state.fingerprint import PipelineWalker

    def step_s(loader):
        times = []
        for _ in loader:
            time.sleep(0.005)
            times.append(time.perf_counter())
        return median(later - earlier for earlier, later in pairwise(times))

    datasets = (torch.utils.data.TensorDataset(torch.rand(3200, 64)) for _ in range(2))
    plain, fixed = (torch.utils.data.DataLoader(each, 32, num_workers=1) for each in datasets)
    entry = plan.PlanEntry(
        "loader", parse_fixes(["gc_freeze", "jpeg_rows"]), PipelineWalker(fixed).fingerprint()
    )
    (file := folder()).write_text(plan.as_text([entry], ""))
    apply(fixed, file)
    cost = median(step_s(fixed) / step_s(plain) for _ in range(15)) - 1
    verdict(cost < 0.01, f"apply adds {cost:.2%} to a step of 5 ms", "1%")


if __name__ == "__main__":
    cost_of_apply()
    chosen = os.environ.get("ONLY", ",".join(CASES)).split(",")
    gains, matched, times = zip(*(measure(name, CASES[name]) for name in chosen), strict=True)
    mean, level = geometric_mean(gains), geometric_mean(matched)
    verdict(
        level > 1 / 1.05, f"{level:.2f}x the speed with the reference fixes, in the mean", "0.95x"
    )
    verdict(
        median(times) <= MEDIAN_S, f"fix took {median(times):.0f} s in the median", f"{MEDIAN_S} s"
    )
    verdict(mean >= 2, f"{mean:.2f}x in the geometric mean of {len(chosen)} scripts", "2x")
    finish()
