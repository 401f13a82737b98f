"""Clips of 4 frames from 720p H.264 to 376x512, with 2 workers: the best decoder and resize
against decord with `resize=after_float`."""

import os

import numpy as np
from PIL import Image

from dlprof import units
from dlprof.datasets.sample_videos import FPS, synthetic_frames, write_video
from dlprof.video.source import installed_decoders

from harness import dlprof, finish, folder, show, verdict

# Keyframe spacing, softness and target. No decoder can skip a keyframe's bytes, so the gain
# depends on the bit rate: soft footage has detail of only a quarter of its resolution.
CASES = [(250, 1, 1.7), (10, 1, 3), (10, 4, 3)]
PLAIN = {"dataset.decoder": "decord", "dataset.resize": "after_float"}
CLIPS = [
    "dataset.frames=4",
    "dataset.clips_per_video=10000",
    "loader.batch_size=2",
    "measure.probes=false",
]


def videos(width, height, frames, spacing, copies=1, softness=1):
    root = folder()
    small = synthetic_frames(width // softness, height // softness, frames, seed=0)
    write_video(
        root / "0.mp4",
        (np.asarray(Image.fromarray(f).resize((width, height))) for f in small),
        spacing,
    )
    show(
        f"{width}x{height}, keyframes {spacing} apart, {(root / '0.mp4').stat().st_size * 8e-6 * FPS / frames:.1f} Mbit/s"
    )
    for copy in range(1, copies):
        os.link(root / "0.mp4", root / f"{copy}.mp4")
    return f"dataset.root={root}"


def speed(spacing, softness, target):
    data = [
        videos(1280, 720, 250, spacing, softness=softness),
        "dataset.resolution=376x512",
        *CLIPS,
    ]
    runs = dlprof("experiment=video_decoders", *data, "measure.max_seconds=3")
    plain = next(run for run in runs if run.swept == PLAIN).summary["samples_per_s"]
    for run in runs:
        show(
            f"{run.swept['dataset.decoder']:10} {run.swept['dataset.resize']:11} {run.summary['samples_per_s']:5.1f} samples/s, {run.summary['samples_per_s'] / plain:.2f}x"
        )
    # A sweep's best row is partly luck, so it is measured again. The plain recipe gets the better of its thread counts.
    best = max(runs, key=lambda run: run.summary["samples_per_s"]).swept
    settings = [best, PLAIN, PLAIN | {"dataset.decoder_threads": 0}]
    fastest, *plains = (
        dlprof(
            "dataset=video_folder",
            *data,
            "measure.max_seconds=8",
            "measure.min_seconds=8",
            *(f"{k}={v}" for k, v in each.items()),
        )[0].summary["samples_per_s"]
        for each in settings
    )
    verdict(
        fastest / max(plains) >= target,
        f"keyframes {spacing} apart: {' with resize='.join(best.values())} is {fastest / max(plains):.2f}x the plain recipe ({fastest:.1f} against {max(plains):.1f} samples/s)",
        f"{target}x",
    )


def memory():
    data = [
        "dataset=video_folder",
        videos(320, 240, 60, 10, copies=50),
        *CLIPS,
        "dataset.reader_cache=4",
        "loader.num_workers=1",
    ]
    for decoder in installed_decoders():
        (run,) = dlprof(
            *data,
            f"dataset.decoder={decoder}",
            "loader.persistent_workers=true",
            "measure.epochs=10",
            "measure.max_batches=100",
        )
        rounds = [r["uss_bytes"] for r in run.select("memory", role="worker", moment="epoch")]
        early, late = max(rounds[:3]), max(rounds[-3:])
        verdict(
            late <= 1.1 * early + 2**23,
            f"{decoder}: worker USS {units.size(early)} in the first 600 samples, {units.size(late)} in the last 600 of {run.summary['samples']:,}",
            "flat",
        )


if __name__ == "__main__":
    for case in CASES:
        speed(*case)
    memory()
    finish()
