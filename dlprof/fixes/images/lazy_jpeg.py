"""Pillow images that are decoded only when their pixels are needed, and resized quickly.

By then it is known which part is wanted, and at what size. Until then they have their full size and
metadata, so any transform draws the same numbers and computes the same boxes.
"""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from torch.nn.functional import interpolate

from dlprof.fixes.base import Read
from dlprof.fixes.images.lazy import Box, CroppedLazily
from dlprof.instrument.core.hooks import for_good, hook
from dlprof.instrument.core.stages import stage
from dlprof.instrument.objects.generators import RandomStates


def cropped(image: Image.Image, box: Box) -> torch.Tensor:
    """Return part of an RGB image, in one copy where crop() and tobytes() make three.

    The result has four channels, as Pillow stores it and as torch's kernel takes it.
    """
    left, top, right, bottom = box
    pixels = np.empty((bottom - top, right - left, 4), np.uint8)
    canvas = Image.frombuffer("RGBX", (right - left, bottom - top), pixels, "raw", "RGBX", 0, 1)
    canvas.im.paste(image.im, (-left, -top, image.width - left, image.height - top))
    return torch.from_numpy(pixels).permute(2, 0, 1)


def resized(pixels: torch.Tensor, size: tuple[int, int], mode: str = "bilinear") -> torch.Tensor:
    """Resize to (height, width). With a batch's strides, the result is not rearranged."""
    batch = pixels.permute(1, 2, 0)[None].permute(0, 3, 1, 2)
    return interpolate(batch, size, mode=mode, antialias=True)[0]


def as_image(pixels: torch.Tensor) -> Image.Image:
    rows = pixels.permute(1, 2, 0).contiguous().numpy()
    return decoded((rows.shape[1], rows.shape[0]), rows, "raw", "RGBX")


def decoded(size: tuple[int, int], data: Any, decoder: str, arguments: Any) -> Image.Image:
    """Decode `data` like `Image.frombytes`, but without first painting the image black."""
    image = Image.new("RGB", size, None)
    image.frombytes(data, decoder, arguments)
    return image


END_OF_IMAGE, BASELINE_FRAME, SCAN = b"\xff\xd9", 0xC0, 0xDA
# A row's colours are interpolated from the next, so this much more is decoded.
MARGIN = 4
KERNELS = {Image.Resampling.BILINEAR: "bilinear", Image.Resampling.BICUBIC: "bicubic"}
SMOOTH = (*KERNELS, Image.Resampling.LANCZOS)


class _ThisThread(threading.local):
    deferral: "Deferral | None" = None
    is_reading = False


_this_thread = _ThisThread()


class Deferral:
    """Makes this thread's JPEGs lazy within the block. On exit, checks that each one decodes."""

    def __init__(self, may_reduce: bool) -> None:
        self.may_reduce = may_reduce
        self.images: list[weakref.ref[Image.Image]] = []
        self.unread: dict[int, _Source] = {}
        self.has_failed = False
        self.crops = 0
        self.scales: list[int] = []

    def __enter__(self) -> "Deferral":
        hook(JpegImageFile, "load", _load_hook, for_good)
        _this_thread.deferral = self
        return self

    def __exit__(self, *_: object) -> None:
        _this_thread.deferral = None
        for image in (each() for each in self.images):
            if isinstance(image, _LazyJpeg) and id(image._source) in self.unread:
                with suppress(OSError):
                    image.decode()
        for source in list(self.unread.values()):  # it was loaded to see whether that fails
            with suppress(OSError):
                source.decoded(source.size[1], scale=8)


def with_lazy_jpegs(read: Read, dataset: Any, may_reduce: bool) -> Read:
    generators = RandomStates([dataset])

    def read_lazily(indices: Any) -> Any:
        if _this_thread.is_reading:  # two fixes have asked for it, and the later one counts
            return read(indices)
        _this_thread.is_reading = True
        try:
            return _read_or_read_again(read, indices, Deferral(may_reduce), generators)
        finally:
            _this_thread.is_reading = False

    return read_lazily


def _read_or_read_again(
    read: Read, indices: Any, deferral: Deferral, generators: RandomStates
) -> Any:
    """Read a batch lazily. If a file is damaged, read it again eagerly, with the same draws.

    A lazy image fails later than a plain one, perhaps outside the user's `try`.
    """
    mark = generators.mark()
    try:
        with deferral:
            samples = read(indices)
    except Exception:
        if not deferral.has_failed:
            raise
    if not deferral.has_failed:
        return samples
    generators.rewind(mark)
    return read(indices)


class _Source(NamedTuple):
    data: bytes
    size: tuple[int, int]
    modes: tuple[str, ...]  # for Pillow's decoder
    deferral: Deferral

    def decoded(self, rows: int, scale: int = 1) -> Image.Image:
        """Decode at least the top `rows`, by lowering the height in the header."""
        data, (width, height) = self.data, self.size
        self.deferral.unread.pop(id(self), None)
        rows += MARGIN * scale
        if rows < height and (at := _height_offset(data)):
            whole = memoryview(data)
            data, height = b"".join((whole[:at], rows.to_bytes(2, "big"), whole[at + 2 :])), rows
        size = -(-width // scale), -(-height // scale)
        try:
            with stage("decode"):
                return decoded(size, data, "jpeg", (*self.modes, scale, 0))
        except (OSError, ValueError) as error:
            self.deferral.has_failed = True
            raise OSError(f"broken JPEG: {error}") from None


def _height_offset(data: bytes) -> int | None:
    """Return where the header has the height, or None if progressive scans cover all the rows."""
    at = 2
    while at + 4 < len(data) and data[at] == 0xFF and data[at + 1] not in (SCAN, 0xFF):
        if data[at + 1] == BASELINE_FRAME:
            return at + 5
        at += 2 + int.from_bytes(data[at + 2 : at + 4], "big")
    return None


def _inherited_load(image: Any) -> Any:
    """Call the inherited `load`, looked up at each call since the probes may hook it later."""
    return super(JpegImageFile, image).load()


def _load_hook(present: Callable[[Any], Any]) -> Callable[[Any], Any]:
    pillows_load = present if "load" in vars(JpegImageFile) else _inherited_load

    def load(self: Any) -> Any:
        deferral = _this_thread.deferral
        is_usual = type(self) is JpegImageFile and self.mode == "RGB" and len(self.tile) == 1
        if not (deferral and is_usual and self.fp) or self.decoderconfig:
            return pillows_load(self)
        self.fp.seek(0)
        if not (data := self.fp.read()).endswith(END_OF_IMAGE):  # it may have been cut short
            return pillows_load(self)
        source = _Source(data, self.size, tuple(self.tile[0][3]), deferral)
        deferral.unread[id(source)] = source
        if self._exclusive_fp:
            self.fp.close()
        self.fp, self.tile, self.readonly = None, [], 0
        return _make_lazy(self, _LazyFile, source, (0, 0, *source.size)).load()

    return load


def _make_lazy(image: Any, kind: type, source: _Source, box: Box) -> Any:
    image.__class__, image._source, image._box = kind, source, box
    source.deferral.images.append(weakref.ref(image))
    return image


class _LazyJpeg(CroppedLazily):
    _source: _Source

    def decode(self) -> None:
        source, box = self._source, self._box
        image = source.decoded(box[3])
        source.deferral.crops += box[3] < source.size[1]
        self.im = (image if box == (0, 0, *image.size) else image.crop(box)).im

    def resize(self, size: Any, resample: Any = None, *args: Any, **kwargs: Any) -> Image.Image:
        smoothing = Image.Resampling.BICUBIC if resample is None else resample
        is_simple = smoothing in SMOOTH and not (args or kwargs) and tuple(size) != self.size
        may_reduce = self._is_current() and self._source.deferral.may_reduce
        if not (may_reduce and is_simple and min(size) > 0):
            self.decode()
            return self.resize(size, smoothing, *args, **kwargs)
        source, box, (width, height) = self._source, self._box, size
        room = min(self.width / width, self.height / height)
        scale = next((each for each in (8, 4, 2) if each <= room), 1)
        image = source.decoded(box[3], scale)
        source.deferral.scales.append(scale)
        if scale == 1 and smoothing in KERNELS:
            part = cropped(image, box)
            result = as_image(resized(part, (height, width), KERNELS[smoothing]))
        else:  # the box now ends inside pixels, which only Pillow allows
            edges: Any = tuple(edge / scale for edge in box)
            result = image.resize((width, height), smoothing, edges)
        result.info = self.info.copy()
        return result

    def _is_current(self) -> bool:
        """Return whether its batch is still being read. If not, it may be cached: decode once."""
        return self._source.deferral is _this_thread.deferral

    def _part(self, box: Box) -> Image.Image:
        image: Any = Image.new("RGB", (0, 0))
        image._size, image.info = (box[2] - box[0], box[3] - box[1]), self.info.copy()
        return _make_lazy(image, _LazyJpeg, self._source, box)  # type: ignore[no-any-return]


class _LazyFile(_LazyJpeg, JpegImageFile):
    real_class = JpegImageFile
