"""Writes H.264 files, for sample data."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from dlprof.datasets.sample_data import photograph

FPS = 30


def write_video(
    path: Path,
    frames: Iterable[NDArray[np.uint8]],
    keyframe_spacing: int,
    codec: str = "libx264",
    **container_options: str,
) -> None:
    """With B-frames, as cameras and encoders make by default."""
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


def footage(width: int, height: int, frames: int, seed: int) -> Iterator[NDArray[np.uint8]]:
    """A camera that pans over a scene, while an object crosses it."""
    scene = photograph(width + frames, height + frames // 2, seed)
    thing = photograph(width // 4, height // 4, seed + 1)
    for number in range(frames):
        frame = scene[number // 2 : number // 2 + height, number : number + width].copy()
        left, top = number * 7 % (width - width // 4), height // 3
        frame[top : top + height // 4, left : left + width // 4] = thing
        yield frame
