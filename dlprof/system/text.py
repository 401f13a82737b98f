"""Reads CSV and JSON files as people's programs really save them, if they fit in memory."""

import csv
import io
import json
import re
import stat
from functools import partial
from pathlib import Path
from typing import Any

from dlprof import units
from dlprof.errors import DataError
from dlprof.system.machine import usable_memory

# Parsed text takes about this many times its bytes. Memory is not asked about for a small file.
PARSED, ALWAYS_READ = 8, 8 << 20
DELIMITERS = ",;\t|"
HEADER_WITHIN = 50  # rows of titles and blanks that may stand above the header


def read_bytes(path: Path, most: int | None = None) -> bytes:
    """Read a file of up to `most` bytes, or by default one that has room to be parsed."""
    try:
        if isinstance(path, Path):
            if not stat.S_ISREG(mode := path.stat().st_mode) and not stat.S_ISDIR(mode):
                raise DataError(f"{path} is a device or a pipe. Give a file")
            require_room(path, path.stat().st_size, most)
            return path.read_bytes()
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}") from None
    return path.read_bytes(partial(require_room, path, most=most))


def require_room(path: object, size: int, most: int | None) -> None:
    if most is not None and size > most:
        raise DataError(
            f"{path} has {units.size(size)}, and such a file may have {units.size(most)}. Check "
            "that it is the right one"
        )
    if size > ALWAYS_READ and size * PARSED > (room := usable_memory()):
        raise DataError(
            f"{path} has {units.size(size)}, so it takes about {units.size(size * PARSED)} of "
            f"memory to read, and {units.size(room)} is free. Read it where there is more"
        )


def read_text(path: Path, most: int | None = None) -> str:
    data = read_bytes(path, most)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise DataError(f"{path} is a workbook or an archive, not text. Export or unpack it")
    try:
        return data.decode(json.detect_encoding(data)).lstrip("\ufeff").rstrip("\x1a")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise DataError(f"{path} is not valid JSON: {error.msg} at line {error.lineno}") from None
    except RecursionError:
        raise DataError(f"{path} is nested too deeply to be read") from None


def read_table(path: Path, required: tuple[str, ...]) -> list[tuple[int, dict[str, str]]]:
    """Return the line number and the cells, by column name, of each CSV row that is not empty."""
    text = read_text(path)
    nearest: list[str] = []
    for delimiter in DELIMITERS:
        reader = csv.reader(
            io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True
        )
        try:
            for _, row in zip(range(HEADER_WITHIN), reader, strict=False):
                header = [_column_name(cell, required) for cell in row]
                if set(required) <= set(header):
                    return _rows(path, reader, header, required)
                nearest = max(nearest, header, key=lambda names: len(set(names) & set(required)))
        except csv.Error as error:
            raise DataError(f"{path}, line {reader.line_num}: {error}") from None
    missing = ", ".join(name for name in required if name not in nearest)
    raise DataError(f"{path} has no header row with the columns {missing}")


def _rows(
    path: Path, reader: Any, header: list[str], required: tuple[str, ...]
) -> list[tuple[int, dict[str, str]]]:
    for name in required:
        if header.count(name) > 1:
            raise DataError(f"{path} has two columns named {name}. Remove one")
    width = max(nth for nth, name in enumerate(header, start=1) if name)
    rows = []
    for row in reader:
        cells = [_cell(cell) for cell in row]
        if any(cells[width:]):
            raise DataError(
                f"{path}, line {reader.line_num} has more cells than the header. Quote the cells "
                f"that contain {reader.dialect.delimiter!r}"
            )
        if any(cells) and [_column_name(cell, required) for cell in row] != header:
            rows.append(
                (reader.line_num, dict(zip(header, cells + [""] * len(header), strict=False)))
            )
    return rows


def _column_name(cell: str, required: tuple[str, ...]) -> str:
    name = re.sub(r"[\W_]+", "_", cell.lower()).strip("_")
    return next((each for each in required if each.replace("_", "") == name.replace("_", "")), name)


def _cell(cell: str) -> str:
    """Return a cell without padding, or the marks by which spreadsheets keep digits as text."""
    cell = cell.strip().strip("\u200b\ufeff")
    marked = re.fullmatch(r"""="(.*)"|'([\d;]+)""", cell)
    return (marked[1] or marked[2] or "") if marked else cell
