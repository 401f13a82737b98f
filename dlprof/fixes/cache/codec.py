"""Encodes values as bytes. Decoding calls only the builders here, whatever the bytes say.

A value is a frame: the sizes of its parts, a pickle, and the contents of its arrays. Each part is
aligned, so a large array can stay where it is, in a mapped entry.
"""

import dataclasses
import datetime
import enum
import functools
import io
import pickle
import struct
import sys
from collections import OrderedDict, UserDict
from collections.abc import Callable
from fractions import Fraction
from itertools import pairwise
from pathlib import PosixPath, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from PIL import Image

from dlprof.fixes.images import deferred
from dlprof.fixes.images.lazy import Box, CroppedLazily
from dlprof.fixes.images.lazy_jpeg import SMOOTH
from dlprof.fixes.layout import memory_order, packed_bytes, span

ALIGNMENT, INLINE_BYTES = 64, 4096
LARGE_BYTES = 1 << 20  # a smaller array is copied out of its entry, and so owns its memory
# By mode, the size of a pixel in Pillow's own layout. Such an image stays in its entry.
PIXEL_BYTES = {"L": 1, "P": 1, "I;16": 2} | dict.fromkeys(("RGB", "RGBA", "CMYK", "I", "F"), 4)


def shrink_factor(image: Image.Image, shortest_side: int) -> int:
    """Return by what factor to shrink `image`. Only RGB is shrunk, as a mask must stay exact."""
    return min(image.size) // shortest_side if image.mode == "RGB" else 1


def _small(source: Any, box: Box, info: Any) -> Image.Image:
    image: Any = Image.new("RGB", (0, 0))
    image._size, image.info = (box[2] - box[0], box[3] - box[1]), info.copy()
    image.__class__, image._source, image._box = _Small, source, box
    return image  # type: ignore[no-any-return]


class _Small(CroppedLazily):
    """An image that reports its full size to the transforms, but has a smaller copy's pixels.

    Random draws, boxes and masks are therefore computed as before.
    """

    _source: Any  # the copy, and how many times smaller it is

    def decode(self) -> None:
        self.im = self.resize(self.size, Image.Resampling.BILINEAR).im

    def resize(self, size: Any, resample: Any = None, *args: Any, **kwargs: Any) -> Image.Image:
        smoothing = Image.Resampling.BICUBIC if resample is None else resample
        if smoothing not in SMOOTH or args or kwargs:
            self.decode()
            return self.resize(size, smoothing, *args, **kwargs)
        copy, factor = self._source
        resized: Image.Image = copy.resize(size, smoothing, [edge / factor for edge in self._box])
        return resized

    def _is_current(self) -> bool:
        return True

    def _part(self, box: Box) -> Image.Image:
        return _small(self._source, box, self.info)


BUILDERS: dict[str, Callable[..., Any]] = {}


class Unstorable(Exception):
    """Raised when a sample cannot be cached. The message says what it holds, or why not."""


class Placeholder:
    """Stands for a value that is only known when the sample is read."""

    __slots__ = ("dlprof_place",)
    dlprof_place: Any


class Frame(NamedTuple):
    """An encoded value. Its buffers may be the value's own memory."""

    pickled: Any
    buffers: list[Any]

    def parts(self) -> list[Any]:
        """Return the bytes to be stored, in pieces."""
        parts = [self.pickled, *self.buffers]
        parts.insert(0, struct.pack(f"<{len(parts) + 1}Q", len(parts), *map(len, parts)))
        return [piece for each in parts for piece in (each, bytes(-len(each) % ALIGNMENT))]

    def decode(self, later: Callable[[Any], Any] | None = None) -> Any:
        """Return the value, on this frame's memory. `later` gives that of each placeholder."""
        unpickler = _Unpickler(io.BytesIO(self.pickled), buffers=self.buffers)
        unpickler.later = later
        return unpickler.load()


def frames_in(data: Any) -> list[Frame]:
    """Split stored bytes into their frames. Bytes that cannot be written to are copied."""
    rest, frames = memoryview(bytearray(data) if memoryview(data).readonly else data), []
    while rest:
        (count,) = struct.unpack_from("<Q", rest)
        parts = []
        for size in (8 * (count + 1), *struct.unpack_from(f"<{count}Q", rest, 8)):
            parts.append(rest[:size])
            rest = rest[size + -size % ALIGNMENT :]
        frames.append(Frame(parts[1], parts[2:]))
    return frames


def dumps(value: Any, shortest_side: int | None = None) -> bytes:
    return b"".join(encode(value, shortest_side).parts())


def checksum(value: Any) -> bytes:
    total = xxhash.xxh3_128()
    for part in encode(value, may_overlap=True).parts():
        total.update(part)
    return total.digest()


def loads(data: Any) -> Any:
    return frames_in(data)[0].decode()


def encode(
    value: Any,
    shortest_side: int | None = None,
    keeps_identity: bool = False,
    may_overlap: bool = False,
) -> Frame:
    """Encode `value`. Images shrink to `shortest_side` or more.

    Equal values give equal bytes, unless an object that comes twice is to be one object again.
    """
    file, buffers = io.BytesIO(), []

    def is_inline(buffer: pickle.PickleBuffer) -> bool:
        if len(buffer.raw()) >= INLINE_BYTES:
            buffers.append(buffer.raw())
        return len(buffer.raw()) < INLINE_BYTES

    pickler = _Pickler(file, protocol=5, buffer_callback=is_inline)
    pickler.fast, pickler.shortest_side, pickler.arrays = not keeps_identity, shortest_side, []
    try:
        pickler.dump(value)
    except (ValueError, RecursionError, RuntimeError, TypeError) as error:
        raise Unstorable(f"something that cannot be stored ({error})") from None
    spans = sorted(map(span, pickler.arrays))
    if not may_overlap and any(start < end for (_, end), (start, _) in pairwise(spans)):
        raise Unstorable("arrays that share their memory, which copies would not")
    return Frame(file.getvalue(), buffers)


class _Unpickler(pickle.Unpickler):
    later: Any

    def find_class(self, module: str, name: str) -> Any:
        if name in BUILDERS:
            return self.later if name == _later.__name__ else BUILDERS[name]
        raise pickle.UnpicklingError(f"{module}.{name} has no place in a sample")


class _Pickler(pickle.Pickler):
    shortest_side: int | None
    arrays: list[Any]

    def reducer_override(self, value: Any) -> Any:
        """Reduce `value` to a builder. Numbers, text, bytes and plain containers bypass this."""
        kind = type(value)
        if kind is type(loads) and BUILDERS.get(value.__name__) is value:
            return NotImplemented
        if issubclass(kind, Placeholder):
            return _later, (value.dlprof_place,)
        if deferred.is_deferred(value):
            pixels, table = value.dense()
            numbers = _text(table.values.dtype), table.values.numpy().tobytes(), len(table.values)
            return _pending, (pixels, numbers, (table.axis, _named(table.kind)))
        if kind is deferred.Pending:
            value, kind = value.computed(), type(value.computed())
        is_dense = kind is np.ndarray or (kind is torch.Tensor and value.layout is torch.strided)
        if is_dense and 0 not in value.shape:
            self.arrays.append(value)
        if issubclass(kind, torch.Tensor):
            return _of_tensor(value)
        if kind is np.ndarray and not value.dtype.hasobject and not value.dtype.names:
            order = memory_order(value.strides)
            packed = np.ascontiguousarray(value.transpose(order)).reshape(-1).view("u1")
            return _array, (
                _writable(packed),
                value.dtype.str,
                value.shape,
                order,
                value.flags["W"],
            )
        if issubclass(kind, np.generic) and not value.dtype.names:
            return _scalar, (np.array(value),)
        if issubclass(kind, np.dtype) and not value.names:
            return _plain, ("NumpyDtype", value.str)
        if issubclass(kind, Image.Image):
            return _of_image(value, self.shortest_side)
        if kind.__name__ == "DataFrame" and kind is _lookup(("pandas", "DataFrame")):
            columns = [_of_column(each) for _, each in value.items()]
            return _table_of, (columns, _of_index(value.columns), _of_index(value.index))
        if issubclass(kind, enum.Enum):
            return _member, (_named(kind), value.name)
        if issubclass(kind, tuple) and hasattr(kind, "_fields"):
            return _named_tuple, (_named(kind), tuple(value))
        if _is_a_record(kind) and hasattr(value, "__dict__"):
            return _record, (_named(kind), vars(value))
        if kind.__name__ in PLAIN and PLAIN[kind.__name__][0] is kind:
            return _plain, (kind.__name__, PLAIN[kind.__name__][1](value))
        raise Unstorable(f"a {kind.__name__}, which cannot be stored")


def _is_a_record(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) or issubclass(kind, UserDict)


def _text(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise pickle.UnpicklingError(f"{name} is no dtype")
    return dtype


# By name: the type, how to write it, and how to build it.
PLAIN: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "OrderedDict": (OrderedDict, dict, OrderedDict),
    "Size": (torch.Size, tuple, torch.Size),
    "dtype": (torch.dtype, _text, _dtype),
    "NumpyDtype": (np.dtype, str, np.dtype),
    "device": (torch.device, str, torch.device),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "Fraction": (Fraction, str, Fraction),
    "PosixPath": (PosixPath, str, PosixPath),
    "PurePosixPath": (PurePosixPath, str, PurePosixPath),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
}


def _of_tensor(value: torch.Tensor) -> Any:
    if value.requires_grad or not value.is_cpu or value.layout is not torch.strided:
        raise Unstorable("a tensor that is sparse, on a device, or has a gradient")
    if type(value) is not torch.Tensor:
        return _special_tensor, (value.as_subclass(torch.Tensor), _named(type(value)), vars(value))
    if vars(value) or value.is_quantized:
        raise Unstorable("a tensor that is quantised, or has attributes")
    data, order = _writable(packed_bytes(value)), memory_order(value.stride())
    return _tensor, (data, _text(value.dtype), tuple(value.shape), order)


def _of_column(column: Any) -> tuple[Any, str]:
    dtype = column.dtype
    if isinstance(dtype, np.dtype) and not dtype.hasobject:
        return np.array(column), dtype.str
    if str(dtype) not in ("object", "str"):
        raise Unstorable(f"a column of {dtype}")
    return column.tolist(), str(dtype)


def _of_index(index: Any) -> tuple[Any, ...]:
    if type(index).__name__ == "RangeIndex":
        return index.name, (index.start, index.stop, index.step), None
    if type(index).__name__ != "Index":
        raise Unstorable(f"a {type(index).__name__}")
    return index.name, *_of_column(index)


def _of_image(image: Image.Image, shortest_side: int | None) -> Any:
    if getattr(image, "n_frames", 1) > 1:
        raise Unstorable("an image of several frames")
    image.load()
    if shortest_side and (factor := shrink_factor(image, shortest_side)) > 1:
        return _small_copy, (image.reduce(factor), image.size, factor)
    palette = image.palette and (image.palette.mode, image.getpalette(image.palette.mode))
    origin = {"format": image.format, "filename": getattr(image, "filename", "")}
    origin = {name: str(value) for name, value in origin.items() if value}
    data = pickle.PickleBuffer(pixels_of(image))
    return _image, (image.mode, image.size, data, palette, image.info, origin)


def pixels_of(image: Image.Image) -> Any:
    """Return a writable copy of a loaded image's pixels. `tobytes` would copy them three times."""
    if not (image.mode in PIXEL_BYTES and all(image.size)):
        return bytearray(image.tobytes())
    pixels = np.empty(PIXEL_BYTES[image.mode] * image.width * image.height, np.uint8).data
    core_of(image.mode, image.size, pixels).paste(image.im, (0, 0, *image.size))
    return pixels


def core_of(mode: str, size: tuple[int, int], pixels: Any) -> Any:
    """Return Pillow's native image of `pixels_of`'s result, which must be writable."""
    if mode in PIXEL_BYTES and all(size):
        return Image.core.map_buffer(pixels, size, "raw", 0, (mode, 0, 1))
    return Image.frombytes(mode, size, bytes(pixels)).im


def _writable(data: np.ndarray) -> Any:
    """Wrap `data` so that it is unpickled as memory that can be written to."""
    return (
        pickle.PickleBuffer(data.data)
        if data.flags.writeable and data.size
        else bytearray(data.data)
    )


def _named(kind: type) -> tuple[str, str]:
    name = "__main__" if kind.__module__ == "__mp_main__" else kind.__module__, kind.__qualname__
    if _lookup(name) is not kind:
        raise Unstorable(f"a {kind.__name__}, whose class is defined inside a function")
    return name


def _lookup(name: tuple[str, str]) -> Any:
    """Return the object with this module and qualified name, or None. It imports nothing."""
    found: Any = sys.modules.get(name[0])
    for part in name[1].split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def _class(name: tuple[str, str], base: type) -> Any:
    if not (isinstance(kind := _lookup(name), type) and issubclass(kind, base)):
        raise pickle.UnpicklingError(f"{name} is no {base.__name__}")
    return kind


def _builder(function: Callable[..., Any]) -> Callable[..., Any]:
    BUILDERS[function.__name__] = function
    return function


@_builder
def _later(place: Any) -> Any:
    """Mark a placeholder. Only the name is used: `_Unpickler` calls `later` instead."""


@_builder
def _tensor(data: Any, dtype: str, shape: tuple[int, ...], order: list[int]) -> torch.Tensor:
    if not len(data):
        return torch.empty(shape, dtype=_dtype(dtype))
    packed = torch.frombuffer(data, dtype=_dtype(dtype)).view([shape[e] for e in order])
    packed = packed.clone() if len(data) < LARGE_BYTES else packed
    return packed if order == sorted(order) else packed.permute(np.argsort(order).tolist())


@_builder
def _special_tensor(plain: torch.Tensor, name: tuple[str, str], state: dict[str, Any]) -> Any:
    tensor = plain.as_subclass(_class(name, torch.Tensor))
    vars(tensor).update(state)
    return tensor


@_builder
def _pending(pixels: torch.Tensor, numbers: tuple[Any, ...], form: tuple[Any, ...]) -> Any:
    return deferred.restore_image(pixels, _table(numbers, form))


@functools.lru_cache(64)
def _table(numbers: tuple[Any, ...], form: tuple[Any, ...]) -> deferred.LookupTable:
    (dtype, data, channels), (axis, kind) = numbers, form
    values = torch.frombuffer(bytearray(data), dtype=_dtype(dtype)).view(channels, -1)
    return deferred.LookupTable(values, axis, _class(kind, torch.Tensor))


@_builder
def _array(data: Any, dtype: str, shape: Any, order: list[int], is_writable: bool) -> np.ndarray:
    array = np.frombuffer(data, dtype).reshape([shape[axis] for axis in order])
    array = array if order == sorted(order) else array.transpose(np.argsort(order).tolist())
    array = array.copy("K") if len(data) < LARGE_BYTES else array
    array.flags.writeable = is_writable
    return array


@_builder
def _scalar(array: np.ndarray) -> Any:
    return array[()]


@_builder
def _image(mode: str, size: Any, data: Any, palette: Any, info: Any, origin: Any) -> Image.Image:
    image = Image.Image()._new(core_of(mode, size, data))
    if palette:
        image.putpalette(palette[1], palette[0])
    image.info = info
    vars(image).update({name: origin[name] for name in ("format", "filename") if name in origin})
    return image


@_builder
def _table_of(columns: list[Any], names: Any, rows: Any) -> Any:
    pandas = sys.modules["pandas"]
    names, rows = (
        pandas.Index(values, dtype, name=name) if dtype else pandas.RangeIndex(*values, name=name)
        for name, values, dtype in (names, rows)
    )
    series = {
        nth: pandas.Series(values, dtype=dtype) for nth, (values, dtype) in enumerate(columns)
    }
    table = pandas.DataFrame(series, copy=False)
    table.columns, table.index = names, rows
    return table


@_builder
def _small_copy(image: Image.Image, size: tuple[int, int], factor: int) -> Image.Image:
    return _small((image, factor), (0, 0, *size), image.info)


@_builder
def _member(name: tuple[str, str], member: str) -> Any:
    return _class(name, enum.Enum).__members__[member]


@_builder
def _named_tuple(name: tuple[str, str], values: tuple[Any, ...]) -> Any:
    return tuple.__new__(_class(name, tuple), values)


@_builder
def _record(name: tuple[str, str], state: dict[str, Any]) -> Any:
    if not _is_a_record(kind := _class(name, object)):
        raise pickle.UnpicklingError(f"{name} is no record")
    record = object.__new__(kind)
    vars(record).update(state)
    return record


@_builder
def _plain(name: str, value: Any) -> Any:
    return PLAIN[name][2](value)
