"""Reads and checks the header of a safetensors file, without importing torch."""

import json
import math
import os
from typing import Any, NamedTuple

from dlprof.errors import DataError
from dlprof.storage.locations import Location

LENGTH_BYTES = 8
MAX_HEADER_BYTES = 100_000_000  # the format's own limit

# Each type's name in torch, and its bits.
DTYPES = {
    "BOOL": ("bool", 8),
    "U8": ("uint8", 8),
    "I8": ("int8", 8),
    "U16": ("uint16", 16),
    "I16": ("int16", 16),
    "U32": ("uint32", 32),
    "I32": ("int32", 32),
    "U64": ("uint64", 64),
    "I64": ("int64", 64),
    "F4": ("float4_e2m1fn_x2", 4),
    "F6_E2M3": ("float6_e2m3fn", 6),
    "F6_E3M2": ("float6_e3m2fn", 6),
    "F8_E4M3": ("float8_e4m3fn", 8),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 8),
    "F8_E5M2": ("float8_e5m2", 8),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 8),
    "F8_E8M0": ("float8_e8m0fnu", 8),
    "F16": ("float16", 16),
    "BF16": ("bfloat16", 16),
    "F32": ("float32", 32),
    "F64": ("float64", 64),
    "C64": ("complex64", 64),
}


class Entry(NamedTuple):
    start: int  # in the file
    end: int
    name: str
    dtype: str  # as torch names it
    shape: tuple[int, ...]
    item_bytes: int


def read_header(path: Location) -> list[Entry]:
    """The tensors in file order. They fill the rest of the file exactly, or this raises."""
    try:
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            head = file.read(LENGTH_BYTES)
            length = int.from_bytes(head, "little")
            if head == b"version ":
                raise ValueError("it is a Git LFS pointer; fetch the file with git lfs pull")
            if length > MAX_HEADER_BYTES:
                raise ValueError(f"its header claims to be {length:,} bytes long")
            if LENGTH_BYTES + length > size:
                raise ValueError(f"it is truncated at {size:,} bytes, inside its header")
            header = json.loads(file.read(length).decode(), object_pairs_hook=_without_repeats)
        return _entries(header, LENGTH_BYTES + length, size)
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        is_syntax = isinstance(error, json.JSONDecodeError | UnicodeError | RecursionError)
        why = "its header is not JSON" if is_syntax else error
        raise DataError(f"{path} is not a sound safetensors file: {why}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("its header repeats a name")
    return found


def _entries(header: Any, data_start: int, size: int) -> list[Entry]:
    if not isinstance(header, dict):
        raise ValueError("its header is not a JSON object")
    header.pop("__metadata__", None)
    entries = sorted(_entry(name, fields, data_start) for name, fields in header.items())
    position = data_start
    for entry in entries:
        if entry.start != position:
            how = "overlaps the tensor before it" if entry.start < position else "follows a gap"
            raise ValueError(f"{entry.name!r} {how}")
        position = entry.end
    if position != size:
        how = "it is truncated" if position > size else "it has bytes left over"
        raise ValueError(f"{how}: its tensors end at byte {position:,}, and the file at {size:,}")
    return entries


def _entry(name: str, fields: Any, data_start: int) -> Entry:
    try:
        kind, shape, (start, end) = str(fields["dtype"]), fields["shape"], fields["data_offsets"]
        is_sound = type(shape) is list and all(
            type(n) is int and 0 <= n < 2**63 for n in (start, end, *shape)
        )
    except (KeyError, TypeError, ValueError):
        is_sound = False
    if not is_sound or math.prod(filter(None, shape)) >= 2**63:
        raise ValueError(f"{name!r} needs a dtype, a shape and two offsets, all in range")
    if kind not in DTYPES:
        raise ValueError(f"{name!r} has the unknown dtype {kind!r}")
    dtype, bits = DTYPES[kind]
    if math.prod(shape) * bits != (end - start) * 8 or (bits == 4 and shape[-1] % 2):
        raise ValueError(
            f"{name!r} has {end - start:,} bytes, which is not {kind} of shape {shape}"
        )
    if bits == 4:  # torch packs two in an item
        shape = [*shape[:-1], shape[-1] // 2]
    return Entry(data_start + start, data_start + end, name, dtype, tuple(shape), max(1, bits // 8))
