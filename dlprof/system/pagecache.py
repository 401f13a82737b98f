"""Puts files into the page cache or takes them out, without root, and checks that it worked."""

import ctypes
import errno
import mmap
import os
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np

CHUNK_BYTES = 1 << 22
# The cache is asked about this many places in a file, and about this many pages at each.
PROBES = 32
PROBE_PAGES = 16
RWF_NOWAIT = 8


def prepare(path: Path, is_cold: bool) -> float | None:
    """Evict or read the file, and return how much of it is then cached."""
    (evict if is_cold else warm)(path)
    share = cached_share(path)
    if is_cold and not _may_inspect(path):  # asking has made the kernel read some of it
        evict(path)
    return share


def evict(path: Path) -> None:
    # Dirty pages cannot be dropped. A read-only filesystem has none, and may refuse this.
    with path.open("rb", buffering=0) as file, suppress(OSError):
        os.fsync(file.fileno())
    drop(path)


def drop(path: Path) -> None:
    """Take the file's clean pages out of the page cache."""
    if hasattr(os, "posix_fadvise"):
        with path.open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(path: Path) -> None:
    scratch = bytearray(min(CHUNK_BYTES, path.stat().st_size + 1))
    with path.open("rb", buffering=0) as file:
        while file.readinto(scratch):
            pass


def cached_share(path: Path) -> float | None:
    """Return the share of a file that is in the page cache, or None if that cannot be known."""
    pages = -(-path.stat().st_size // mmap.PAGESIZE)
    if sys.platform != "linux" or pages == 0:
        return None
    starts = range(0, pages, max(PROBE_PAGES, pages // PROBES))
    try:
        with path.open("rb", buffering=0) as file:
            ask = _ask_mincore if _may_inspect(path) else _ask_by_reading
            return float(np.mean(ask(file.fileno(), starts, pages)))
    except (OSError, AttributeError):  # musl and old glibcs have no preadv2
        return None


def address_of(mapping: mmap.mmap) -> int:
    return int(np.frombuffer(mapping, np.uint8).ctypes.data)


def _may_inspect(path: Path) -> bool:
    """Return whether we own or may write the file. Otherwise mincore calls every page cached."""
    return os.access(path, os.W_OK) or (path.stat().st_uid == os.geteuid())


def _ask_mincore(fd: int, starts: range, pages: int) -> list[int]:
    mincore, found = ctypes.CDLL(None).mincore, []
    with mmap.mmap(fd, 0, prot=mmap.PROT_READ) as mapping:
        address = address_of(mapping)
        for start in starts:
            flags = (ctypes.c_ubyte * min(PROBE_PAGES, pages - start))()
            place, size = address + start * mmap.PAGESIZE, len(flags) * mmap.PAGESIZE
            if mincore(ctypes.c_void_p(place), ctypes.c_size_t(size), flags):
                raise OSError("mincore failed")
            found += [flag & 1 for flag in bytes(flags)]
    return found


def _ask_by_reading(fd: int, starts: range, _pages: int) -> list[int]:
    """Return whether each page in `starts` is cached: if not, a non-blocking read fails."""
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
    # In portable builds of Python, os.preadv takes no flags.
    preadv2, byte, found = ctypes.CDLL(None, use_errno=True).preadv2, ctypes.c_ubyte(), []
    iovec = (ctypes.c_size_t * 2)(ctypes.addressof(byte), 1)
    for start in starts:
        count = preadv2(fd, iovec, 1, ctypes.c_long(start * mmap.PAGESIZE), RWF_NOWAIT)
        if count == -1 and ctypes.get_errno() != errno.EAGAIN:
            raise OSError(ctypes.get_errno(), "preadv2 failed")
        found.append(count == 1)
    return found
