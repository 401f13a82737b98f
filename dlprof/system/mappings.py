"""Maps a file privately: pages are read when they are touched, and writes stay in the process."""

import ctypes
import functools
import mmap
import os
from contextlib import suppress
from typing import Any, ClassVar

# Linux allows a process 65,530 mappings, and a dataset may keep every array that it reads.
MOST_MAPPINGS = 8192
PRESENT_OR_SWAPPED = 1 << 63 | 1 << 62  # flags of a page in /proc/self/pagemap
MFD_CLOEXEC = 1


@functools.cache
def _libc() -> ctypes.CDLL:
    libc, address, size = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p, ctypes.c_size_t
    libc.mmap.argtypes = [address, size, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    libc.mmap.restype, libc.munmap.argtypes = ctypes.c_ssize_t, [address, size]
    libc.madvise.argtypes = [address, size, ctypes.c_int]
    return libc


class PrivateMapping:
    """Unlike Python's own mappings, it holds no descriptor. It lasts as long as any array on it."""

    alive: ClassVar[set[int]] = set()
    _address = -1

    def __init__(self, descriptor: int | None, size: int) -> None:
        """Without a descriptor, it maps zeros."""
        if len(self.alive) >= MOST_MAPPINGS:
            raise OSError("too many mappings")
        access, self._unmap = mmap.PROT_READ | mmap.PROT_WRITE, _libc().munmap
        flags = mmap.MAP_PRIVATE | (mmap.MAP_ANONYMOUS if descriptor is None else 0)
        self._address = _libc().mmap(
            None, size, access, flags, -1 if descriptor is None else descriptor, 0
        )
        if self._address == -1:
            raise OSError(ctypes.get_errno(), "mmap failed")
        if descriptor is None:  # or a write next door could touch a huge page of this one
            _libc().madvise(self._address, size, mmap.MADV_NOHUGEPAGE)
        self.alive.add(self._address)
        self.size = size
        layout = {"shape": (size,), "typestr": "|u1", "version": 3}
        self.__array_interface__ = layout | {"data": (self._address, False)}

    def __del__(self) -> None:
        if self._address != -1:
            self.alive.discard(self._address)
            self._unmap(self._address, self.size)

    def as_array(self) -> Any:
        import numpy as np  # here, since even --help imports this module

        return np.asarray(self)

    def was_touched(self) -> bool:
        """Return whether any page has been read or written, by native code too. Linux only."""
        import numpy as np

        pages, first = -(-self.size // mmap.PAGESIZE), self._address // mmap.PAGESIZE
        descriptor = os.open("/proc/self/pagemap", os.O_RDONLY)
        try:
            flags = np.frombuffer(os.pread(descriptor, 8 * pages, 8 * first), np.uint64)
        finally:
            os.close(descriptor)
        return len(flags) != pages or bool((flags & np.uint64(PRESENT_OR_SWAPPED)).any())


def blank_file(size: int) -> int:
    """Return the descriptor of a file of zeros that takes no memory until it is written."""
    # Portable builds of Python lack os.memfd_create.
    if (descriptor := int(_libc().memfd_create(b"dlprof", MFD_CLOEXEC))) == -1:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    os.ftruncate(descriptor, size)
    return descriptor


@functools.cache
def shows_touches() -> bool:
    """Return whether `was_touched` works on this system."""
    with suppress(OSError, AttributeError), open(blank_file(mmap.PAGESIZE), "rb") as file:
        mapping = PrivateMapping(file.fileno(), mmap.PAGESIZE)
        return not (mapping.was_touched() or mapping.as_array()[0]) and mapping.was_touched()
    return False
