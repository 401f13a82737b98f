"""Splits a video into stretches that begin at keyframes, and tests whether each one is sound.

A frame of a sound stretch is the same however a decoder came to it. Any other is left to the
script's own reader, whose errors and repairs depend on what it has read before.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

INDEXED = ("mov", "matroska", "avi")  # in other containers, where a seek lands is a guess
FEWEST_FRAMES = 24  # closer keyframes share a stretch
# The pixels are not used, so the filter that smooths them can be left out.
STRICT = {"err_detect": "crccheck+bitstream+buffer+explode", "skip_loop_filter": "all"}


class Layout(NamedTuple):
    """A video's frames, in the order in which they are shown."""

    times: NDArray[np.int64]
    durations: NDArray[np.int64]
    keyframes: NDArray[np.int64]  # their numbers
    starts: NDArray[np.int64]  # the numbers at which stretches begin, and the length
    time_base: Fraction
    size: tuple[int, int]
    codec: str
    has_an_even_rate: bool

    @property
    def length(self) -> int:
        return len(self.times)

    def stretch_of(self, number: int) -> int:
        return int(self.starts.searchsorted(number, "right")) - 1

    def numbers_in(self, stretch: int) -> range:
        return range(self.starts[stretch], self.starts[stretch + 1])

    def distance(self, numbers: Any) -> Any:
        """Return how far frames are from the keyframe before them."""
        return numbers - self.keyframes[self.keyframes.searchsorted(numbers, "right") - 1]

    def seconds(self, ticks: Any) -> Any:
        return ticks.astype(np.float64) * self.time_base.numerator / self.time_base.denominator


def open_container(file: Any, options: dict[str, str] | None = None, threads: int = 1) -> Any:
    """Open a video without decoding anything. `options` are its decoder's."""
    import av

    from dlprof.video.facts import ANY_TAGS

    container = av.open(file, options={"skip_frame": "all"}, **ANY_TAGS)
    for stream in (each for each in container.streams.video if each.codec_context):
        context = stream.codec_context
        context.options, context.thread_count = dict(options or {}), threads
    return container


def close_container(container: Any) -> None:
    # Freeing a decoder waits for its threads, and holds the GIL that they need to log.
    for stream in container.streams.video:
        if stream.codec_context and stream.codec_context.is_open:
            stream.codec_context.flush_buffers()
    container.close()


def layout_of(container: Any) -> Layout | None:
    """Return the layout, or None if frames are hidden, out of order or refer across a keyframe."""
    if len(container.streams.video) != 1 or not container.format.name.startswith(INDEXED):
        return None
    stream, rows = container.streams.video[0], []
    for packet in (each for each in container.demux(stream) if each.size):
        if packet.pts is None or packet.is_discard or packet.is_corrupt:
            return None
        rows.append((packet.pts, packet.duration or 0, packet.is_keyframe))
    if not (rows and rows[0][2]) or stream.frames not in (0, len(rows)):
        return None
    times, durations, is_key = np.array(rows, np.int64).T
    order, keyframes, groups = times.argsort(), np.flatnonzero(is_key), is_key.cumsum()
    is_closed = (order[keyframes] == keyframes).all() and (groups[order] == groups).all()
    if not (is_closed and times[0] >= 0 and np.diff(times[order]).all()):
        return None
    starts = [0]
    for keyframe in keyframes.tolist():
        starts += [keyframe] * (keyframe - starts[-1] >= FEWEST_FRAMES)
    context = stream.codec_context
    return Layout(
        times[order],
        durations[order],
        keyframes,
        np.array([*starts, len(rows)]),
        Fraction(stream.time_base),
        (context.width, context.height),
        context.codec.canonical_name,
        len(rows) < 3 or bool(np.ptp(np.diff(times[order])) <= 1),
    )


def is_sound(container: Any, layout: Layout, stretch: int) -> bool:
    """Return whether a stretch decodes on its own, to the frames that the layout promises."""
    numbers = layout.numbers_in(stretch)
    expected = [(time, False, layout.size) for time in layout.times[numbers].tolist()]
    with suppress(Exception):
        frames = _frames_from(container, layout, numbers.start, numbers.stop)
        return expected == [(e.pts, e.is_corrupt, (e.width, e.height)) for e in frames]
    return False


def decode(container: Any, layout: Layout, numbers: Sequence[int]) -> Iterator[Any]:
    """Yield PyAV's frames with these rising numbers, which are in one stretch."""
    wanted, first = set(layout.times[list(numbers)].tolist()), numbers[0]
    start, stop = first - layout.distance(first), layout.numbers_in(layout.stretch_of(first)).stop
    may_skip = wanted if layout.codec == "h264" else None
    for frame in _frames_from(container, layout, start, stop, may_skip):
        if frame.pts in wanted:
            wanted.remove(frame.pts)
            yield frame
            if not wanted:
                return


def _frames_from(
    container: Any, layout: Layout, start: int, stop: int, wanted: set[int] | None = None
) -> Iterator[Any]:
    """Decode from keyframe `start`. Skip the frames that are not wanted, if none refers to them."""
    stream, first = container.streams.video[0], int(layout.times[start])
    container.seek(first, stream=stream)
    packets = (each for each in container.demux(stream) if each.size and each.pts >= first)
    context = stream.codec_context
    for packet in chain(
        (each for _, each in zip(range(start, stop), packets, strict=False)), [None]
    ):
        is_needed = wanted is None or packet is None or packet.pts in wanted
        context.skip_frame = "DEFAULT" if is_needed else "NONREF"
        for frame in context.decode(packet):
            frame.time_base = stream.time_base
            yield frame
