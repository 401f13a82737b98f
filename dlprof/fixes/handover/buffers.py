"""Carries bytes to the main process in shared memory, which a worker reuses once it has been read.

New shared memory costs ten times as much as a copy, since each of its pages has to fault. And to
get its descriptor, the main process has to wait for a thread of the busy worker.
"""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch

from dlprof.fixes.layout import memory_order

MOST_KEPT = 4
HEADER = 64  # its first byte is 1 until the main process has read the rest
ROOM_TO_GROW = 1.25


class BufferHandle(NamedTuple):
    """Names a worker's buffer for the main process. It carries the buffer only the first time."""

    worker: int
    slot: int | None  # None for a buffer that is used once
    buffer: torch.Tensor | None


_own: dict[int, torch.Tensor] = {}  # in a worker, by slot
_workers: dict[int, dict[int, torch.Tensor]] = {}  # in the main process, by their ids
os.register_at_fork(after_in_child=_own.clear)
os.register_at_fork(after_in_child=_workers.clear)


def lend(size: int) -> tuple[BufferHandle, np.ndarray]:
    """In a worker, return a handle for the main process and `size` shared bytes to fill."""
    # Batches are pickled by their queue's thread. Anything else may be meant for another process.
    slots = range(0 if threading.current_thread() is threading.main_thread() else MOST_KEPT)
    slot = next((each for each in slots if each not in _own or not _own[each].numpy()[0]), None)
    new = None
    if slot is not None and slot in _own and len(_own[slot]) >= HEADER + size:
        buffer = _own[slot]
    else:
        room = HEADER + round(size * (1 if slot is None else ROOM_TO_GROW))
        buffer = new = torch.empty(room, dtype=torch.uint8).share_memory_()
        if slot is not None:
            _own[slot] = buffer
    buffer.numpy()[0] = 1
    return BufferHandle(os.getpid(), slot, new), buffer.numpy()[HEADER : HEADER + size]


@contextmanager
def borrowed(handle: BufferHandle) -> Iterator[np.ndarray]:
    """In the main process, yield the lent bytes and any slack. Keep no view after the block."""
    worker, slot, buffer = handle
    if buffer is None:
        assert slot is not None
        buffer = _workers[worker][slot]
    elif slot is not None:
        for ended in [each for each in list(_workers) if not psutil.pid_exists(each)]:
            _workers.pop(ended, None)
        _workers.setdefault(worker, {})[slot] = buffer
    yield buffer.numpy()[HEADER:]
    buffer.numpy()[0] = 0


LARGE_BYTES = 1 << 20
CHUNK = 1 << 15  # NumPy widens the pixels to indices, and so many stay in the CPU's cache


class Arrival(NamedTuple):
    """Where a batch's floats are to be made: on a device, or in pinned or ordinary host memory."""

    device: str | None = None
    is_pinned: bool = False


def reduce_pixels(
    pixels: torch.Tensor, table: np.ndarray, arrival: Arrival, axis: int | None
) -> tuple[Any, ...]:
    """Return a pickle reduction that sends dense `pixels` as bytes, and expands them on arrival."""
    if pixels.nbytes < LARGE_BYTES:
        return expand_pixels, (pixels, table, arrival, axis)
    handle, room = lend(pixels.nbytes)
    room[...] = pixels.as_strided((pixels.numel(),), (1,)).numpy()
    return _from_buffer, (handle, pixels.shape, pixels.stride(), table, arrival, axis)


def _from_buffer(handle: BufferHandle, shape: Any, strides: Any, *expansion: Any) -> Any:
    with borrowed(handle) as contents:
        return expand_pixels(torch.from_numpy(contents).as_strided(shape, strides), *expansion)


def expand_pixels(
    pixels: torch.Tensor, table: Any, arrival: Arrival, axis: int | None = -3
) -> torch.Tensor:
    """Look up each byte in `table`, whose rows go along `axis`. The layout stays."""
    order, table = memory_order(pixels.stride()), np.asarray(table)
    packed = pixels.permute(order).contiguous()
    before = 0 if axis is None else order.index(axis % pixels.ndim)
    planes = packed.view(packed.shape[:before].numel(), len(table), -1)
    expanded = _expand_planes(planes, table, arrival).view(packed.shape)
    return expanded if order == sorted(order) else expanded.permute(np.argsort(order).tolist())


def _expand_planes(pixels: torch.Tensor, table: np.ndarray, arrival: Arrival) -> torch.Tensor:
    if arrival.device and arrival.device.startswith("cuda"):
        with torch.cuda.device(arrival.device):
            return _expanded_on_cuda(pixels[..., None], torch.from_numpy(table))
    if arrival.device:
        return expand_on_device(arrival.device, pixels[..., None], torch.from_numpy(table))
    if arrival.is_pinned:
        result = torch.empty(pixels.shape, dtype=torch.from_numpy(table).dtype, pin_memory=True)
        target = result.numpy()
    else:  # NumPy asks for huge pages, which makes this three times as fast
        result = torch.from_numpy(target := np.empty(pixels.shape, table.dtype))
    source = pixels.numpy()
    if (table == np.arange(256)).all():
        target[...] = source
        return result
    if table.dtype == np.float32 and source.shape[2] % 2 == 0:
        table, source, target = _for_pairs(table.tobytes()), source.view("<u2"), target.view("u8")
    images = max(1, CHUNK // source.shape[2])
    for start in range(0, len(source), images):
        for channel, values in enumerate(table):
            for at in range(0, source.shape[2], CHUNK):
                part = slice(start, start + images), channel, slice(at, at + CHUNK)
                values.take(source[part], out=target[part], mode="wrap")
    return result


@functools.lru_cache(8)
def _for_pairs(table: bytes) -> np.ndarray:
    """Return a table that looks up two pixels at once, which takes half the time."""
    values = np.frombuffer(table, np.float32).reshape(-1, 256)
    pairs = np.stack(np.broadcast_arrays(values[:, None, :], values[:, :, None]), axis=-1)
    return np.ascontiguousarray(pairs).view("u8").reshape(len(values), -1)


def expand_on_device(device: str, pixels: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """Convert `pixels` to floats on `device` by table, as a GPU rounds divisions differently."""
    pixels, table = (each.to(device, non_blocking=device == "cuda") for each in (pixels, table))
    starts = 256 * torch.arange(len(table), dtype=torch.int32, device=device).view(-1, 1, 1)
    return table.flatten().index_select(0, (pixels + starts).flatten()).view(pixels.shape)


def _expanded_on_cuda(pixels: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """Convert on a private stream, whose memory is reused only once the GPU is done with it.

    The script takes the results for host tensors, so it may read them on any stream, unannounced.
    """
    pixels, table = pixels.pin_memory(), table.pin_memory()
    stream = _own_stream(torch.cuda.current_device())
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        floats = expand_on_device("cuda", pixels, table)
    stream.synchronize()
    return floats


@functools.cache
def _own_stream(index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(index)
