"""Writes H.264 files as sample data for the video datasets."""

import csv
import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from dlprof.datasets import taco
from dlprof.datasets.sample_data import synthetic_photo

FPS = 30


def write_video(
    path: Path,
    frames: Iterable[NDArray[np.uint8]],
    keyframe_spacing: int,
    codec: str = "libx264",
    **container_options: str,
) -> None:
    """Encode `frames` to `path` with B-frames, as cameras and encoders do by default."""
    path.parent.mkdir(parents=True, exist_ok=True)
    x264 = (
        {"preset": "veryfast", "x264-params": "scenecut=0:b-adapt=0"} if codec == "libx264" else {}
    )
    with av.open(f"file:{path}", "w", options=container_options) as container:
        stream: Any = container.add_stream(codec, FPS, x264 | {"g": str(keyframe_spacing)})
        stream.codec_context.pix_fmt = "yuv420p"
        for number, pixels in enumerate(frames):
            if number == 0:
                stream.codec_context.height, stream.codec_context.width = pixels.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())


def synthetic_frames(
    width: int, height: int, frames: int, seed: int
) -> Iterator[NDArray[np.uint8]]:
    """Yield the frames of a camera that pans over a scene while an object crosses it."""
    scene = synthetic_photo(width + frames, height + frames // 2, seed)
    thing = synthetic_photo(width // 4, height // 4, seed + 1)
    for number in range(frames):
        frame = scene[number // 2 : number // 2 + height, number : number + width].copy()
        left, top = number * 7 % (width - width // 4), height // 3
        frame[top : top + height // 4, left : left + width // 4] = thing
        yield frame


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
    """Encode one video and copy it: encoding takes seconds, and a copy costs as much to decode."""
    write_video(paths[0], synthetic_frames(width, height, FRAMES, seed), KEYFRAME_SPACING)
    for path in paths[1:]:
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(paths[0], path)


def _camera(number: int, width: int, height: int) -> dict[str, object]:
    """Return the calibration of one camera in a ring of cameras that face the origin."""
    cos, sin = np.cos(number * np.pi / 4), np.sin(number * np.pi / 4)
    return {
        "K": [width, 0, width / 2, 0, width, height / 2, 0, 0, 1],
        "R": [cos, 0, -sin, 0, 1, 0, sin, 0, cos],
        "T": [0, 0, 2],
        "imgSize": [width, height],
    }
