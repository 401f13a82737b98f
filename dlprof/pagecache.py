"""Puts files into the page cache or takes them out, without root, and checks that it worked."""

import ctypes
import mmap
import os
import sys
from pathlib import Path

import numpy as np

CHUNK_BYTES = 1 << 22


def evict(path: Path) -> None:
    if not hasattr(os, "posix_fadvise"):
        return
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)  # dirty pages cannot be dropped
    except OSError:
        pass  # a read-only filesystem has none
    finally:
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(fd)


def warm(path: Path) -> None:
    with path.open("rb", buffering=0) as file:
        while file.read(CHUNK_BYTES):
            pass


def cached_share(path: Path) -> float | None:
    """How much of a file is in the page cache, or None where the system will not say."""
    size = path.stat().st_size
    if sys.platform != "linux" or size == 0:
        return None
    # To anyone else, Linux answers that every page is cached.
    if path.stat().st_uid != os.geteuid() and not os.access(path, os.W_OK):
        return None
    pages = np.empty(-(-size // mmap.PAGESIZE), np.uint8)
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapping:
            address = ctypes.c_void_p(np.frombuffer(mapping, np.uint8).ctypes.data)
            failed = ctypes.CDLL(None).mincore(
                address, ctypes.c_size_t(size), ctypes.c_void_p(pages.ctypes.data)
            )
    except OSError:
        return None
    return None if failed else float((pages & 1).mean())
