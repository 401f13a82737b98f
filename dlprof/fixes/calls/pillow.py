"""Caches what Pillow decodes, in any format, and the conversion and resize that follow.

On a hit, Pillow's own `load` still runs, with a decoder that does nothing. So the image gets all
the metadata that it would, and its file is closed as usual.
"""

import functools
import io
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

from PIL import Image, ImageFile

from dlprof.fixes.cache import codec
from dlprof.fixes.calls import THEN
from dlprof.fixes.calls.keys import Key, content_of
from dlprof.fixes.calls.serving import Call, CallStore, active
from dlprof.fixes.images.lazy import LazyImage
from dlprof.instrument.core.hooks import around, for_good, hook, on_every_subclass

LOAD, OPERATIONS = "PIL.Image.load", ("convert", "resize")
USUAL_FORMATS = ("JPEG", "MPO", "PNG", "WEBP", "AVIF", "TIFF")
SETTINGS = "PIL.ImageFile:LOAD_TRUNCATED_IMAGES"


class _ThisThread(threading.local):
    is_loading = False
    skips_decoding = False


_this_thread = _ThisThread()


class _Source(NamedTuple):
    call: Call
    make: Callable[[], Any]  # returns the native image
    keep: Callable[[Any], None] | None  # stores that, if only a stub is stored so far
    waiting: list[str]  # lazy results that may still be made from it, so it has to stay as it is


class _CachedImage(LazyImage):
    """The result of a cached call, which the next one may take without its pixels."""

    _source: _Source

    def decode(self) -> None:
        _, make, keep, waiting = self._source
        core = make()
        if keep:
            keep(core)
        self.im = core.copy() if waiting else core


@functools.cache
def _lazy_class(kind: type) -> type:
    return type(kind.__name__, (_CachedImage, kind), {"real_class": kind})


@functools.cache
def install_hooks() -> None:
    def hook_load(kind: type) -> None:
        if "load" in vars(kind) and not issubclass(kind, LazyImage):
            hook(kind, "load", _load, for_good)

    on_every_subclass(ImageFile.ImageFile, hook_load)
    hook(Image, "_getdecoder", _decoder, for_good)
    for name in OPERATIONS:
        hook(Image.Image, name, around(functools.partial(_operation, name)), for_good)


@around
def _decoder(proceed: Any, /, *args: Any) -> Any:
    if not _this_thread.skips_decoding:
        return proceed(*args)
    nothing = dict.fromkeys(("setimage", "setfd", "cleanup"), lambda *_: None)
    return SimpleNamespace(**nothing, pulls_fd=False, decode=lambda _: (-1, 0))


class _FrameDecoder:
    """Stands in for the decoder that WebP's and AVIF's images call themselves. It gives the pixels
    and then some times, which are kept."""

    def __init__(self, own: Any, times: Any) -> None:
        self._own, self.times = own, times

    def __getattr__(self, name: str) -> Any:
        def call(*args: Any) -> Any:
            if _this_thread.skips_decoding:
                return b"\0", *self.times
            answer = getattr(self._own, name)(*args)
            self.times = answer and answer[1:]
            return answer

        return call


def _is_encoded(image: Any) -> bool:
    """Return whether the image is one compressed frame that has not been loaded."""
    own = vars(image)
    if own.get("_im", own.get("im")) is not None or not own.get("fp"):
        return False
    is_compressed = "_decoder" in own or any(each[0] != "raw" for each in image.tile)
    return is_compressed and not getattr(image, "is_animated", False)


def _is_as_opened(image: Any) -> bool:
    """Return whether opening the file again gives this image, as it would not after `draft`."""
    return image.format in USUAL_FORMATS and not (image.palette or image.decoderconfig)


@around
def _load(proceed: Any, image: Any, /, *args: Any, **kwargs: Any) -> Any:
    store = active.get()
    if not (store and store.wants(LOAD)) or args or kwargs or _this_thread.is_loading:
        return proceed(image, *args, **kwargs)
    try:
        if not _is_encoded(image):
            raise codec.Unstorable
        content = content_of(image.fp)
    except codec.Unstorable:
        return proceed(image)
    form = image.mode, image.size, image.decoderconfig
    key = Key(content, repr((type(image).__name__, form, image.tile)), names_files=False)
    call = Call(LOAD, key, functools.partial(_run_load, proceed, image), SETTINGS)
    call.code, call.is_a_reader = "Image.open({}).copy()", True
    is_lazy = store.is_followed(LOAD) and image.mode in codec.PIXEL_BYTES and _is_as_opened(image)
    if (entry := store.find(call)) and (entry.frame or is_lazy):
        if not image.palette:
            image.im = Image.core.new(image.mode, (1, 1))
        _run_load(proceed, image, entry.facts, skips_decoding=True)
        if entry.frame:
            core = codec.core_of(image.mode, image.size, entry.frame.buffers[0])
            make: Any = lambda: core  # noqa: E731
        else:
            make = functools.partial(_decode_again, store, type(image), content)
        if image.palette:  # which Pillow has put into a native image of its own
            image.im.paste(core, (0, 0, *image.size))
        else:
            _finish(store, image, call, entry.facts, make, bool(entry.frame), is_lazy)
    else:
        times, is_plain = store.make(call)
        if is_plain and (image.mode, image.size) == form[:2]:
            _keep(store, image, call, times, is_lazy)
    call.run = bool  # which no longer holds the image
    return image.load()


def _run_load(proceed: Any, image: Any, times: Any = None, skips_decoding: bool = False) -> Any:
    """Load the image. Return its decoder's times, and whether its pixels are just the decoder's."""
    own, decoded, load_end = vars(image), [], image.load_end

    def note_and_end() -> None:
        decoded.append(image.im)
        load_end()

    own["load_end"] = note_and_end
    with ExitStack() as undo:
        undo.callback(own.pop, "load_end")
        undo.callback(vars(_this_thread).clear)
        if "_decoder" in own:
            undo.callback(own.update, _decoder=own["_decoder"])
            own["_decoder"] = _FrameDecoder(own["_decoder"], times)
        _this_thread.is_loading, _this_thread.skips_decoding = True, skips_decoding
        proceed(image)
        is_plain = len(decoded) == 1 and decoded[0] is image.im and not image.readonly
        return getattr(own.get("_decoder"), "times", None), is_plain


def _decode_again(store: CallStore, kind: type, content: bytes) -> Any:
    with store.inside(), kind(io.BytesIO(content)) as image:
        image.load()
        return image.im


def _keep(store: CallStore, image: Any, call: Call, facts: Any, is_lazy: bool) -> None:
    """Store an image that has just been made. If the next call may take it, a stub will do."""
    core, is_whole = image.im, not is_lazy or store.is_observing or call.suspect is not None
    if is_whole:
        _store_pixels(store, call, facts, core)
    elif store.may_store(call):
        store.store(call, facts, None)
    _finish(store, image, call, facts, lambda: core, is_whole, is_lazy)


def _store_pixels(store: CallStore, call: Call, facts: Any, core: Any) -> None:
    if store.may_store(call):
        store.store(call, facts, codec.Frame(b"", [codec.pixels_of(Image.Image()._new(core))]))


def _finish(
    store: CallStore, image: Any, call: Call, facts: Any, make: Any, is_whole: bool, is_lazy: bool
) -> None:
    """Give the image its pixels, now or when they are used."""
    if is_lazy:
        keep = None if is_whole else functools.partial(_store_pixels, store, call, facts)
        image.__class__ = _lazy_class(image.__class__)
        image._source = _Source(call, functools.cache(make), keep, [])
    elif (core := make()) is not vars(image).get("_im"):
        image.im = core


def _operation(name: str, proceed: Any, image: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (store := active.get()) and isinstance(image, ImageFile.ImageFile):
        image.load()  # as the operation would begin by doing
    if not (store and isinstance(image, _CachedImage)) or "transparency" in image.info:
        return proceed(image, *args, **kwargs)
    earlier, make, _, waiting = image._source
    chain, info = f"{earlier.chain}{THEN}PIL.Image.{name}", image.info
    with suppress(codec.Unstorable):
        key = Key((earlier.key.name, ImageFile.LOAD_TRUNCATED_IMAGES), (args, kwargs), False)
        if store.wants(chain):
            call = Call(chain, key, lambda: proceed(_image_of(make(), info), *args, **kwargs))
            if store.is_observing:
                given = [*map(_as_code, args), *(f"{k}={_as_code(v)}" for k, v in kwargs.items())]
                call.input_bytes = (
                    image.width * image.height * (4 if len(image.getbands()) > 1 else 1)
                )
                call.code = f"{{}}.{name}({', '.join(given)})"
            waiting += [chain] * store.is_followed(chain)
            return _result_of(store, call, info)
    return proceed(image, *args, **kwargs)


def _as_code(value: Any) -> str:
    return f"Image.Resampling.{value.name}" if isinstance(value, Image.Resampling) else repr(value)


def _image_of(core: Any, info: dict[Any, Any]) -> Any:
    image = Image.Image()._new(core)
    image.info = info.copy()
    return image


def _result_of(store: CallStore, call: Call, info: dict[Any, Any]) -> Any:
    is_lazy = store.is_followed(call.chain)
    if not ((entry := store.find(call)) and (entry.frame or is_lazy)):
        result = store.make(call)
        if result.info == info and not result.palette and result.mode in codec.PIXEL_BYTES:
            _keep(store, result, call, (result.mode, result.size), is_lazy)
        return result
    (mode, size), frame = entry

    def make() -> Any:
        if frame:
            return codec.core_of(mode, size, frame.buffers[0])
        with store.inside():
            return call.run().im

    result = _image_of(Image.core.new(mode, (1, 1)), info)
    result._size = size
    _finish(store, result, call, entry.facts, make, bool(frame), is_lazy)
    return result
