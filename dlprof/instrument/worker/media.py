"""Times the opening, seeking, decoding and converting of video and sound, and counts frames."""

import functools
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from dlprof.instrument.core.guard import quietly, safely
from dlprof.instrument.core.hooks import Call, Wrap, around, hook
from dlprof.instrument.core.side_table import SideTable
from dlprof.instrument.core.stages import Stopwatch, current
from dlprof.instrument.worker.readers import path_of, staged

OPEN, SEEK, DECODE, CONVERT, BOTH = "open", "seek", "decode", "convert", "seek and decode"
# With keyframes 8 apart, reaching a frame would cost as much as decoding this many others.
NEARBY = 6


@dataclass
class _Place:
    """Where one reader is in its video."""

    keyframes: Sequence[int] | None
    next: int = 0

    def go_to(self, number: int, stopwatch: Stopwatch) -> None:
        """Count the frames that are decoded only to reach this one."""
        if self.keyframes is None:
            stopwatch.frames["blind_seeks"] += number != self.next
        else:
            keyframe = self.keyframes[max(0, bisect_right(self.keyframes, number) - 1)]
            passed = number - (self.next if keyframe <= self.next <= number else keyframe)
            stopwatch.frames["decoded_frames"] += passed
            stopwatch.frames["avoidable_frames"] += max(0, passed - NEARBY)
        self.next = number

    def give(self, numbers: Sequence[int], stopwatch: Stopwatch) -> None:
        for number in numbers:
            self.go_to(number, stopwatch)
            self.next += 1
        stopwatch.frames.update(decoded_frames=len(numbers), converted_frames=len(numbers))


_places: SideTable[_Place] = SideTable()


def _keyframes(reader: Any) -> list[int] | None:
    """torchcodec knows them only in its exact mode, and raises otherwise."""
    find = getattr(reader, "get_key_indices", None) or reader._get_key_frame_indices
    return np.asarray(find()).tolist() or None


def _place_of(reader: Any) -> _Place:
    if id(reader) not in _places:
        _places.put(reader, _Place(quietly(_keyframes, reader)))
    return _places[id(reader)]


def _decord_batch(stopwatch: Stopwatch, _: Any, reader: Any, indices: Any) -> None:
    _place_of(reader).give(list(dict.fromkeys(int(e) % len(reader) for e in indices)), stopwatch)


def _decord_next(stopwatch: Stopwatch, _: Any, reader: Any) -> None:
    _place_of(reader).give([_place_of(reader).next], stopwatch)


def _decord_seek(stopwatch: Stopwatch, _: Any, reader: Any, pos: int) -> None:
    _place_of(reader).go_to(int(pos), stopwatch)


def _decord_rewind(_stopwatch: Stopwatch, _: Any, reader: Any, pos: int) -> None:
    keyframes = (place := _place_of(reader)).keyframes or [0]
    place.next = keyframes[max(0, bisect_right(keyframes, pos) - 1)]


def _torchcodec_item(stopwatch: Stopwatch, _: Any, reader: Any, key: Any) -> None:
    numbers = range(len(reader))[key]
    _place_of(reader).give(numbers if isinstance(numbers, range) else [numbers], stopwatch)


def _torchcodec_frames(stopwatch: Stopwatch, frames: Any, reader: Any, *_: Any, **__: Any) -> None:
    seconds = np.unique(np.asarray(frames.pts_seconds)) - reader.metadata.begin_stream_seconds
    numbers = (seconds * reader.metadata.average_fps).round().astype(int)
    _place_of(reader).give(numbers.tolist(), stopwatch)


@dataclass
class _SinceASeek:
    """The times of the frames that PyAV has decoded, until the first of them is converted."""

    times: list[int] | None = None


_pyav = _SinceASeek()


def _pyav_seek(*_: Any, **__: Any) -> None:
    _pyav.times = []


def _pyav_opened(*_: Any, **__: Any) -> None:
    _pyav.times = None  # a script that never seeks gains nothing from more keyframes


def _pyav_decoded(stopwatch: Stopwatch, frames: Any, *_: Any, **__: Any) -> None:
    for frame in (each for each in frames if hasattr(each, "width")):
        stopwatch.frames["decoded_frames"] += 1
        if _pyav.times is not None and len(_pyav.times) < 10_000:
            _pyav.times.append(frame.pts)


def _pyav_converted(stopwatch: Stopwatch, _: Any, frame: Any, *__: Any, **___: Any) -> None:
    stopwatch.frames["converted_frames"] += 1
    if _pyav.times and frame.pts in _pyav.times:
        stopwatch.frames["avoidable_frames"] += max(0, _pyav.times.index(frame.pts) - NEARBY)
        _pyav.times = None


def _counting(*names: str) -> Call:
    return lambda stopwatch, *_, **__: stopwatch.frames.update(names)


def _opencv_set(stopwatch: Stopwatch, _: Any, _capture: Any, setting: int, value: float) -> None:
    stopwatch.frames["blind_seeks"] += setting in OPENCV_POSITIONS and bool(value)


OPENCV_POSITIONS = (0, 1, 2)  # in milliseconds, in frames, and as a share
FRAMES = ("frame_at", "frames_at", "frames_in_range", "frame_played_at", "frames_played_at")
# Module, attribute, stage, and what is told of the call's result and arguments.
CALLS: tuple[tuple[str, str, str, Call | None], ...] = (
    ("decord", "VideoReader.__init__", OPEN, None),
    ("decord", "VideoReader.get_batch", BOTH, _decord_batch),
    ("decord", "VideoReader.next", DECODE, _decord_next),
    ("decord", "VideoReader.seek", SEEK, _decord_rewind),
    ("decord", "VideoReader.seek_accurate", SEEK, _decord_seek),
    ("decord", "VideoReader.skip_frames", SEEK, None),
    ("decord.ndarray", "NDArrayBase.asnumpy", CONVERT, None),
    ("torchcodec.decoders", "VideoDecoder.__init__", OPEN, None),
    ("torchcodec.decoders", "VideoDecoder.__getitem__", BOTH, _torchcodec_item),
    *(
        ("torchcodec.decoders", f"VideoDecoder.get_{name}", BOTH, _torchcodec_frames)
        for name in (*FRAMES, "frames_played_in_range")
    ),
    ("torchcodec.decoders", "AudioDecoder.__init__", OPEN, None),
    ("torchcodec.decoders", "AudioDecoder.get_samples_played_in_range", BOTH, None),
    ("av", "open", OPEN, _pyav_opened),
    ("av.container", "InputContainer.seek", SEEK, _pyav_seek),
    ("av.container", "InputContainer.decode", DECODE, _pyav_decoded),
    ("av", "Packet.decode", DECODE, _pyav_decoded),
    ("av", "CodecContext.decode", DECODE, _pyav_decoded),
    ("av", "VideoFrame.to_ndarray", CONVERT, _pyav_converted),
    ("av", "VideoFrame.to_image", CONVERT, _pyav_converted),
    ("av", "VideoFrame.reformat", CONVERT, None),
    ("av", "VideoFrame.to_rgb", CONVERT, None),
    ("av", "AudioFrame.to_ndarray", CONVERT, None),
    ("av", "AudioResampler.resample", "resample", None),
    ("cv2", "VideoCapture.set", SEEK, _opencv_set),
    ("cv2", "VideoCapture.read", DECODE, _counting("decoded_frames", "converted_frames")),
    ("cv2", "VideoCapture.grab", DECODE, _counting("decoded_frames")),
    ("cv2", "VideoCapture.retrieve", CONVERT, _counting("converted_frames")),
    ("soundfile", "SoundFile.__init__", OPEN, None),
    ("soundfile", "SoundFile.seek", SEEK, None),
    ("soundfile", "SoundFile.read", "read and decode", None),
    ("soxr", "resample", "resample", None),
    ("torchaudio.functional", "resample", "resample", None),
)


def watch_media(undo: ExitStack) -> None:
    for module, path, name, count in CALLS:
        kind, _, attribute = path.rpartition(".")
        owner: Any = sys.modules.get(module)
        owner = getattr(owner, kind, None) if kind else owner
        if attribute in getattr(owner, "__dict__", ()):
            hook(owner, attribute, _timing(name, count, path == "InputContainer.decode"), undo)


@functools.cache
def _timing(name: str, count: Call | None, yields: bool) -> Wrap:
    def call(proceed: Call, /, *args: Any, **kwargs: Any) -> Any:
        if name == OPEN and current.file is None:
            current.file = next(filter(None, (safely(path_of, each) for each in args[:2])), None)
        if (stopwatch := current.stopwatch) is None or stopwatch.is_in_a_decoder:
            return proceed(*args, **kwargs)
        stopwatch.is_in_a_decoder = True  # whose calls of itself are not counted again
        try:
            result = staged(stopwatch, name, proceed, *args, **kwargs)
        finally:
            stopwatch.is_in_a_decoder = False
        if count:  # it may have been called in a way that is not known
            quietly(partial(count, stopwatch, result, *args, **kwargs))
        return result

    def each_frame(proceed: Callable[..., Iterator[Any]], /, *args: Any, **kwargs: Any) -> Any:
        frames = proceed(*args, **kwargs)
        while found := call(lambda: list(islice(frames, 1))):
            yield found.pop()

    return around(each_frame if yields else call)
