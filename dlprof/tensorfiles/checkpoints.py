"""Finds the files of a checkpoint, and refuses damaged ones, without importing torch."""

import re
import zipfile
from collections.abc import Mapping
from typing import Any, Literal

from dlprof.errors import DataError
from dlprof.storage.locations import Location, read_json
from dlprof.tensorfiles.header import read_header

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
    """The shards by format, from a file, a shard index, or a folder that holds either."""
    if path.is_dir():
        files = [shard for index in _visible(path, INDEX) for shard in _shards(index)]
        files = files or sorted({*_visible(path, *FORMATS)} - {*training_state(path)}, key=str)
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
    """Whether it is a folder with no index, where nothing says which files belong together."""
    return path.is_dir() and not _visible(path, INDEX)


def training_state(folder: Location) -> list[Location]:
    """The files that lie beside a model's weights, and are no part of them."""
    files = _visible(folder, *FORMATS)
    state = [file for file in files if TRAINING_STATE.match(file.name)]
    return state if len(state) < len(files) else []


def size_of(files: Mapping[Any, list[Location]]) -> int:
    """Of the checkpoint in its largest format."""
    return max(sum(file.stat().st_size for file in shards) for shards in files.values())


def is_legacy(file: Location) -> bool:
    return file.is_file() and _head(file).startswith(PICKLE)


def require_sound(file: Location, kind: Format) -> None:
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


def _visible(folder: Location, *endings: str) -> list[Location]:
    named = (each for each in folder.iterdir() if each.name.lower().endswith(endings))
    return sorted(
        (each for each in named if not (each.name.startswith(".") or each.is_dir())), key=str
    )


def _format_of(file: Location) -> Format:
    """torch.save takes any name, so a file of another name is known by how it begins."""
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
