"""`dlprof.load_tensors`: reads safetensors with threads, straight into the tensors' memory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from dlprof.errors import DataError
from dlprof.storage.locations import Location, parse_location
from dlprof.storage.remote import RemotePath
from dlprof.tensorfiles.checkpoints import TensorEntry, checkpoint_files, read_header
from dlprof.tensorfiles.reading import ByteRange, allocate, copy_staged, run_on_chunks

# A tensor whose file offset is misaligned for its dtype is moved to a multiple of this.
ALIGNMENT = 64


def load_tensors(
    path: str | Path, device: str | int | torch.device = "cpu", pin_memory: bool = True
) -> dict[str, torch.Tensor]:
    """Load a safetensors file, or all the shards that an index or a folder names.
    `path` may be a URL, such as `s3://bucket/model.safetensors`.

    The tensors are ordinary and writable, and no longer depend on the file. On the CPU, a file's
    tensors share one buffer, which is freed when the last of them is. For a CUDA device the bytes
    pass through small staging buffers, which are pinned unless `pin_memory` is false.
    """
    place, device = parse_location(os.fspath(path)), torch.device(device)
    files = checkpoint_files(place).get("safetensors", []) if _is_sharded(place) else [place]
    if not files:
        raise DataError(f"{place} holds no safetensors file")
    # A header and its tensors must come from the same version of an object.
    files = [file.pinned() if isinstance(file, RemotePath) else file for file in files]
    headers = {file: read_header(file) for file in files}  # all of them, before any allocation
    _require_loadable(headers)
    tensors: dict[str, torch.Tensor] = {}
    for file, entries in headers.items():
        tensors |= _load(file, entries, device, pin_memory)
    return tensors


def _is_sharded(place: Location) -> bool:
    if isinstance(place, RemotePath) and place.suffix == ".safetensors":  # spares a request
        return False
    return place.suffix.lower() == ".json" or place.is_dir()


def _require_loadable(headers: dict[Location, list[TensorEntry]]) -> None:
    homes: dict[str, Location] = {}
    for file, entries in headers.items():
        for entry in entries:
            if not hasattr(torch, entry.dtype):
                raise DataError(
                    f"{file}: torch {torch.__version__} has no {entry.dtype} for {entry.name!r}"
                )
            if homes.setdefault(entry.name, file) != file:
                raise DataError(
                    f"{homes[entry.name]} and {file} both hold {entry.name!r}. Name one file"
                )


def _load(
    path: Location, entries: list[TensorEntry], device: torch.device, pin: bool
) -> dict[str, torch.Tensor]:
    if device.type != "cpu":
        return load_staged(path, entries, device, pin)
    offsets, pieces = _layout(entries)
    with read_in_background(path, pieces) as memory:  # the views are made meanwhile
        return {e.name: _view(memory, at, e) for e, at in zip(entries, offsets, strict=True)}


def load_staged(
    path: Location, entries: list[TensorEntry], device: torch.device, pin: bool
) -> dict[str, torch.Tensor]:
    """Load via staging buffers. Each tensor has its own aligned memory, saved and freed alone."""
    tensors = {
        e.name: torch.empty(e.shape, dtype=getattr(torch, e.dtype), device=device) for e in entries
    }
    targets = [
        (e.start, tensors[e.name].view(-1).view(torch.uint8)) for e in entries if e.end > e.start
    ]
    copy_staged(path, targets, pin)
    return tensors


def _layout(entries: list[TensorEntry]) -> tuple[list[int], list[ByteRange]]:
    """Return each tensor's offset in the buffer, and the file ranges that fill the buffer. The
    buffer mirrors the file, with padding wherever a tensor would be misaligned."""
    offsets, starts, shift = [], [(0, 0)], 0
    for entry in entries:
        if entry.end > entry.start and (entry.start + shift) % entry.item_bytes:
            shift += -(entry.start + shift) % ALIGNMENT
            starts.append((entry.start, entry.start + shift))
        offsets.append(entry.start + shift)
    ends = [source for source, _ in starts[1:]] + [entries[-1].end if entries else 0]
    return offsets, [ByteRange(s, t, end - s) for (s, t), end in zip(starts, ends, strict=True)]


def _view(memory: memoryview, offset: int, entry: TensorEntry) -> torch.Tensor:
    dtype, size = getattr(torch, entry.dtype), entry.end - entry.start
    if size == 0:
        return torch.empty(entry.shape, dtype=dtype, device="cpu")
    # A storage of its own on the shared memory, so that saving one tensor saves only it.
    flat = torch.frombuffer(memory, dtype=dtype, count=size // entry.item_bytes, offset=offset)
    return flat.view(entry.shape)


@contextmanager
def read_in_background(path: Location, pieces: list[ByteRange]) -> Iterator[memoryview]:
    """Yield memory that threads fill with `pieces`. It is complete once the block ends."""
    memory = allocate(pieces[-1].target + pieces[-1].size)
    with run_on_chunks(path, pieces, lambda file, piece: file.read(piece, memory)):
        yield memory
