"""Finds open files whose position a forked worker shares with its parent, and so with the rest."""

import io
import multiprocessing.synchronize
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dlprof.probes.guard import quietly
from dlprof.probes.holdings import holdings, made_at, names_in_making
from dlprof.probes.search import fields
from dlprof.probes.source import only_mention
from dlprof.records import schema
from dlprof.system.code_owners import is_installed

BUFFERED = (io.BufferedReader, io.BufferedRandom)
# Another worker may move it between the two readings.
TRIES = 5


class _Inherited(NamedTuple):
    owner: type | None
    attribute: str
    name: str
    file: str
    position: int


class Offsets:
    """Made before a worker's first sample. It holds no file, so each is closed when it would be."""

    def __init__(self, roots: list[Any]) -> None:
        self._files: dict[int, _Inherited] = {}
        held = list(holdings(roots))
        used = names_in_making(held, roots)
        for each in held:
            if issubclass(type(each.value), multiprocessing.synchronize.SemLock):
                self._files = {}  # the workers may take turns with it
                return
            if each.owner is None and each.attribute not in used:
                continue  # such as the training loop's log
            # An archive, say, goes by the user's name for it, and not its own for its file.
            inner = fields(each.value).values() if is_installed(type(each.value)) else ()
            for descriptor in filter(None, map(_descriptor, (each.value, *inner))):
                if descriptor not in self._files and (file := quietly(_parents_file, descriptor)):
                    position = os.lseek(descriptor, 0, os.SEEK_CUR)
                    found = _Inherited(each.owner, each.attribute, each.name, file, position)
                    self._files[descriptor] = found

    def __bool__(self) -> bool:
        return bool(self._files)

    def moved(self) -> Iterator[schema.Clue]:
        """Each is told once."""
        for descriptor, each in list(self._files.items()):
            if any(quietly(_has_moved_for_both, descriptor, each) for _ in range(TRIES)):
                del self._files[descriptor]
                opening = rf"^{re.escape(each.attribute)}\s*=.*\("
                yield {
                    "kind": "clue",
                    "remark": "shared_offset",
                    "name": each.name,
                    "detail": each.file,
                    "frame": made_at(each.owner, each.attribute) or only_mention(opening),
                }


def _descriptor(value: Any) -> int | None:
    """Of a file that is open for reading, and is no log."""
    value = quietly(getattr, value, "buffer") if type(value) is io.TextIOWrapper else value
    value = quietly(getattr, value, "raw") if type(value) in BUFFERED else value
    is_open = type(value) is io.FileIO and not value.closed
    return value.fileno() if is_open and value.readable() and "a" not in value.mode else None


def _parents_file(descriptor: int) -> str | None:
    """Its path, if the parent has the same file open under that number."""
    own, link = os.fstat(descriptor), f"/proc/{os.getppid()}/fd/{descriptor}"
    is_same = stat.S_ISREG(own.st_mode) and os.path.samestat(own, os.stat(link))
    return os.readlink(link) if is_same else None


def _has_moved_for_both(descriptor: int, inherited: _Inherited) -> bool:
    if _parents_file(descriptor) != inherited.file:
        return False
    parents = int(Path(f"/proc/{os.getppid()}/fdinfo/{descriptor}").read_text().split()[1])
    return inherited.position != parents == os.lseek(descriptor, 0, os.SEEK_CUR)
