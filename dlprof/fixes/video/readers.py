"""Serves decord's, torchcodec's and dlprof's own readers, which open only if they have to."""

import inspect
import io
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, cast

import numpy as np
import torch

from dlprof.fixes.calls import hooking
from dlprof.fixes.video.clips import Clip, active
from dlprof.fixes.video.frames import unseen
from dlprof.fixes.video.stretches import Layout
from dlprof.fixes.video.videos import Decoder, File, Video
from dlprof.instrument.core.hooks import Call, around
from dlprof.instrument.core.side_table import SideTable

SCALARS = (str, int, float, bool, type(None), torch.dtype)


@dataclass
class _Served:
    """What is known of one of the script's readers."""

    video: Video
    open: Callable[[Any], None] | None  # until it has been opened
    skipped: Callable[[Any], object] | None = None  # the latest call that would have moved it


_served: SideTable[_Served] = SideTable()
_orphans: SideTable[tuple[File, dict[str, Any]]] = SideTable()


class _ReaderClass(Decoder):
    """A library whose reader is a class of Python's. `__init__` takes the file first."""

    path: str  # module:class
    reading: tuple[str, ...]  # the methods that `serve` is asked for
    moving: tuple[str, ...] = ()  # the others that use or change its position
    closing: str | None = None
    takes: Any = object  # as its file
    adopts = False  # readers that were opened before any frames were served, as in the survey

    def options(self, given: dict[str, Any]) -> dict[str, Any] | None:
        """Return the reader's arguments, or None if its frames may depend on more than those."""
        return given if all(type(each) in SCALARS for each in given.values()) else None

    def serve(self, method: str, video: Video, *args: Any, **kwargs: Any) -> Any:
        """Return the result of a call, or None if the reader itself has to make it."""
        raise NotImplementedError

    def open(self, file: Any, options: dict[str, Any]) -> Any:
        return self.kind(file, **options)

    @property
    def kind(self) -> Any:
        module, _, name = self.path.partition(":")
        return getattr(sys.modules[module], name)

    def hook(self) -> None:
        if hooking.find(self.path) and "__getattr__" not in vars(self.kind):
            self.kind.__getattr__ = _attribute_once_open
            hooking.route(f"{self.path}.__init__", around(self._opening))
            hooking.route(f"{self.path}.{self.closing}", _closing)
            for method in (*self.reading, *self.moving):
                hooking.route(f"{self.path}.{method}", around(partial(self._reading, method)))

    def _opening(self, proceed: Call, reader: Any, /, *args: Any, **kwargs: Any) -> None:
        lender, options, found = active.get(), None, None
        is_wanted = lender.wants(self.name) if lender else self.adopts
        if not (_served.pop(id(reader), None) or _replaces(reader)) and is_wanted:
            with suppress(TypeError, ValueError):  # it will say what is wrong with its arguments
                _, (_, given), *others = (
                    _signature(proceed).bind(reader, *args, **kwargs).arguments.items()
                )
                args, kwargs = (given := self.file_in(given),), dict(others)
                options = self.options(dict(others)) if isinstance(given, self.takes) else None
        if options is not None and lender:
            found = lender.store.open(self, given, options)
        elif options is not None:
            with suppress(OSError):
                _orphans.put(reader, (File.of(given), options))
        if not found:
            return proceed(reader, *args, **kwargs)  # type: ignore[no-any-return]
        video, attributes = found
        vars(reader).update(attributes)
        opening = unseen(lambda own: proceed(own, video.file.in_place_of(given), **kwargs))
        _served.put(reader, _Served(video, opening))

    def _adopt(self, reader: Any) -> None:
        lender = active.get()
        if lender and id(reader) in _orphans and lender.wants(self.name):
            found = lender.store.open(self, *_orphans.pop(id(reader)))
            if found:
                _served.put(reader, _Served(found[0], None))

    def file_in(self, given: Any) -> Any:
        return given

    def _reading(
        self, method: str, proceed: Call, reader: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        self._adopt(reader)
        if not (served := _served.get(id(reader))):
            return proceed(reader, *args, **kwargs)
        result = None
        if method in self.reading and active.get():
            with suppress(TypeError, ValueError, IndexError, OverflowError):  # it will say why
                result = self.serve(method, served.video, *args, **kwargs)
        if result is not None or self.is_a_rewind(method, args):
            args = tuple(each.copy() if type(each) in (list, np.ndarray) else each for each in args)
            served.skipped = lambda own: proceed(own, *args, **kwargs)
            return result
        token = active.set(None)  # since it may call its other methods
        try:
            _open(reader, served)
            skipped, served.skipped = served.skipped, None
            if skipped:
                skipped(reader)
            return proceed(reader, *args, **kwargs)
        finally:
            active.reset(token)

    def is_a_rewind(self, method: str, args: tuple[Any, ...]) -> bool:
        return False


_signature = cache(inspect.signature)


def _replaces(reader: Any) -> bool:
    """Return whether a subclass has its own version of something that the stand-in relies on."""
    return type(reader).__getattr__ is not _attribute_once_open


def _open(reader: Any, served: _Served) -> None:
    opening, served.open = served.open, None
    if opening:
        opening(reader)


def _attribute_once_open(reader: Any, name: str) -> Any:
    if (served := _served.get(id(reader))) and not name.startswith("__"):
        _open(reader, served)
    return object.__getattribute__(reader, name)


@around
def _closing(proceed: Call, reader: Any, /) -> None:
    if not (_served and (served := _served.get(id(reader))) and served.open):
        proceed(reader)


def _clip(video: Video, numbers: Any) -> Clip | None:
    """Return the frames with these numbers, of which negative ones count from the end."""
    wanted, length = (
        np.array(numbers.tolist() if torch.is_tensor(numbers) else numbers),
        video.layout.length,
    )
    if wanted.ndim != 1 or wanted.dtype.kind not in "iu" or not (lender := active.get()):
        return None
    is_valid = -length <= int(wanted.min()) and int(wanted.max()) < length
    return lender.clip(video, (wanted.astype(np.int64) % length).tolist()) if is_valid else None


class Decord(_ReaderClass):
    name, path, closing = "decord", "decord.video_reader:VideoReader", "__del__"
    threads_option, usual_threads = "num_threads", 0
    takes = str | io.BytesIO
    reading = ("get_batch", "__getitem__")
    moving = ("next", "seek", "seek_accurate", "skip_frames")
    by_hand = "(frame.asnumpy() for frame in decord.VideoReader(path, num_threads=1))"

    def hook(self) -> None:
        super().hook()
        hooking.route(f"{self.path}.get_frame_timestamp", _without_a_handle)

    def file_in(self, given: Any) -> Any:
        return io.BytesIO(given.read()) if hasattr(given, "read") else given  # as it would

    def options(self, given: dict[str, Any]) -> dict[str, Any] | None:
        is_on_the_cpu = getattr(given.pop("ctx", self.kind), "device_type", 1) == 1
        return super().options(given) if is_on_the_cpu else None

    def attributes(self, video: Video) -> dict[str, Any] | None:
        with video.reader() as reader:
            keyframes, _, _ = (
                reader.get_key_indices(),
                reader.get_avg_fps(),
                reader.get_frame_timestamp(0),
            )
            is_alike = (
                keyframes == video.layout.keyframes.tolist() and len(reader) == video.layout.length
            )
            return {k: v for k, v in vars(reader).items() if k != "_handle"} if is_alike else None

    def frames(self, reader: Any, layout: Layout, numbers: Sequence[int]) -> Iterator[Any]:
        for number in numbers:
            with sys.modules["decord.bridge"].use_torch():  # which spares a copy
                frame = reader.get_batch([number])
            yield frame.numpy()
        reader.seek(0)  # or it would go on decoding, and keeping, the rest of the video

    def is_a_rewind(self, method: str, args: tuple[Any, ...]) -> bool:
        return method == "seek" and args == (0,)

    def serve(self, method: str, video: Video, *args: Any, **kwargs: Any) -> Any:
        (index,), bridges = (*args, *kwargs.values()), sys.modules["decord.bridge"]
        is_one = method == "__getitem__" and not isinstance(index, slice)
        if method == "__getitem__":
            index = [operator.index(index)] if is_one else range(video.layout.length)[index]
        bridge = getattr(bridges._CURRENT_BRIDGE, "type", bridges._GLOBAL_BRIDGE_TYPE)
        if bridge not in ("native", "torch") or not (clip := _clip(video, index)):
            return None

        def as_numpy() -> Any:
            frames = Clip(clip.lender, clip.chain, clip.recipe).value()
            return frames[0] if is_one else frames

        if bridge == "torch":
            return torch.from_numpy(as_numpy())
        return _native_array()(as_numpy, clip.recipe.form.shape_for(len(index))[is_one:])


@around
def _without_a_handle(proceed: Call, reader: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a method that only asks whether the reader is open."""
    is_unopened = (served := _served.get(id(reader))) and served.open
    if not is_unopened or slice in map(type, (*args, *kwargs.values())):
        return proceed(reader, *args, **kwargs)
    reader._handle = True
    try:
        return proceed(reader, *args, **kwargs)
    finally:
        del reader._handle


@cache
def _native_array() -> Any:
    arrays: Any = sys.modules["decord.ndarray"]

    class NDArray(arrays.NDArray):  # type: ignore[misc]
        """decord's own array, which is made only if more than `asnumpy` is asked of it."""

        is_view, dtype, _real = True, "uint8", None

        def __init__(self, as_numpy: Callable[[], Any], shape: tuple[int, ...]) -> None:
            self._as_numpy, self._shape = as_numpy, shape

        @property
        def shape(self) -> tuple[int, ...]:
            return self._shape

        @property
        def handle(self) -> Any:
            self._real = self._real or arrays.array(self._as_numpy().copy())
            return self._real.handle

        def asnumpy(self) -> Any:
            return self._real.asnumpy() if self._real else self._as_numpy()

        def to_dlpack(self) -> Any:
            return self.handle and cast(Any, self._real).to_dlpack()

    return NDArray


class Torchcodec(_ReaderClass):
    name, path = "torchcodec", "torchcodec.decoders._video_decoder:VideoDecoder"
    threads_option, usual_threads = "num_ffmpeg_threads", 1
    reading = (
        *("__getitem__", "get_frame_at", "get_frames_at", "get_frames_in_range"),
        *("get_frame_played_at", "get_frames_played_at", "get_frames_played_in_range"),
    )
    by_hand = "iter(VideoDecoder(path))"

    def options(self, given: dict[str, Any]) -> dict[str, Any] | None:
        steps = given.pop("transforms", None) or ()
        is_fixed = all(
            type(each).__module__.startswith("torchcodec.")
            and type(each).__name__ in ("Resize", "CenterCrop")
            for each in steps
        )
        is_on_the_cpu = str(given.pop("device", None) or torch.get_default_device()) == "cpu"
        if not (is_fixed and is_on_the_cpu and given.get("custom_frame_mappings") is None):
            return None
        named = tuple((type(each).__name__, tuple(each.size)) for each in steps)
        plain = super().options(given)
        return plain if plain is None or not named else plain | {"transforms": named}

    def open(self, file: Any, options: dict[str, Any]) -> Any:
        if named := options.get("transforms"):
            kinds = sys.modules["torchcodec.transforms"]
            options = options | {"transforms": [getattr(kinds, n)(size) for n, size in named]}
        return super().open(file, options)

    def attributes(self, video: Video) -> dict[str, Any] | None:
        with video.reader() as reader:
            is_counted = _is_exact(video) or video.layout.has_an_even_rate
            is_alike = is_counted and len(reader) == video.layout.length
            return {k: v for k, v in vars(reader).items() if k != "_decoder"} if is_alike else None

    def frames(self, reader: Any, layout: Layout, numbers: Sequence[int]) -> Iterator[Any]:
        for number in numbers:
            frame = reader.get_frames_at([number])
            told = float(frame.pts_seconds), float(frame.duration_seconds)
            known = tuple(map(float, _times(layout, [number])))[: 1 + layout.has_an_even_rate]
            if told[: len(known)] != known:
                raise ValueError("its frames are not at the times that its index gives")
            yield frame.data

    def serve(self, method: str, video: Video, *args: Any, **kwargs: Any) -> Any:
        if not (method == "__getitem__" or video.layout.has_an_even_rate):
            return None  # versions of FFmpeg differ on how long such frames last
        numbers = getattr(self, method.strip("_"))(video, *args, **kwargs)
        is_one = np.ndim(numbers) == 0
        if not (clip := _clip(video, [operator.index(numbers)] if is_one else numbers)):
            return None
        frames, kinds = clip.value()[0] if is_one else clip.value(), sys.modules["torchcodec"]
        if method == "__getitem__":
            return frames
        times = _times(video.layout, clip.recipe.numbers)
        return (
            kinds.Frame(frames, *map(float, times)) if is_one else kinds.FrameBatch(frames, *times)
        )

    # Each of these returns the numbers of the frames that the method of its name gives.

    def getitem(self, video: Video, key: Any) -> Any:
        if isinstance(key, slice):
            return self.get_frames_in_range(video, key.start, key.stop, key.step or 1)
        return self.get_frame_at(video, key)

    def get_frame_at(self, video: Video, index: Any) -> Any:
        return operator.index(index if isinstance(index, int | np.integer) else None)  # type: ignore[arg-type]

    def get_frames_at(self, video: Video, indices: Any) -> Any:
        return indices if isinstance(indices, list | torch.Tensor | np.ndarray) else []

    def get_frames_in_range(self, video: Video, start: Any, stop: Any, step: int = 1) -> Any:
        return range(video.layout.length)[start:stop:step] if step > 0 else []

    def get_frames_played_at(self, video: Video, seconds: Any) -> Any:
        return _shown_at(video, torch.as_tensor(seconds, dtype=torch.float64).tolist())

    def get_frame_played_at(self, video: Video, seconds: float) -> Any:
        # Its seek rounds to a tick, and may so pass the frame.
        number, rounded = _shown_at(video, [seconds, seconds + video.layout.time_base])
        return number if number == rounded else None

    def get_frames_played_in_range(
        self, video: Video, start_seconds: float, stop_seconds: float, fps: Any = None
    ) -> Any:
        if fps is not None or start_seconds >= stop_seconds:
            return []
        first, last = _shown_at(video, [start_seconds, np.nextafter(stop_seconds, -np.inf)])
        return range(first, last + 1)


def _is_exact(video: Video) -> bool:
    return bool(video.options.get("seek_mode", "exact") == "exact")


def _times(layout: Layout, numbers: Sequence[int]) -> list[torch.Tensor]:
    parts = layout.times[list(numbers)], layout.durations[list(numbers)]
    return [torch.from_numpy(layout.seconds(each)) for each in parts]


def _shown_at(video: Video, seconds: Any) -> list[int]:
    """Return the frames that are shown at these times. Raise ValueError unless that is plain."""
    layout = video.layout
    ends = layout.times + layout.durations
    starts, end = layout.seconds(layout.times), layout.seconds(ends[-1])
    has_no_gaps = np.array_equal(ends[:-1], layout.times[1:])
    if not (_is_exact(video) and has_no_gaps and all(starts[0] <= each < end for each in seconds)):
        raise ValueError
    return [int(each) - 1 for each in starts.searchsorted(seconds, "right")]


class OwnPyAv(_ReaderClass):
    """`dataset.decoder=pyav`. The other built-in readers are served through their libraries."""

    name, path, closing = "pyav", "dlprof.video.pyav_reader:PyAvReader", "close"
    threads_option, usual_threads = "threads", 1
    reading = ("read",)
    by_hand = '(frame.to_ndarray(format="rgb24") for frame in av.open(path).decode(video=0))'

    def options(self, given: dict[str, Any]) -> dict[str, Any]:
        return given

    def close(self, reader: Any) -> None:
        reader.close()

    def attributes(self, video: Video) -> dict[str, Any] | None:
        with video.reader() as reader:
            return {"_index": reader._index} if len(reader) == video.layout.length else None

    def frames(self, reader: Any, layout: Layout, numbers: Sequence[int]) -> Iterator[Any]:
        return (frame[None] for frame in reader.frames(list(numbers)))

    def serve(self, method: str, video: Video, *args: Any, **kwargs: Any) -> Any:
        return (clip := _clip(video, *args, *kwargs.values())) and clip.value()


READER_CLASSES = (Decord(), Torchcodec(), OwnPyAv())
