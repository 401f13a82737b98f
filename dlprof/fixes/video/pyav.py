"""Serves PyAV's containers and frames, whose native classes can only be imitated.

Anything but seeking, decoding the video and asking for plain facts opens the real container, which
first catches up with what was done so far.
"""

import functools
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from types import FrameType
from typing import Any

from dlprof.fixes.calls import hooking
from dlprof.fixes.video import stretches
from dlprof.fixes.video.clips import STAND_INS, Clip, Lender, active
from dlprof.fixes.video.forms import FRAME
from dlprof.fixes.video.frames import LOOKAHEAD, unseen
from dlprof.fixes.video.steps import step_of
from dlprof.fixes.video.stretches import Layout
from dlprof.fixes.video.videos import Decoder, Video
from dlprof.instrument.core.hooks import Call, around

OF_CONTAINERS = ("duration", "start_time", "bit_rate", "size")
OF_CODECS = ("width", "height", "pix_fmt", "name")
OF_STREAMS = (
    *("index", "type", "frames", "duration", "start_time", "time_base"),
    *("average_rate", "base_rate", "guessed_rate", *OF_CODECS),
)
THREADING = ("thread_type", "thread_count")  # which leave the pixels as they are
CONVERSIONS = ("to_ndarray", "to_image", "to_rgb", "reformat")
IMITATIONS = re.compile(r"\b_(Imitation|Container|Frame)\b")
PASSED_ON = "the dataset gave one of PyAV's objects to native code"
MIXED = "the dataset sorts the packets of several streams"
READS_DTS = "the dataset reads a frame's dts, which depends on how it was decoded"
RESUMED = "the dataset went on with frames from before a seek"


class PyAv(Decoder):
    name, threads_option, usual_threads = "av", "threads", 0
    by_hand = '(frame.to_ndarray(format="rgb24") for frame in av.open(path).decode(video=0))'

    def hook(self) -> None:
        hooking.route("av:open", _open, is_everywhere=False)

    def open(self, file: Any, options: dict[str, Any]) -> Any:
        return stretches.open_container(file, threads=options["threads"])

    def close(self, reader: Any) -> None:
        stretches.close_container(reader)

    def attributes(self, video: Video) -> dict[str, Any]:
        with sys.modules["av"].open(video.file.for_a_reader(), **video.options) as container:
            stream = container.streams.video[0]
            return {
                "container": {name: getattr(container, name) for name in OF_CONTAINERS},
                "streams": {} if container.streams.audio else {"audio": ()},
                "stream": {name: getattr(stream, name) for name in OF_STREAMS},
                "codec": {name: getattr(stream.codec_context, name) for name in OF_CODECS},
            }

    def frames(self, reader: Any, layout: Layout, numbers: Sequence[int]) -> Iterator[Any]:
        return stretches.decode(reader, layout, numbers)


DECODER = PyAv()


@around
def _open(proceed: Call, /, *args: Any, **kwargs: Any) -> Any:
    options = {name: each for name, each in kwargs.items() if name.startswith("metadata_")}
    others = [*args[1:], *(each for name, each in kwargs.items() if name not in options)]
    lender, found = active.get(), None
    is_served = (
        args
        and not isinstance(args[0], bytes)
        and others in ([], ["r"])
        and lender
        and lender.wants(DECODER.name)
    )
    if is_served and lender and _watch(lender):
        found = lender.store.open(DECODER, args[0], options)
    if found:
        video, facts = found
        opening = unseen(lambda: proceed(video.file.in_place_of(args[0]), *args[1:], **kwargs))
        return _Container(_Playback(video, facts, opening))
    return proceed(*args, **kwargs)


def _watch(lender: Lender) -> bool:
    """Notice if native code refuses an imitation, since the dataset may swallow that error."""
    if sys.gettrace() is None:
        sys.settrace(_trace)
        frame: FrameType | None = sys._getframe()
        while frame:
            frame.f_trace, frame.f_trace_lines, frame = _trace, False, frame.f_back
        lender.undo.append(lambda: sys.settrace(None) if sys.gettrace() is _trace else None)
    return sys.gettrace() is _trace


def _trace(frame: FrameType, event: str, detail: Any) -> Any:
    frame.f_trace_lines = False
    refusal = (
        str(detail[1]) if event == "exception" and detail[0] in (TypeError, ValueError) else ""
    )
    if refusal and IMITATIONS.search(refusal) and (lender := active.get()):
        lender.spoil(PASSED_ON)
    return _trace


class _Imitation:
    """Has some facts about one of PyAV's objects, and turns to the real one for all else."""

    def __init__(
        self, kind: str, facts: Any, real: Callable[[], Any], on_set: Call | None = None
    ) -> None:
        vars(self).update(_kind=kind, _facts=facts, _real=real, _on_set=on_set)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return functools.reduce(getattr, self._kind.split("."), sys.modules["av"])

    def __getattr__(self, name: str) -> Any:
        if name in self._facts:
            return self._facts[name]
        found = getattr(self._real(), name)
        return functools.partial(_with_real_arguments, found) if callable(found) else found

    def __setattr__(self, name: str, value: Any) -> None:
        if not (self._on_set and name in THREADING and self._on_set(name, value)):
            self._facts.pop(name, None)
            setattr(self._real(), name, value)

    def __eq__(self, other: object) -> bool:
        return other is self or bool(self._real() == _real(other))

    def __hash__(self) -> int:
        return hash(self._real())

    def __repr__(self) -> str:
        return repr(self._real())

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self._real())

    def __iter__(self) -> Any:
        return iter(self._real())

    def __getitem__(self, index: Any) -> Any:
        return (
            self._facts[index]
            if type(index) is int and index in self._facts
            else self._real()[index]
        )


def _real(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_real, value))
    return value._real() if issubclass(type(value), _Imitation) else value


def _with_real_arguments(function: Call, /, *args: Any, **kwargs: Any) -> Any:
    return function(*_real(args), **{name: _real(each) for name, each in kwargs.items()})


class _Playback:
    """Follows where a container would be, until the real one takes over."""

    def __init__(self, video: Video, facts: dict[str, Any], opening: Callable[[], Any]) -> None:
        self.video, self.facts, self._opening = video, facts, opening
        self.container: Any = None
        self._settings: dict[str, Any] = {}
        self._seek: tuple[int, bool, bool] | None = None  # the offset, backward, and in the stream
        self._seeks = self._start = self._given = 0  # the last are frames since the latest seek
        self._is_drained = self._is_closed = False
        self._frames: Iterator[Any] = iter(())

    def real(self) -> Any:
        if self.container is None:
            self.container = container = self._opening()
            for name, value in self._settings.items():
                setattr(container.streams.video[0].codec_context, name, value)
            if self._seek:
                _seek(container, *self._seek)
            self._frames = container.decode(video=0)
            for _ in islice(self._frames, self._given + self._is_drained):
                pass
            if self._is_closed:
                container.close()
        return self.container

    def set(self, name: str, value: Any) -> bool:
        may_wait = self.container is None and not (self._given or self._seeks > 1)
        self._settings |= {name: value} if may_wait else {}
        return may_wait

    @property
    def is_imitated(self) -> bool:
        return self.container is None and not self._is_closed and active.get() is not None

    @unseen
    def seek(self, *seek: Any) -> bool:
        """Return whether the seek lands on a keyframe, from which frames can be served."""
        layout = self.video.layout
        with suppress(Exception), self.video.reader() as container:  # the real one will say why
            _seek(container, *seek)
            time = next(container.demux(video=0)).pts
            number = int(layout.times.searchsorted(time))
            if layout.times[number] == time and not layout.distance(number):
                self._seek, self._seeks, self._start = seek, self._seeks + 1, number
                self._given, self._is_drained = 0, False
                return True
        return False

    def frames(self) -> Iterator[Any]:
        seeks, layout, first, sound = self._seeks, self.video.layout, None, range(0)
        if self._given or self.container is not None:  # an earlier loop may have dropped some
            yield from self.real().decode(video=0)
            return
        while self.is_imitated and (lender := active.get()) and _watch(lender):
            if (number := self._start + self._given) == layout.length:
                self._is_drained = True
                return
            if not (first and first.lender is lender and number in sound):
                if not (first := lender.clip(self.video, [number])):
                    break
                reached = layout.stretch_of(min(number + LOOKAHEAD, layout.length - 1))
                stop = layout.numbers_in(reached).stop
                sound = range(number, stop if stop == layout.length else stop - LOOKAHEAD)
            self._given += 1
            yield _Frame(first, number)
            if self._seeks != seeks:
                raise lender.spoil(RESUMED)
        self.real()
        yield from self._frames

    def close(self) -> None:
        self._is_closed = True
        if self.container is not None:
            self.container.close()


def _seek(container: Any, offset: int, is_backward: bool, is_in_the_stream: bool) -> None:
    stream = container.streams.video[0] if is_in_the_stream else None
    container.seek(offset, backward=is_backward, stream=stream)


class _Container(_Imitation):
    def __init__(self, playback: _Playback) -> None:
        facts, real = playback.facts, playback.real

        def real_stream() -> Any:
            return real().streams.video[0]

        codec = _Imitation(
            "VideoCodecContext", facts["codec"], lambda: real_stream().codec_context, playback.set
        )
        own = facts["stream"] | {"codec_context": codec}
        stream = _Imitation("VideoStream", own, real_stream, playback.set)
        own = facts["streams"] | {"video": (stream,), facts["stream"]["index"]: stream}
        streams = _Imitation("container.streams.StreamContainer", own, lambda: real().streams)
        super().__init__(
            "container.InputContainer", facts["container"] | {"streams": streams}, real
        )
        vars(self).update(_playback=playback, _stream=stream)

    def seek(self, offset: Any, **options: Any) -> None:
        stream, usual = options.get("stream"), {"backward", "stream", "any_frame"}
        is_usual = type(offset) is int and options.keys() <= usual and not options.get("any_frame")
        is_usual &= (stream is None or stream is self._stream) and self._playback.is_imitated
        seek = offset, options.get("backward", True), stream is not None
        if not (is_usual and self._playback.seek(*seek)):
            _with_real_arguments(self._real().seek, offset, **options)

    def decode(self, *args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        is_the_stream = len(given) == 1 and given[0] is self._stream and "audio" not in kwargs
        if is_the_stream or (kwargs.keys() == {"video"} and list(map(repr, given)) == ["0"]):
            return self._playback.frames()
        return _with_real_arguments(self._real().decode, *args, **kwargs)

    def demux(self, *args: Any, **kwargs: Any) -> Any:
        is_one = len(args) + len(kwargs) == 1 and not isinstance((*args, None)[0], list | tuple)
        if not is_one and (lender := active.get()):  # `packet.stream is stream` would be false
            lender.spoil(MIXED)
        return _with_real_arguments(self._real().demux, *args, **kwargs)

    def close(self) -> None:
        self._playback.close()

    def __enter__(self) -> "_Container":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Frame(_Imitation):
    """Most are only passed over, so each of its parts is made when it is needed."""

    _kind, _on_set = "VideoFrame", None

    def __init__(self, like: Clip, number: int | None = None) -> None:
        """It is that clip's frame, or the one with this number after the same steps."""
        vars(self).update(_like=like, _number=like.recipe.numbers[0] if number is None else number)
        if number is None:
            vars(self)["_clip"] = like

    @functools.cached_property
    def _clip(self) -> Clip:
        like = self._like
        return Clip(like.lender, like.chain, like.recipe._replace(numbers=(self._number,)))

    @functools.cached_property
    def _real(self) -> Callable[[], Any]:
        return functools.cache(self._clip.real)

    @functools.cached_property
    def _facts(self) -> dict[str, Any]:
        layout, (height, width) = self._like.recipe.video.layout, self._like.recipe.form.shape
        time, base = layout.times.item(self._number), layout.time_base
        facts = {"pts": time, "time_base": base, "width": width, "height": height}
        return facts | {
            "time": float(time) * base.numerator / base.denominator,
            "is_corrupt": False,
        }

    def __getattr__(self, name: str) -> Any:
        if name in self._facts:
            return self._facts[name]
        if name == "dts":
            self._clip.lender.spoil(READS_DTS)
        if name in CONVERSIONS:
            return functools.partial(self._converted, name)
        return super().__getattr__(name)

    def _converted(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        step = step_of(name, getattr(self.__class__, name), args, kwargs)
        if result := step and self._clip.after(step):
            return result.value()
        return getattr(self._real(), name)(*args, **kwargs)


STAND_INS[FRAME] = _Frame
