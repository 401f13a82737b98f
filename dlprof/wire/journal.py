"""Journals carry a measured process's rows and events to its supervisor.

Each writer appends lines to a file of its own: a JSON object for an event, a row of numbers for a
batch. A write never waits for the reader, needs no lock, works under every start method, and
outlives a crash of the writer.
"""

import contextlib
import errno
import itertools
import json
import os
import re
from pathlib import Path
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any

from dlprof.system.descriptor import Descriptor

# The row of whole numbers that the timing loop writes for each batch.
#
# Moments are `perf_counter_ns` readings, which all processes of a machine share. Durations are
# nanoseconds. A value that is not known is NONE.
NONE = -1

(
    LOADER,  # which of the trial's loaders
    ASKED,  # moment: the consumer asked for the batch
    ARRIVED,  # moment: it had it
    DONE,  # moment: it had finished with it
    TRANSFER,
    STEP,  # on the device's clock where IDLE is known
    SAMPLES,
    WORKER,
    MAKING,  # moment: the worker began the batch
    MADE,  # moment: the worker finished it
    RECEIVE,  # unpickling in the main process
    PIN,
    IMAGES,  # 0 unless the batch was described
    IDLE,  # of the device, during the fetch
    LAG,  # how far the device was behind the host when the batch arrived
) = COLUMNS = range(15)

FORMAT = b" ".join([b"%d"] * len(COLUMNS)) + b"\n"


if TYPE_CHECKING:  # a watched script imports this module, and should pay for no other
    from dlprof.wire.events import Event

# A writer moves on to a new file at this size, and the reader deletes the full one.
PART_BYTES = 1 << 20

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# A link of this name says that a line was lost. It takes no room, so a full disk allows it.
LOSS_MARK = "lost"

EVENT_LINE = re.compile(rb"(\{.*\n)")

_serials = itertools.count()
_encode = json.JSONEncoder(separators=(",", ":"), default=repr).encode


def unique_name() -> str:
    """Return a new file stem that starts with this process's id."""
    return f"{os.getpid()}-{next(_serials)}"


class Journal:
    """Writes one thread's lines. It drops them if the supervisor is gone or the disk is full."""

    def __init__(self, scratch: Path) -> None:
        self._name, self._parts = unique_name(), 0
        self._scratch = scratch
        self._file: Descriptor | None = None
        self._room = 0
        self._has_lost = False

    def send(self, event: "Event") -> None:
        self.write(_encode({"at": perf_counter_ns(), **event}).encode() + b"\n")

    def write(self, line: bytes) -> None:
        if self._has_lost:
            return
        try:
            if self._file is None or self._room <= 0:
                flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
                path = self._scratch / f"{self._name}-{self._parts}.journal"
                self._parts += 1
                self._file = Descriptor(path, flags)
                self._room = PART_BYTES
            self._room -= len(line)
            self._has_lost = os.write(self._file.number, line) < len(line)
        except OSError as error:
            if error.errno is None:  # not the system's, but the TimeoutError of a script's alarm
                raise
            self._has_lost = error.errno in NO_ROOM
        if self._has_lost:
            with contextlib.suppress(OSError):
                os.symlink(LOSS_MARK, self._scratch / LOSS_MARK)

    def close(self) -> None:
        self._file = None


class JournalReader:
    """Reads what has been appended to the journals of a scratch folder."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._offsets: dict[str, int] = {}

    @property
    def has_lost_lines(self) -> bool:
        return os.path.lexists(self._scratch / LOSS_MARK)

    def read(self) -> list[tuple[int, list[Any]]]:
        """Return each journal's process id and new entries: events, and runs of rows as bytes."""
        parts = [
            (tuple(map(int, entry.name.removesuffix(".journal").split("-"))), entry)
            for entry in os.scandir(self._scratch)
            if entry.name.endswith(".journal")
        ]
        parts.sort(key=lambda part: part[0])
        self._offsets = {entry.name: self._offsets.get(entry.name, 0) for _, entry in parts}
        return [(pid, new) for (pid, _, _), entry in parts if (new := self._read_part(entry))]

    def _read_part(self, entry: os.DirEntry[str]) -> list[Any]:
        offset = self._offsets[entry.name]
        if entry.stat().st_size == offset:
            return []
        with open(entry.path, "rb") as file:
            file.seek(offset)
            lines, newline, _unfinished = file.read().rpartition(b"\n")
        self._offsets[entry.name] = offset = offset + len(lines) + len(newline)
        if offset >= PART_BYTES:
            os.unlink(entry.path)
        pieces = EVENT_LINE.split(lines + newline)
        return [json.loads(p) if p.startswith(b"{") else p for p in pieces if p]
