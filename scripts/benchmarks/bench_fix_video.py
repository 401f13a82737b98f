"""Random clips of 4 frames from 720p H.264, resized to 376x512, with keyframes 30 or 250 apart
and a sleep of 1 ms as the step. The method is that of `others`, and an epoch uses each frame
once on average. On two cores, a dataset that reads nothing gains 18x at 30, and 34x to 38x at
250.

ONLY=name,name picks some: decord30, av250 and the like, lerobot, large and memory. LeRobot needs
the packages in scripts/pipelines/others/requirements.txt.
"""

import os
import subprocess
import sys
import tempfile
from unittest.mock import patch

from dlprof import units

from harness import finish, show, verdict
from own_clock import SCRIPTS, WORKERS, clocked, fixed, script_of

DECODERS = ("decord", "torchcodec", "av")
TARGETS = {30: (20, 1.5), 250: (50, 4)}  # by the spacing of keyframes: later epochs, and the first
LEROBOT, LEVEL, CLOSE_GAIN = 3, 0.9, 8
ALL_FRAMES_BYTES = 1000 * 376 * 512 * 3


def plain(script):
    """Return one epoch with the script's own workers, and the best time of any. All are alike."""
    runs = [clocked([*script, f"--workers={count}"], 1) for count in WORKERS]
    return runs[0], min(each.first_s for each in runs)


def clips(decoder, spacing):
    name, (later, first) = f"{decoder}, keyframes {spacing} apart", TARGETS[spacing]
    with patch.dict(os.environ, DECODER=decoder, SPACING=str(spacing)):
        script = script_of("clips", spacing)
        applied, _ = fixed(name, script)
        written, best_s = plain(script)
        once, ours, cold = clocked(applied, 1), clocked(applied, 6), clocked([*applied, "--evict"])
        ready = clocked([*script, "--reference"])
    verdict(once.checksum == written.checksum, f"{name}: the batches are identical", "identical")
    verdict(
        best_s / ours.later_s >= later,
        f"{name}: {best_s / ours.later_s:.1f}x in later epochs",
        f"{later}x",
    )
    verdict(
        best_s / ours.first_s >= first,
        f"{name}: {best_s / ours.first_s:.2f}x in the first",
        f"{first}x",
    )
    show(f"{name}: {best_s / cold.later_s:.1f}x with the page cache evicted")
    show(f"{name}: {best_s / ready.later_s:.1f}x for a dataset that reads nothing")


def lerobot():
    applied, _ = fixed("lerobot", script := script_of("lerobot"))
    runs, ours = [clocked([*script, f"--workers={each}"]) for each in WORKERS], clocked(applied)
    with patch.dict(os.environ, EXTRACTED="1"):
        theirs = clocked([*script, "--reference"])
    best = min(runs, key=lambda each: each.later_s)
    gain, first = best.later_s / ours.later_s, best.first_s / ours.first_s
    verdict(
        ours.checksum == theirs.checksum == runs[0].checksum,
        "lerobot: identical batches",
        "identical",
    )
    verdict(gain >= LEROBOT, f"lerobot: {gain:.2f}x in later epochs", f"{LEROBOT}x")
    verdict(first >= 1, f"lerobot: {first:.2f}x in the first", "1x")
    share = theirs.later_s / ours.later_s
    verdict(
        share >= LEVEL,
        f"lerobot: {share:.0%} of the speed of frames extracted ahead",
        f"{LEVEL:.0%}",
    )


def large():
    limit = f"{ALL_FRAMES_BYTES // 10}B"
    with patch.dict(os.environ, DECODER="decord", SPACING="30", DLPROF_CACHE_LIMIT=limit):
        script = script_of("clips", 30)
        for allow, target in (("identical", 1), ("close", CLOSE_GAIN)):
            name = f"ten times the cache's limit, {allow}"
            ours = clocked(fixed(name, script, allow)[0], 3)
            _, best_s = plain(script)
            later, first = best_s / ours.later_s, best_s / ours.first_s
            verdict(
                later >= target,
                f"{name}: {later:.2f}x in later epochs, {first:.2f}x at first",
                f"{target}x",
            )


def memory():
    for decoder in DECODERS:
        with tempfile.TemporaryDirectory() as folder:
            variables = os.environ | {"DECODER": decoder, "DLPROF_SAMPLE_CACHE": f"{folder}/cache"}
            command = [sys.executable, "many_videos.py", folder]
            printed = subprocess.check_output(command, cwd=SCRIPTS, env=variables, text=True)
        held = list(map(int, printed.split()))
        early, late = max(held[:3]), max(held[-3:])
        verdict(
            late <= 1.1 * early,
            f"{decoder}: a worker holds {units.size(early)} in the first 3,000 clips, and {units.size(late)} in the last",
            "flat",
        )


if __name__ == "__main__":
    cases = {f"{d}{s}": lambda d=d, s=s: clips(d, s) for s in TARGETS for d in DECODERS}
    cases |= {each.__name__: each for each in (lerobot, large, memory)}
    for name in os.environ.get("ONLY", ",".join(cases)).split(","):
        cases[name]()
    finish()
