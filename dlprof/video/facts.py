"""Reads a video's size, codec and frame index. As a script, prints decoding costs as JSON."""

import json
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from dlprof.records import schema

# Before version 19, a tag that is not UTF-8 makes a file unreadable unless this is given.
ANY_TAGS: dict[str, Any] = (
    {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
)


@dataclass(frozen=True)
class FrameIndex:
    """The sorted presentation times of a video's frames and keyframes."""

    frames: NDArray[np.int64]
    keyframes: NDArray[np.int64]


@dataclass(frozen=True)
class VideoFacts:
    width: int
    height: int
    codec: str
    index: FrameIndex

    @property
    def keyframe_spacing(self) -> float:
        """The most frames from one keyframe to the next, which is the most a seek can cost."""
        starts = np.searchsorted(self.index.frames, self.index.keyframes)
        return float(np.diff([0, *starts, len(self.index.frames)]).max())


def open_video(path: str) -> "av.container.InputContainer":
    # FFmpeg would decode a whole frame just to learn what these containers' headers already say.
    quickly = {"skip_frame": "all"} if path.lower().endswith((".mp4", ".m4v", ".mov")) else {}
    # With the prefix, a colon may be part of the name.
    container: av.container.InputContainer = av.open(f"file:{path}", options=quickly, **ANY_TAGS)
    return container


def read_index(container: "av.container.InputContainer") -> FrameIndex:
    frames, keyframes = [], []
    for packet in container.demux(container.streams.video[0]):
        time = packet.dts if packet.pts is None else packet.pts
        if time is None or not packet.size:
            continue
        if packet.is_keyframe:
            keyframes.append(time)
        if not packet.is_discard:  # a clip cut without re-encoding starts with hidden frames
            frames.append(time)
    return FrameIndex(np.sort(frames), np.sort(keyframes or frames[:1]))


def video_facts(path: str) -> VideoFacts | None:
    try:
        with open_video(path) as container:
            stream = container.streams.video[0]
            context = stream.codec_context
            codec = context.codec.canonical_name if context else "unknown"
            size = (context.width, context.height) if context else (0, 0)
            return VideoFacts(*size, codec, read_index(container))
    except (av.FFmpegError, IndexError):
        return None


PACKETS_READ = 3000
FRAMES_TIMED = 30


def measure_video(path: str) -> schema.Video:
    """Measure a video's mean keyframe spacing, and the CPU time to decode and convert a frame."""
    with open_video(path) as container:
        stream = container.streams.video[0]
        packets = [p.is_keyframe for p in islice(container.demux(stream), PACKETS_READ) if p.size]
    with av.open(f"file:{path}", **ANY_TAGS) as container:
        container.streams.video[0].codec_context.thread_count = 1
        began, count = time.process_time(), 0
        for frame in islice(container.decode(video=0), FRAMES_TIMED):  # noqa: B007
            count += 1
        decoded = time.process_time()
        frame.to_ndarray(format="rgb24")
        converted = time.process_time()
    return {
        "kind": "video",
        "file": path,
        "width": frame.width,
        "height": frame.height,
        "keyframe_spacing": len(packets) / max(1, sum(packets)),
        "decode_s": (decoded - began) / count,
        "convert_s": converted - decoded,
    }


def main() -> None:
    found = []
    for path in sys.argv[1:]:
        with suppress(Exception):  # skip a video that cannot be read
            found.append(measure_video(path))
    print(json.dumps(found))


if __name__ == "__main__":
    main()
