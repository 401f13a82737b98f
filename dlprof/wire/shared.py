"""Two small pages of shared memory, which cost a measured process no system call to use: a rank's
board, for the supervisor's orders, and a worker's slot, for what it is doing."""

import mmap
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PAGE_BYTES = 1024


def _map(path: Path, create: bool) -> mmap.mmap:
    try:
        if create:  # complete before it has its name, so a reader never finds it short
            draft = path.with_suffix(".draft")
            draft.write_bytes(bytes(PAGE_BYTES))
            os.replace(draft, path)
        with path.open("r+b") as file:
            return mmap.mmap(file.fileno(), PAGE_BYTES)
    except OSError:  # the supervisor or the disk's room has gone, and a script must carry on
        return mmap.mmap(-1, PAGE_BYTES)


# The cells of the board.
STOPPED = 0  # loaders numbered below this have been measured enough
SAMPLING = 1  # one more than the number of the loader whose lines are being sampled, or 0
MEMORY_READ = 2  # how many of the memory readings that the trial asked for have been taken
WAITING = 3  # set by the rank itself, while it waits for the others


def open_board(scratch: Path, create: bool = False) -> memoryview:
    """Map the board, on which the supervisor tells the measured processes what to do."""
    return memoryview(_map(scratch / "board", create)).cast("q")


# The cells of a slot. A line of text follows them.
TICKS, DOING, INDEX, LABEL_BYTES, FILE_BYTES = range(5)
IDLE, SAMPLE, BATCH, COLLATE = range(4)
_LABEL = slice(64, 256)
_FILE = slice(256, PAGE_BYTES)
_HEAD = struct.Struct(f"5q{_LABEL.start - 5 * 8}x{_LABEL.stop - _LABEL.start}s")


def sample_page(ticks: int, index: Any, file: str | None) -> bytes:
    """Return the bytes that a slot's page begins with while sample `index` is being read."""
    is_number = type(index) is int and index.bit_length() < 64
    label, name = b"" if is_number else _fitted(_LABEL, str(index)), _fitted(_FILE, file or "")
    return _HEAD.pack(ticks, SAMPLE, index if is_number else 0, len(label), len(name), label) + name


def _fitted(field: slice, text: str) -> bytes:
    if "://" in text:  # a token whose name was cut off could not be withheld later
        text = text.partition("?")[0]
    return text.encode("utf-8", "backslashreplace")[field.start - field.stop :]


@dataclass(frozen=True)
class Activity:
    ticks: int
    doing: int
    index: str
    file: str | None

    @property
    def sample(self) -> str | None:
        return None if self.doing == COLLATE else self.index

    def __str__(self) -> str:
        if self.doing == COLLATE:
            return "collating a batch"
        what = f"sample {self.index}" if self.doing == SAMPLE else f"samples {self.index}"
        return f"reading {what}" + (f" ({self.file})" if self.file else "")


class Slot:
    """The page where a worker shows what it is doing, for the report of a hang or a crash."""

    def __init__(self, path: Path, create: bool = False) -> None:
        self.page = _map(path, create)
        self.cells = memoryview(self.page).cast("q")

    def show_label(self, text: str) -> None:
        """Name the work in words, where the INDEX cell cannot."""
        self.cells[LABEL_BYTES] = self._put(_LABEL, text)

    def show_file(self, path: str) -> None:
        self.cells[FILE_BYTES] = self._put(_FILE, path)

    def read(self) -> Activity:
        ticks, doing, index, label_bytes, file_bytes = self.cells[:5].tolist()
        label, file = self._get(_LABEL, label_bytes), self._get(_FILE, file_bytes)
        return Activity(ticks, doing, label or str(index), file or None)

    def _put(self, field: slice, text: str) -> int:
        data = _fitted(field, text)
        self.page[field.start : field.start + len(data)] = data
        return len(data)

    def _get(self, field: slice, size: int) -> str:
        return self.page[field.start : field.start + size].decode(errors="replace")


def is_sampling(board: memoryview, loader: int) -> bool:
    """Return whether the supervisor has asked for a burst of stack samples of `loader`."""
    return bool(board[SAMPLING] == loader + 1)
