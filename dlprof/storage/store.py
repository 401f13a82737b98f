"""The sample cache on disk: a cache directory for each pipeline, with a file for each entry.

An entry is renamed into place and ends in a checksum, so writers need no lock, and a kill, a full
disk or damage costs only that entry. Opening a cache directory reads no entries.

A large entry is mapped, so that only the pages in use are read. Its checksum would read them all,
so once that has passed, the file is sealed: its mtime is set a day before its ctime. Any later
change to the file breaks the seal, and so does a restart of the machine.
"""

import functools
import json
import os
import re
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import xxhash

from dlprof.config.options import parse_bytes
from dlprof.errors import ConfigError
from dlprof.records.writer import atomic_path, nearest_existing
from dlprof.storage.folders import samples_folder
from dlprof.system.mappings import PrivateMapping

VERSION = 2  # each format version has its own folder
LIMIT_VARIABLE = "DLPROF_CACHE_LIMIT"
SHARE_OF_ROOM = 0.5
BLOCK, CHECKSUM_BYTES = 4096, 16
# A byte is appended to these for each block and each entry, so their sizes are running totals.
BLOCKS, ENTRIES = "blocks", "entries"
ABOUT, OFF = "about.json", "off"
RECOUNT_S = 1.0
MAPPED_BYTES = 256 << 10
SEAL_NS, TICK_NS = (
    86_400 * 10**9,
    12_000_000,
)  # the kernel's clock for files ticks every 10 ms or less
DIR_NAME = re.compile(r"samples-\d+/[0-9a-f]{32}")


class CacheSummary(NamedTuple):
    cache_dir: "CacheDir"
    about: str
    entries: int
    size_bytes: int
    used: float  # when it was last opened
    off: str | None  # why it was turned off


class CacheDir:
    """One pipeline's cached entries, which several processes may read and write at once."""

    def __init__(self, folder: Path, limit_bytes: int = 0) -> None:
        """`limit_bytes` applies to all cache directories together."""
        self.folder, self.limit_bytes = folder, limit_bytes
        self._others_bytes, self._counted, self._has_swept = 0, -RECOUNT_S, False

    def get(self, name: bytes) -> memoryview | None:
        """Return the entry, in memory of the caller's own, or None if it is missing or damaged."""
        key = self._key(name)
        with suppress(OSError), open(self._path(key), "rb", buffering=0) as file:
            found = os.fstat(file.fileno())
            data = _contents(file, found.st_size)
            entry, checksum = data[:-CHECKSUM_BYTES], data[-CHECKSUM_BYTES:]
            if _is_sealed(found):
                return entry
            if _checksum(key, entry) == checksum:
                if found.st_size >= MAPPED_BYTES:
                    _seal(file.fileno())
                return entry
        return None

    def has(self, name: bytes) -> bool:
        return os.path.exists(self._path(self._key(name)))

    def put(self, name: bytes, *parts: Any) -> bool:
        """Store an entry. Return False if there is no room, or the write fails."""
        key = self._key(name)
        path = self._path(key)
        draft = f"{path}.{os.getpid()}-{threading.get_ident()}"
        try:
            replaced = _size(path)
            size = sum(memoryview(each).nbytes for each in parts) + CHECKSUM_BYTES
            blocks = _blocks(size) - _blocks(replaced)
            if blocks > 0 and not self.has_room(blocks * BLOCK):
                return False
            with suppress(FileExistsError):
                os.mkdir(os.path.dirname(path), 0o700)
            with open(draft, "wb") as file:
                file.writelines((*parts, _checksum(key, *parts)))
            self._add(BLOCKS, blocks)
            self._add(ENTRIES, int(not replaced))
            os.replace(draft, path)
            if size >= MAPPED_BYTES:
                _seal(path)
        except OSError:
            with suppress(OSError):
                os.unlink(draft)
            return False
        return True

    @property
    def size_bytes(self) -> int:
        return BLOCK * _size(f"{self.folder}/{BLOCKS}")

    @property
    def off(self) -> str | None:
        """The reason why this directory's entries must not be used, or None."""
        with suppress(OSError):
            return (self.folder / OFF).read_text(errors="replace") or "it gave a wrong sample"
        return None

    def turn_off(self, reason: str) -> None:
        with suppress(OSError):
            (self.folder / OFF).write_text(reason, errors="replace")

    def hold(self) -> int:
        """Return a descriptor that protects this directory from `sweep` until it is closed."""
        import fcntl

        descriptor = os.open(self.folder, os.O_RDONLY)
        with suppress(OSError):  # `sweep` is removing it
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return descriptor

    def remove(self) -> None:
        """Delete this directory. Its totals go last, so it is counted while it takes room."""
        aside = self.folder.with_name(os.urandom(16).hex())  # out of reach of any writer
        self.folder.rename(aside)
        for each in aside.iterdir():
            if each.is_dir():
                shutil.rmtree(each, ignore_errors=True)
        shutil.rmtree(aside)

    def _key(self, name: bytes) -> str:
        return xxhash.xxh3_128_hexdigest(self.folder.name.encode() + name)

    def _path(self, key: str) -> str:
        return f"{self.folder}/{key[:2]}/{key[2:]}"

    def _add(self, total: str, count: int) -> None:
        if count > 0:
            with open(f"{self.folder}/{total}", "ab", buffering=0) as file:
                file.write(b"." * count)

    def has_room(self, size: int) -> bool:
        if time.monotonic() > self._counted + RECOUNT_S:
            self._counted = time.monotonic()
            self._others_bytes = sum(each.size_bytes for each in self._others())
        has_room = self._others_bytes + self.size_bytes + size <= self.limit_bytes
        if not has_room and self._others_bytes and not self._has_swept:
            self._has_swept = True
            threading.Thread(target=self.sweep, daemon=True).start()
        return has_room

    def _others(self) -> list["CacheDir"]:
        return [each for each in cache_dirs(self.folder.parents[1]) if each.folder != self.folder]

    def sweep(self) -> None:
        """Remove the least recently used of the other cache directories that no job holds."""
        import fcntl

        for each in sorted(map(summarize_cache_dir, self._others()), key=lambda each: each.used):
            with suppress(OSError):
                descriptor = os.open(each.cache_dir.folder, os.O_RDONLY)
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    each.cache_dir.remove()
                    self._has_swept = False
                    return
                finally:
                    os.close(descriptor)


def open_cache_dir(key: str, about: str) -> CacheDir:
    """Open or create directory `key` (32 hex digits). Raise OSError unless it can be private."""
    root = samples_folder() / f"samples-{VERSION}"
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    if root.stat().st_uid != os.getuid():
        raise PermissionError(0, "it belongs to another user", str(root))
    root.chmod(0o700)
    (folder := root / key).mkdir(mode=0o700, exist_ok=True)
    with suppress(OSError), atomic_path(folder / ABOUT) as draft:  # a full disk still serves reads
        draft.write_text(json.dumps({"version": VERSION, "about": about}))
    return CacheDir(folder, limit_bytes())


def limit_bytes() -> int:
    if chosen := os.environ.get(LIMIT_VARIABLE):
        if not (limit := parse_bytes(chosen)):
            raise ConfigError(f"{LIMIT_VARIABLE} is {chosen!r}. Give a size, such as 50GB.")
        return limit
    folder = samples_folder()
    taken = sum(each.size_bytes for each in cache_dirs(folder))
    return int(SHARE_OF_ROOM * (shutil.disk_usage(nearest_existing(folder)).free + taken))


def cache_dirs(folder: Path) -> Iterator[CacheDir]:
    """Yield the cache directories of every version, and nothing else that is in `folder`."""
    for each in sorted(folder.glob("samples-*/*")):
        is_ours = DIR_NAME.fullmatch(each.relative_to(folder).as_posix())
        if is_ours and each.is_dir() and not each.is_symlink():
            yield CacheDir(each)


def summarize_cache_dir(cache_dir: CacheDir) -> CacheSummary:
    about, used = "(no description)", 0.0
    with suppress(OSError, ValueError, KeyError, TypeError):
        used = (cache_dir.folder / ABOUT).stat().st_mtime
        about = str(json.loads((cache_dir.folder / ABOUT).read_bytes())["about"])
    return CacheSummary(
        cache_dir,
        about,
        _size(f"{cache_dir.folder}/{ENTRIES}"),
        cache_dir.size_bytes,
        used,
        cache_dir.off,
    )


def _checksum(key: str, *parts: Any) -> bytes:
    checksum = xxhash.xxh3_128(key.encode())
    for part in parts:
        checksum.update(part)
    return checksum.digest()


def _contents(file: Any, size: int) -> memoryview:
    if size >= MAPPED_BYTES:
        with suppress(OSError):
            return memoryview(PrivateMapping(file.fileno(), size).as_array())
    data = memoryview(bytearray(size))
    return data[: file.readinto(data)]


def _seal(file: str | int) -> None:
    with suppress(OSError):
        os.utime(file, ns=(now := time.time_ns(), now - SEAL_NS))


def _is_sealed(found: os.stat_result) -> bool:
    is_untouched = abs(found.st_ctime_ns - found.st_mtime_ns - SEAL_NS) < TICK_NS
    return is_untouched and found.st_ctime > _boot_time()


_boot_time = functools.cache(psutil.boot_time)


def _blocks(size: int) -> int:
    return -(-size // BLOCK)


def _size(path: str) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return 0
