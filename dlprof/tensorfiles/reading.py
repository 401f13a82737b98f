"""Reads parts of a file into memory, or onto a device, as fast as the storage allows."""

import errno
import mmap
import os
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from dlprof.errors import DataError
from dlprof.storage.locations import Location
from dlprof.storage.remote import RemotePath
from dlprof.system import pagecache
from dlprof.system.machine import allowed_cpus

HUGE_PAGE = 2 << 20
BLOCK = 4096  # O_DIRECT needs offsets, lengths and addresses that are multiples of this
CHUNK_BYTES = 8 << 20
# Copying from the page cache is bound by cores, and reading a disk by the requests in flight.
MAX_THREADS = 16
DISK_THREADS = 8
# Object stores limit each connection, so their bandwidth comes from many.
REMOTE_THREADS = 16


class ByteRange(NamedTuple):
    source: int  # offset in the file
    target: int  # offset in the buffer
    size: int


def allocate(size: int) -> memoryview:
    """Return untouched memory, aligned to and backed by huge pages where the system has them.
    Filling ordinary pages costs a fault for every 4 KiB, which takes longer than the copy."""
    private = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    size = -(-max(1, size) // BLOCK) * BLOCK
    if size < HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return memoryview(mmap.mmap(-1, size, private))
    memory = mmap.mmap(-1, size + HUGE_PAGE, private)
    start = -pagecache.address_of(memory) % HUGE_PAGE
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE, start, size // HUGE_PAGE * HUGE_PAGE)
    return memoryview(memory)[start : start + size]


def split_into_chunks(pieces: list[ByteRange]) -> list[ByteRange]:
    """Split the ranges into chunks. A small file gets small ones, so that all threads get work."""
    whole = sum(piece.size for piece in pieces)
    most = min(CHUNK_BYTES, -(-whole // (MAX_THREADS * HUGE_PAGE)) * HUGE_PAGE) or 1
    return [
        ByteRange(source + done, target + done, min(most, size - done))
        for source, target, size in pieces
        for done in range(0, size, most)
    ]


class LocalFile:
    """Reads ranges of a local file. A cold one bypasses the page cache, which saves a copy."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._plain = path.open("rb", buffering=0)
        self._direct: int | None = None
        self._is_direct = False
        cached = pagecache.cached_share(path)
        is_cold = cached is not None and cached < 0.5
        if is_cold and hasattr(os, "O_DIRECT"):
            with suppress(OSError):  # not every filesystem has it
                self._direct, self._is_direct = os.open(path, os.O_RDONLY | os.O_DIRECT), True
        self.threads = min(MAX_THREADS, max(len(allowed_cpus()), DISK_THREADS * is_cold))

    def read(self, piece: ByteRange, buffer: memoryview) -> None:
        """Read `piece` into `buffer`, which must be aligned and a whole number of blocks long."""
        source, target, size = piece
        end = target + size
        while target < end:
            count = self._read_some(source, target, end, buffer)
            if not count:
                raise DataError(f"{self._path} was truncated while it was being read")
            source, target = source + count, target + count

    def close(self) -> None:
        self._plain.close()
        if self._direct is not None:
            os.close(self._direct)

    def _read_some(self, source: int, target: int, end: int, buffer: memoryview) -> int:
        blocks = (end - target) // BLOCK * BLOCK
        if self._direct and self._is_direct and blocks and not (source % BLOCK or target % BLOCK):
            try:
                return os.preadv(self._direct, [buffer[target : target + blocks]], source)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                    raise
                self._is_direct = False
        return os.preadv(self._plain.fileno(), [buffer[target:end]], source)


class RemoteFile:
    """Reads ranges of a remote object, all from the same version of it."""

    threads = REMOTE_THREADS

    def __init__(self, path: RemotePath) -> None:
        self._path = path.pinned()

    def read(self, piece: ByteRange, buffer: memoryview) -> None:
        self._path.read_into(buffer[piece.target : piece.target + piece.size], piece.source)

    def close(self) -> None:
        """Do nothing, since the connections belong to the store."""


@contextmanager
def run_on_chunks(
    path: Location,
    pieces: list[ByteRange],
    work: Callable[[LocalFile | RemoteFile, ByteRange], None],
) -> Iterator[None]:
    """Run `work` on each chunk in threads while the block runs, and wait for them at its end."""
    file = RemoteFile(path) if isinstance(path, RemotePath) else LocalFile(path)
    parts = split_into_chunks(pieces)
    pool = ThreadPoolExecutor(file.threads, "dlprof read")
    try:
        pending = [pool.submit(work, file, part) for part in parts[1:]]
        yield
        for part in parts[:1]:  # a small file needs no thread at all
            work(file, part)
        for each in pending:
            each.result()
    finally:
        pool.shutdown(cancel_futures=True)
        file.close()


def copy_staged(path: Location, targets: list[tuple[int, torch.Tensor]], pin: bool) -> None:
    """Fill `targets`, pairs of a file offset and a uint8 tensor that are adjacent in the file.

    Each thread reads into one of its two staging buffers while the other is being copied.
    """
    if not targets:
        return
    starts, (last_start, last) = [start for start, _ in targets], targets[-1]
    stream = torch.cuda.current_stream(last.device) if last.is_cuda else None
    is_asynchronous = pin and last.is_cuda
    caller, own = threading.get_ident(), threading.local()

    def staging() -> tuple[torch.Tensor, Any]:
        if is_asynchronous:
            pinned = torch.empty(CHUNK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
            return pinned, torch.cuda.Event()
        return torch.frombuffer(allocate(CHUNK_BYTES), dtype=torch.uint8), None

    def copy(file: LocalFile | RemoteFile, piece: ByteRange) -> None:
        if not hasattr(own, "turns"):
            if stream and threading.get_ident() != caller:
                # A new thread starts on GPU 0. Leave it for good, or it makes a context there.
                torch.cuda.set_device(last.device)
                torch.cuda.set_stream(stream)
            own.turns = [staging(), staging()]
        own.turns.reverse()
        host, copied = own.turns[0]
        if copied:
            copied.synchronize()
        file.read(piece._replace(target=0), memoryview(host.numpy().data))
        begin, end = piece.source, piece.source + piece.size
        # A tensor made under inference mode can be written only under it, which is per thread.
        with torch.inference_mode(last.is_inference()):
            for start, target in targets[
                bisect_right(starts, begin) - 1 : bisect_right(starts, end - 1)
            ]:
                low, high = max(begin, start), min(end, start + len(target))
                target[low - start : high - start].copy_(
                    host[low - begin : high - begin], is_asynchronous
                )
        if copied:
            copied.record(stream)

    whole = ByteRange(starts[0], 0, last_start + len(last) - starts[0])
    with torch.cuda.device(last.device.index if stream else -1), run_on_chunks(path, [whole], copy):
        pass
    if stream:
        stream.synchronize()
