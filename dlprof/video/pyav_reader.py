"""`dataset.decoder=pyav`: reads video frames with PyAV."""

import functools
import itertools
import os
import threading
from collections.abc import Iterator
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from dlprof.video.facts import open_video, read_index
from dlprof.video.source import Size

# Before version 17, scaling had no threads to limit.
SCALES_IN_THREADS = "threads" in (VideoReformatter.reformat.__doc__ or "")


@functools.cache
def _reformatter(_process: int, _thread: int, _threads: int) -> VideoReformatter:
    """Return the scaler that a thread's readers share, since each new one leaks some memory."""
    return VideoReformatter()


class PyAvReader:
    """Decodes from the keyframe before each wanted frame, and in H.264 skips the frames on the
    way that no other frame refers to."""

    def __init__(self, path: str, size: Size | None, threads: int) -> None:
        self._size = size
        self._scaling: dict[str, Any] = {"threads": threads} if SCALES_IN_THREADS else {}
        self._reformatter = _reformatter(os.getpid(), threading.get_ident(), threads)
        self._container = open_video(path)
        try:
            self._stream = self._container.streams.video[0]
            context = self._stream.codec_context
            context.thread_count, context.thread_type = threads, "AUTO"
            context.options = {}  # the decoder must not inherit open_video's skip_frame
            self._index = read_index(self._container)
        except BaseException:
            self._container.close()
            raise

    def __len__(self) -> int:
        return len(self._index.frames)

    def read(self, frames: list[int]) -> NDArray[np.uint8]:
        return np.stack(list(self.frames(frames)))

    def frames(self, frames: list[int]) -> Iterator[NDArray[np.uint8]]:
        times = self._index.frames[frames].tolist()
        runs = itertools.groupby(
            times, lambda t: np.searchsorted(self._index.keyframes, t, "right")
        )
        return (self._rgb(f) for after, run in runs for f in self._decode(after - 1, list(run)))

    def close(self) -> None:
        # Freeing a decoder waits for its threads, and holds the GIL that they need to log.
        if self._stream.codec_context.is_open:
            self._stream.codec_context.flush_buffers()
        self._container.close()

    def _decode(self, keyframe: Any, times: list[int]) -> Iterator[av.VideoFrame]:
        start = int(self._index.keyframes[max(0, keyframe)])
        self._container.seek(start, stream=self._stream)
        wanted, context = set(times), self._stream.codec_context
        # AVI has no presentation times, so its frames can only be counted as they come out.
        counted = iter(self._index.frames[self._index.frames >= start].tolist())
        is_counted = self._container.format.name == "avi"
        may_skip = context.name == "h264" and not is_counted
        for packet in self._container.demux(self._stream):
            is_needed = not may_skip or packet.pts is None or packet.pts in wanted
            context.skip_frame = "DEFAULT" if is_needed else "NONREF"
            for frame in context.decode(packet):
                if frame.is_corrupt:
                    raise ValueError("a frame is corrupt")
                if (time := next(counted, None) if is_counted else frame.pts) in wanted:
                    yield frame
                    wanted.remove(time)
                if not wanted:
                    return
        raise ValueError(f"{len(wanted)} of the frames asked for are missing")

    def _rgb(self, frame: av.VideoFrame) -> NDArray[Any]:
        turns = round(getattr(frame, "rotation", 0) / 90) % 4  # phones store portraits sideways
        height, width = (self._size or (None, None))[:: -1 if turns % 2 else 1]
        scaled = self._reformatter.reformat(frame, width, height, "rgb24", **self._scaling)
        return np.rot90(scaled.to_ndarray(), turns)
