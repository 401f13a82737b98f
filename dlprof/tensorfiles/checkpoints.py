"""Finds the files of a checkpoint, and refuses damaged ones, without importing torch."""

import zipfile
from pathlib import Path
from typing import Literal

from dlprof.datasets.text import read_json
from dlprof.errors import DataError
from dlprof.tensorfiles.header import read_header

Format = Literal["pt", "safetensors"]

FORMATS: dict[str, Format] = {
    ".safetensors": "safetensors",
    ".pt": "pt",
    ".pth": "pt",
    ".bin": "pt",
    ".ckpt": "pt",
}
INDEX = ".index.json"


def checkpoint_files(path: Path) -> dict[Format, list[Path]]:
    """The shards by format, from a file, a shard index, or a folder that holds either."""
    if path.is_dir():
        visible = sorted(each for each in path.iterdir() if not each.name.startswith("."))
        indices = [each for each in visible if each.name.endswith(INDEX)]
        files = [shard for index in indices for shard in _shards(index)] or [
            each
            for each in visible
            if each.suffix.lower() in FORMATS and each.name != "training_args.bin"
        ]
    elif not path.exists():
        raise DataError(f"{path} does not exist")
    else:
        files = _shards(path) if path.suffix.lower() == ".json" else [path]
    by_format: dict[Format, list[Path]] = {}
    for file in files:
        by_format.setdefault(_format_of(file), []).append(file)
    if not by_format:
        raise DataError(
            f"{path} holds no checkpoint (looked for {', '.join(FORMATS)} and *{INDEX})"
        )
    return by_format


def require_sound(file: Path, kind: Format) -> None:
    if kind == "safetensors":
        read_header(file)
        return
    try:
        with file.open("rb") as stream:
            head = stream.read(8)
    except OSError as error:
        raise DataError(f"{file} cannot be read: {error.strerror}") from None
    if head.startswith(b"PK") and not zipfile.is_zipfile(file):
        raise DataError(f"{file} is truncated: its archive has no directory at the end")
    if not head.startswith((b"PK", b"\x80")):  # the second is the format before torch 1.6
        raise DataError(f"{file} is not a file that torch.save wrote")


def _format_of(file: Path) -> Format:
    if file.suffix.lower() not in FORMATS:
        raise DataError(f"{file} does not end in one of {', '.join(FORMATS)}")
    return FORMATS[file.suffix.lower()]


def _shards(index: Path) -> list[Path]:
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
