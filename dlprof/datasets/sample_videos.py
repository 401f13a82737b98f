"""Sample data for the video datasets."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np

from dlprof.datasets import taco
from dlprof.datasets.footage import FPS, footage, write_video

FRAMES = 120
KEYFRAME_SPACING = 30
VIDEO_SIZES = ((1280, 720), (640, 360))
CAMERA_SIZES = ((1024, 750), (512, 376))
MASK_SIZE = (94, 128)
COPIES = 4
SEQUENCES = 8


def generate_video_folder(folder: Path) -> None:
    for nth, (width, height) in enumerate(VIDEO_SIZES):
        paths = [folder / f"class_{copy % 2}" / f"{height}p_{copy}.mp4" for copy in range(COPIES)]
        _write_copies(paths, width, height, seed=nth)


def generate_multicam(folder: Path) -> None:
    sizes = {f"0{2207090 + n}": CAMERA_SIZES[n % 2] for n in range(2 * COPIES)}
    names = [f"(pour in some, bowl, plate)/20230927_{n:03}" for n in range(SEQUENCES)]
    for nth, size in enumerate(CAMERA_SIZES):
        cameras = [camera for camera in sizes if sizes[camera] == size]
        paths = [folder / "videos" / name / f"{camera}.mp4" for name in names for camera in cameras]
        _write_copies(paths, *size, seed=nth)
    masks = np.zeros((FRAMES // taco.FRAMES_PER_MASK, *MASK_SIZE), np.uint8)
    masks[:, 30:55, 20:50] = 1
    calibration = {camera: _camera(n, *size) for n, (camera, size) in enumerate(sizes.items())}
    with (folder / taco.INDEX).open("w", newline="") as file:
        index = csv.writer(file)
        index.writerow([*taco.COLUMNS, "segmentation_dir", "fps", "calib_status"])
        for name in names:
            (folder / "masks" / name).mkdir(parents=True)
            for camera in sizes:
                np.save(folder / "masks" / name / f"{camera}_masks.npy", masks)
            (folder / "videos" / name / "calibration.json").write_text(json.dumps(calibration))
            files = [f"videos/{name}", f"videos/{name}/calibration.json"]
            index.writerow(
                [name, ";".join(sizes), *files, FRAMES, f"masks/{name}", float(FPS), "good"]
            )


def _write_copies(paths: list[Path], width: int, height: int, seed: int) -> None:
    """Encoding takes seconds, and a decoder does not care that it has seen the picture before."""
    write_video(paths[0], footage(width, height, FRAMES, seed), KEYFRAME_SPACING)
    for path in paths[1:]:
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(paths[0], path)


def _camera(number: int, width: int, height: int) -> dict[str, object]:
    """One of a ring of cameras that look at the origin."""
    cos, sin = np.cos(number * np.pi / 4), np.sin(number * np.pi / 4)
    return {
        "K": [width, 0, width / 2, 0, width, height / 2, 0, 0, 1],
        "R": [cos, 0, -sin, 0, 1, 0, sin, 0, cos],
        "T": [0, 0, 2],
        "imgSize": [width, height],
    }
