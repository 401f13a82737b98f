"""Finds a checkpoint's files and checks their headers, without importing torch."""

import json
import math
import os
import re
import zipfile
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from dlprof.errors import DataError
from dlprof.storage.locations import Location, read_json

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


class TensorEntry(NamedTuple):
    start: int  # in the file
    end: int
    name: str
    dtype: str  # as torch names it
    shape: tuple[int, ...]
    item_bytes: int


def read_header(path: Location) -> list[TensorEntry]:
    """Return the tensor entries in file order. Raise unless they exactly fill the data section."""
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


def _entries(header: Any, data_start: int, size: int) -> list[TensorEntry]:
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


def _entry(name: str, fields: Any, data_start: int) -> TensorEntry:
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
    return TensorEntry(
        data_start + start, data_start + end, name, dtype, tuple(shape), max(1, bits // 8)
    )


Format = Literal["pt", "safetensors"]

FORMATS: dict[str, Format] = {
    ".safetensors": "safetensors",
    ".pt": "pt",
    ".pth": "pt",
    ".bin": "pt",
    ".ckpt": "pt",
    ".pt.tar": "pt",  # PyTorch's examples name their checkpoints so, though they are no tar files
    ".pth.tar": "pt",
    ".ckpt.tar": "pt",
}
INDEX = ".index.json"
# What Hugging Face's Trainer and accelerate save beside the weights.
TRAINING_STATE = re.compile(
    r"(training_args|optimizer|scheduler|scaler|sampler|rng_state)(_\d+)?\."
)
ZIP, PICKLE = b"PK", b"\x80"  # how torch.save begins a file since torch 1.6, and before


def checkpoint_files(path: Location) -> dict[Format, list[Location]]:
    """Return the shards by format, given a file, a shard index, or a folder that holds either."""
    if path.is_dir():
        files = [shard for index in _files_ending_in(path, INDEX) for shard in _shards(index)]
        files = files or sorted(
            {*_files_ending_in(path, *FORMATS)} - {*training_state_files(path)}, key=str
        )
    elif not path.exists():
        raise DataError(f"{path} does not exist")
    else:
        files = _shards(path) if path.suffix.lower() == ".json" else [path]
    by_format: dict[Format, list[Location]] = {}
    for file in files:
        by_format.setdefault(_format_of(file), []).append(file)
    if not by_format:
        raise DataError(
            f"{path} holds no checkpoint (looked for {', '.join(FORMATS)} and *{INDEX})"
        )
    return by_format


def is_loose(path: Location) -> bool:
    """Return whether `path` is a folder with no index to say which files belong together."""
    return path.is_dir() and not _files_ending_in(path, INDEX)


def training_state_files(folder: Location) -> list[Location]:
    """Return the training state files, such as the optimizer's, that lie beside the weights."""
    files = _files_ending_in(folder, *FORMATS)
    state = [file for file in files if TRAINING_STATE.match(file.name)]
    return state if len(state) < len(files) else []


def checkpoint_bytes(files: Mapping[Any, list[Location]]) -> int:
    """Return the checkpoint's size in bytes, in its largest format."""
    return max(sum(file.stat().st_size for file in shards) for shards in files.values())


def is_legacy(file: Location) -> bool:
    """Return whether `file` has the format that torch.save used before torch 1.6."""
    return file.is_file() and _head(file).startswith(PICKLE)


def require_valid_file(file: Location, kind: Format) -> None:
    if kind == "safetensors":
        read_header(file)
    elif not (head := _head(file)).startswith((ZIP, PICKLE)):
        raise DataError(f"{file} is not a file that torch.save wrote")
    elif head.startswith(ZIP):
        with file.open("rb") as stream:
            if not zipfile.is_zipfile(stream):
                raise DataError(f"{file} is truncated: its archive has no directory at the end")


def _head(file: Location) -> bytes:
    try:
        with file.open("rb") as stream:
            return stream.read(8)
    except OSError as error:
        raise DataError(f"{file} cannot be read: {error.strerror}") from None


def _files_ending_in(folder: Location, *endings: str) -> list[Location]:
    named = (each for each in folder.iterdir() if each.name.lower().endswith(endings))
    return sorted(
        (each for each in named if not (each.name.startswith(".") or each.is_dir())), key=str
    )


def _format_of(file: Location) -> Format:
    """Detect the format by name, or else by the first bytes, since torch.save takes any name."""
    for ending, kind in FORMATS.items():
        if file.name.lower().endswith(ending):
            return kind
    if not _head(file).startswith((ZIP, PICKLE)):
        raise DataError(
            f"{file} does not end in one of {', '.join(FORMATS)}, and torch.save did not write it"
        )
    return "pt"


def _shards(index: Location) -> list[Location]:
    try:
        shards = [
            index.parent / name for name in sorted(set(read_json(index)["weight_map"].values()))
        ]
    except (KeyError, TypeError, AttributeError):
        raise DataError(f"{index} is no shard index: it needs a weight_map of file names") from None
    for shard in shards:
        if not shard.is_file():
            raise DataError(f"{shard}, which {index.name} lists, is missing")
    return shards
