"""Names the video that a reader was given, and keeps some of dlprof's own readers open."""

import io
import os
import stat
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, ClassVar

import xxhash

from dlprof.fixes.calls.keys import PLAIN_FILES
from dlprof.fixes.state import files
from dlprof.fixes.video.stretches import Layout

# For each worker. A reader holds one descriptor, and about this many frames besides its threads'.
MOST_READERS, MOST_BYTES, HELD_FRAMES = 32, 256 << 20, 24
MOST_FILES = 1024  # that the dataset's readers and frames hold, each by a descriptor


class File:
    """A video's bytes, or an open file, which stays the same one even if its path is taken over."""

    def __init__(self, given: Any) -> None:
        """Raise OSError unless `given` is a settled, ordinary file, or the bytes of one."""
        self.path = os.fspath(given) if isinstance(given, str | PurePath) else None
        self._bytes, self._descriptor = b"", -1
        if self.path and os.path.isfile(self.path):
            self._hold(os.open(self.path, os.O_RDONLY))
        elif type(given) is bytes or (type(given) is io.BytesIO and _is_unread(given)):
            self._bytes = given if isinstance(given, bytes) else given.getvalue()
            self.key = xxhash.xxh3_128_hexdigest(self._bytes)
        elif type(getattr(given, "raw", given)).__name__ in PLAIN_FILES and _is_unread(given):
            self._hold(os.dup(given.fileno()))
            self.path = os.path.realpath(self.for_a_reader())
        else:
            raise OSError("it is no file")

    @classmethod
    def of(cls, given: Any) -> "File":
        """Return the file, or the same one that is held already."""
        file = cls(given)
        if len(_held) >= MOST_FILES and (file.path, file.key) not in _held:
            raise OSError("the dataset holds too many videos")
        return _held.setdefault((file.path, file.key), file)

    def _hold(self, descriptor: int) -> None:
        weakref.finalize(self, os.close, descriptor)
        self._descriptor, found = descriptor, os.fstat(descriptor)
        self.key = _stamp(found)
        is_new = abs(time.time_ns() - found.st_mtime_ns) < files.SETTLED_NS
        if is_new or not stat.S_ISREG(found.st_mode):
            raise OSError("it may still be written")

    @property
    def is_unchanged(self) -> bool:
        return self._descriptor < 0 or _stamp(os.fstat(self._descriptor)) == self.key

    @property
    def held_bytes(self) -> int:
        return len(self._bytes)

    def for_a_reader(self) -> Any:
        is_open = self._descriptor >= 0
        return f"/proc/self/fd/{self._descriptor}" if is_open else io.BytesIO(self._bytes)

    def in_place_of(self, given: Any) -> Any:
        """Return what a reader was given, unless that has since come to mean something else."""
        with suppress(OSError, ValueError):
            if not isinstance(given, str | PurePath):
                return given if type(given) is bytes or not given.closed else self.for_a_reader()
            if os.path.samestat(os.stat(given), os.fstat(self._descriptor)):
                return given
        return self.for_a_reader()


_held: "weakref.WeakValueDictionary[Hashable, File]" = weakref.WeakValueDictionary()


def _is_unread(stream: Any) -> bool:
    return not stream.closed and stream.seekable() and stream.tell() == 0


def _stamp(found: os.stat_result) -> str:
    return f"{found.st_dev} {found.st_ino} {found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"


class Decoder:
    """How dlprof itself reads with one library, given the options of the script's reader."""

    name: ClassVar[str]
    threads_option: ClassVar[str]
    usual_threads: ClassVar[int]  # 0 is one for each core
    by_hand: ClassVar[str]  # opens `path`, and yields its frames

    def open(self, file: Any, options: dict[str, Any]) -> Any:
        raise NotImplementedError

    def close(self, reader: Any) -> None:
        """Most close when they are dropped."""

    def attributes(self, video: "Video") -> dict[str, Any] | None:
        """Return what the script's reader must know unopened, or None if it numbers frames in a
        way of its own."""
        raise NotImplementedError

    def frames(self, reader: Any, layout: Layout, numbers: Sequence[int]) -> Iterator[Any]:
        """Yield these rising frames of a stretch: each a clip of one, or an object of PyAV's."""
        raise NotImplementedError


@dataclass
class Video:
    file: File
    layout: Layout
    decoder: Decoder
    options: dict[str, Any]  # of the script's reader
    threads: int | None  # in place of its own

    def __post_init__(self) -> None:
        options = {k: v for k, v in self.options.items() if k != self.decoder.threads_option}
        self.key = f"{self.file.key} {self.decoder.name} {sorted(options.items())}"

    @property
    def own_threads(self) -> int:
        return int(self.options.get(self.decoder.threads_option, self.decoder.usual_threads))

    def reader(self) -> AbstractContextManager[Any]:
        decoder, threads = self.decoder, self.threads or self.own_threads
        options = self.options | {decoder.threads_option: threads}
        return self.borrow(
            self.key, lambda file: decoder.open(file, options), decoder.close, threads
        )

    @contextmanager
    def borrow(
        self, key: Hashable, make: Callable[[Any], Any], close: Callable[[Any], None], threads: int
    ) -> Iterator[Any]:
        """Lend an open reader of this file to one thread. One that fails is not used again."""
        # A reader that crosses a fork hangs, even when it is closed, so a child leaves those alone.
        pool = _pools.setdefault(os.getpid(), OrderedDict())
        reader = (pool.pop(key, None) or [make(self.file.for_a_reader())])[0]
        try:
            yield reader
        except BaseException:
            close(reader)
            raise
        (width, height), frames = self.layout.size, HELD_FRAMES + (threads or os.cpu_count() or 1)
        pool[key] = reader, close, 3 * width * height * frames // 2 + self.file.held_bytes
        while len(pool) > 2 and (
            len(pool) > MOST_READERS or sum(each[2] for each in list(pool.values())) > MOST_BYTES
        ):
            oldest, close, _ = pool.popitem(last=False)[1]
            close(oldest)


_pools: dict[int, OrderedDict[Hashable, tuple[Any, Callable[[Any], None], int]]] = {}
