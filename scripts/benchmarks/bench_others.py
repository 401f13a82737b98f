"""Ten pipelines on third parties' dataset code, with generated data and a short sleep as the
step. After `dlprof fix`, each times four of its own epochs from an empty cache, against the
better of 2 and 4 workers, and beside a model-written reference fix for it alone. The first epoch
writes the cache, and checks what it stores.

ONLY=name,name picks some. It needs the packages in scripts/pipelines/others/requirements.txt.
"""

import os
import subprocess
import sys
from contextlib import contextmanager
from statistics import geometric_mean, median

import psutil

from harness import finish, verdict
from own_clock import WORKERS, clocked, fixed, script_of

TUNED_FOR = ("albumentations", "monai", "lerobot", "open_clip", "ultralytics", "whisper")
HELD_OUT = ("cityscapes", "pcam", "timm_jitter", "librispeech")
CLOSE = ("open_clip",)  # as its reference is
ROUNDS = int(os.environ.get("ROUNDS", 2))
OF_REFERENCE, MEAN_GAIN, FIRST_EPOCH, STATED_ERROR, CROPS_GAIN = 0.9, 3, 0.15, 0.15, 2.5
# For the cache that does not fit: the share that the limit allows, and the memory that is left.
SHARE_THAT_FITS, MEMORY_LEFT = 0.5, 1400 << 20
HOG = "import sys; held = b'x' * int(sys.argv[1]); print(flush=True); sys.stdin.read()"


def measure(name, has_reference=True):
    """Return the gains of `fix` and of the reference in later epochs, against the best workers."""
    script = script_of(name)
    applied, _ = fixed(name, script, "close" if name in CLOSE else "identical")
    tries = {count: clocked([*script, f"--workers={count}"], 2).later_s for count in WORKERS}
    best = min(tries, key=tries.get)
    commands = [
        [*script, f"--workers={best}"],
        applied,
        *[[*script, "--reference"]] * has_reference,
    ]
    rounds = [list(map(clocked, commands)) for _ in range(ROUNDS)]
    gain = median(own[0].later_s / own[1].later_s for own in rounds)
    theirs = median(own[0].later_s / own[-1].later_s for own in rounds)
    first = median(own[1].first_s / own[0].first_s for own in rounds) - 1
    if name not in CLOSE:
        written = rounds[0][0] if best == WORKERS[0] else clocked(script)
        checksums = {each.checksum for own in rounds for each in own[1:]}
        verdict(
            checksums == {written.checksum},
            f"{name}: the batches of all epochs are identical",
            "identical",
        )
    if has_reference:
        verdict(
            gain >= OF_REFERENCE * theirs,
            f"{name}: {gain:.2f}x over {best} workers, {gain / theirs:.0%} of the reference's {theirs:.2f}x",
            f"{OF_REFERENCE:.0%}",
        )
    else:
        verdict(gain >= CROPS_GAIN, f"{name}: {gain:.2f}x over {best} workers", f"{CROPS_GAIN}x")
    verdict(
        first <= FIRST_EPOCH, f"{name}: the first epoch takes {first:+.0%}", f"{FIRST_EPOCH:+.0%}"
    )
    return gain, theirs


@contextmanager
def little_disk():
    os.environ["DLPROF_CACHE_LIMIT"] = f"{round(SHARE_THAT_FITS * 96 * 8.4)}MB"
    yield "albumentations"
    del os.environ["DLPROF_CACHE_LIMIT"]


@contextmanager
def little_memory():
    """Another process holds so much that the cache does not fit in what is left."""
    held = psutil.virtual_memory().available - MEMORY_LEFT
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOG, str(held)], **pipes) as hog:
        hog.stdout.readline()
        yield "imagefolder"


def without_room(limit):
    with limit() as name:
        applied, stated = fixed(name, script := script_of(name))
        gain = median(clocked(script).later_s / clocked(applied).later_s for _ in range(ROUNDS))
    error = stated / gain - 1
    verdict(
        abs(error) <= STATED_ERROR,
        f"{name} with {limit.__name__.replace('_', ' ')}: {gain:.2f}x, and {stated:.2f}x stated ({error:+.0%})",
        f"stated within {STATED_ERROR:.0%}",
    )


if __name__ == "__main__":
    everything = [*TUNED_FOR, *HELD_OUT, "imagefolder", "disk", "memory"]
    chosen = os.environ.get("ONLY", ",".join(everything)).split(",")
    if gains := [measure(name) for name in chosen if name in TUNED_FOR + HELD_OUT]:
        ours, theirs = map(geometric_mean, zip(*gains, strict=True))
        verdict(
            ours >= max(theirs, MEAN_GAIN),
            f"{ours:.2f}x in the geometric mean of {len(gains)}, and the references {theirs:.2f}x",
            f"{MEAN_GAIN}x, and theirs",
        )
    if "imagefolder" in chosen:
        measure("imagefolder", has_reference=False)
    for name, limit in (("disk", little_disk), ("memory", little_memory)):
        if name in chosen:
            without_room(limit)
    finish()
