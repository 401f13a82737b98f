"""Takes a batch apart into the fields of its samples, and checksums every byte of each."""

import datetime
import decimal
import enum
import hashlib
import uuid
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch

from dlprof.instrument.objects.batches import members
from dlprof.instrument.objects.walk import is_a
from dlprof.wire.recordings import Piece

MAX_DEPTH = 16
NUMBERS_AND_TEXT = (bool, int, float, complex, str)
# Types whose str() describes the whole value.
SPELLED_OUT = (
    type(None),
    range,
    slice,
    enum.Enum,
    PurePath,
    datetime.date,
    datetime.time,
    datetime.timedelta,
    decimal.Decimal,
    uuid.UUID,
    np.dtype,
    torch.dtype,
    torch.device,
)
# The types of tensor attributes that say what its numbers mean, such as the format of boxes.
TENSOR_ATTRIBUTES = (enum.Enum, str, tuple)
NAMED = (type, FunctionType, BuiltinFunctionType)


class Leaf(NamedTuple):
    type: str
    values: np.ndarray | None  # None if they cannot be read


def pieces_of(batch: Any, samples: int) -> Iterator[tuple[Piece, np.ndarray | None]]:
    for field, sample, leaf in _leaves(batch, "batch", samples, None, ()):
        values = leaf.values
        if values is None:
            yield Piece(field, sample, leaf.type, [], None, 0), None
        elif sample is None and values.shape[:1] == (samples,):
            for row in range(samples):
                yield _piece(field, row, leaf.type, values[row, ...])
        else:
            yield _piece(field, sample, leaf.type, values)


def _piece(field: str, sample: int | None, kind: str, values: np.ndarray) -> tuple[Piece, Any]:
    is_text = values.dtype.kind in "US"  # which NumPy pads to the longest beside it
    content = ascii(values.tolist()).encode() if is_text else values.tobytes()
    checksum = hashlib.sha256(content).hexdigest()[:24]
    return Piece(field, sample, kind, list(values.shape), checksum, len(content)), values


def _leaves(
    value: Any, field: str, samples: int, sample: int | None, outer: tuple[int, ...]
) -> Iterator[tuple[str, int | None, Leaf]]:
    """Yield each leaf with its field and sample. `outer` has the ids of enclosing containers."""
    if id(value) in outer:
        return
    if leaf := _as_leaf(value, is_in_a_sample=sample is not None):
        yield field, sample, leaf
        for name, meaning in vars(value).items() if isinstance(value, torch.Tensor) else ():
            if isinstance(meaning, TENSOR_ATTRIBUTES):
                yield from _leaves(repr(meaning), f"{field}.{name}", samples, sample, outer)
        return
    parts = _parts(value) if len(outer) < MAX_DEPTH else None
    outer = (*outer, id(value))
    if parts is None:
        yield field, sample, Leaf(type(value).__name__, None)
    elif not parts:
        yield field, sample, Leaf("empty", np.empty(0))
    elif sample is None and _has_a_part_for_each(value, list(parts.values()), samples):
        for nth, part in enumerate(parts.values()):
            yield from _leaves(part, f"{field}[:]", samples, nth, outer)
    else:
        for step, part in parts.items():
            yield from _leaves(part, field + step, samples, sample, outer)


def _as_leaf(value: Any, is_in_a_sample: bool) -> Leaf | None:
    if isinstance(value, torch.Tensor) and not value.is_nested:
        return Leaf(str(value.dtype), _as_array(value))
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        name = "str" if value.dtype.kind in "US" else str(value.dtype)
        return None if np.ma.isMaskedArray(value) else Leaf(f"numpy.{name}", np.asarray(value))
    if is_a(value, "Image") and hasattr(value, "getbands"):  # the script may have no Pillow
        colours = value.convert("RGBA") if value.mode == "P" else value
        return Leaf(f"PIL {value.mode}", np.asarray(colours))
    if isinstance(value, bytes | bytearray | memoryview):
        return Leaf("bytes", np.frombuffer(bytes(value), np.uint8))
    if isinstance(value, SPELLED_OUT):
        return Leaf(type(value).__name__, np.array(str(value)))
    if isinstance(value, NUMBERS_AND_TEXT):
        return Leaf(type(value).__name__, _plain_array(value))
    if isinstance(value, NAMED):
        return Leaf("name", np.array(value.__qualname__))
    is_a_sequence = is_in_a_sample and type(value) in (list, tuple)
    if is_a_sequence and set(map(type, value)) in ({int}, {float}):  # such as tokens
        return Leaf(f"list of {type(value[0]).__name__}", _plain_array(value))
    return None


def _plain_array(value: Any) -> np.ndarray:
    array = np.array(value)
    return array.astype(str) if array.dtype.hasobject else array  # integers beyond 64 bits


def _as_array(tensor: torch.Tensor) -> np.ndarray | None:
    """Copy a tensor to NumPy. A view would stop the tensor from ever being resized again."""
    if tensor.is_meta:
        return None
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    plain = tensor.as_subclass(torch.Tensor).detach().to("cpu", copy=True)
    if plain.is_quantized:
        plain = plain.dequantize()
    if plain.is_floating_point() and plain.element_size() < 4:  # NumPy lacks most of those
        plain = plain.float()
    return plain.numpy(force=True)


def _parts(value: Any) -> dict[str, Any] | None:
    """Return a container's parts, keyed by `.name` or `[key]`, or None if it is opaque."""
    if np.ma.isMaskedArray(value):
        return {".data": value.filled(0), ".mask": np.ma.getmaskarray(value)}
    if (plain := _as_plain_container(value)) is not None:
        return {f"[{key!r}]": part for key, part in members(plain) or ()}
    return {"": np.asarray(value)} if hasattr(type(value), "__array__") else _attributes(value)


def _as_plain_container(value: Any) -> dict[Any, Any] | list[Any] | None:
    """Read a container through its own methods, as the training loop would. A lazy one loads."""
    if isinstance(value, Mapping) or (hasattr(value, "columns") and hasattr(value, "items")):
        return dict(value.items())
    if hasattr(type(value), "to_pydict"):  # Arrow's tables
        return dict(value.to_pydict())
    if isinstance(value, torch.Tensor):
        return list(value.unbind())
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, np.ndarray):
        return list(np.atleast_1d(value))
    return list(value) if isinstance(value, list | tuple) else None


def _attributes(value: Any) -> dict[str, Any] | None:
    """Return the attributes that pickle would send, or None if it refuses, as for native state."""
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:
        return None
    padded: list[Any] = [*reduced, None, None, None]
    arguments, state, items, entries = padded[1:5]
    states = state if type(state) is tuple else (state,)  # a pair, where there are slots
    if not all(type(each) is dict or each is None for each in states):
        states = ({"state": state},)
    found = {f".{name}": part for each in states for name, part in (each or {}).items()}
    if any(each is not type(value) for each in arguments):
        found[".arguments"] = arguments
    if items or entries:
        found[".items"] = list(items or entries)
    return found or None


def _has_a_part_for_each(value: Any, parts: list[Any], samples: int) -> bool:
    """Return whether each part is a sample. Two fields of two samples each count as fields."""
    if not isinstance(value, list | tuple | np.ndarray | torch.Tensor) or len(parts) != samples:
        return False
    are_fields = all(_leading(part) == samples for part in parts)
    return not are_fields


def _leading(part: Any) -> int | None:
    if isinstance(part, Mapping):
        return _leading(next(iter(part.values()), None))
    if isinstance(part, list | tuple):
        return len(part)
    return len(part) if isinstance(part, torch.Tensor | np.ndarray) and part.ndim else None
