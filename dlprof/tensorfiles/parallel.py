"""`dlprof.load_tensors`: reads safetensors with threads, straight into the tensors' memory."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from dlprof.errors import DataError
from dlprof.tensorfiles.checkpoints import checkpoint_files
from dlprof.tensorfiles.header import Entry, read_header
from dlprof.tensorfiles.reading import CHUNK_BYTES, File, Piece, allocate, in_threads

# Where a tensor is moved to, if its place in the file does not suit its type.
ALIGNMENT = 64


def load_tensors(
    path: str | Path, device: str | int | torch.device = "cpu", pin_memory: bool = True
) -> dict[str, torch.Tensor]:
    """Load a safetensors file, or all the shards that an index or a folder names.

    A file's tensors view one buffer, which is freed when the last of them is. They are ordinary,
    writable tensors that no longer depend on the file. For a CUDA device the bytes pass through
    small staging buffers, which are pinned unless `pin_memory` is false.
    """
    path, device = Path(path).expanduser(), torch.device(device)
    is_sharded = path.is_dir() or path.suffix.lower() == ".json"
    files = checkpoint_files(path).get("safetensors", []) if is_sharded else [path]
    if not files:
        raise DataError(f"{path} holds no safetensors file")
    headers = {file: read_header(file) for file in files}  # all of them, before any allocation
    _require_loadable(headers)
    tensors: dict[str, torch.Tensor] = {}
    for file, entries in headers.items():
        tensors |= _load(file, entries, device, pin_memory)
    return tensors


def _require_loadable(headers: dict[Path, list[Entry]]) -> None:
    homes: dict[str, Path] = {}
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
    path: Path, entries: list[Entry], device: torch.device, pin: bool
) -> dict[str, torch.Tensor]:
    offsets, pieces = _layout(entries)
    size = pieces[-1].target + pieces[-1].size
    with filling(path, pieces, size, device, pin) as buffer:  # the views are made meanwhile
        return {
            e.name: _view(buffer, offset, e, device)
            for e, offset in zip(entries, offsets, strict=True)
        }


def _layout(entries: list[Entry]) -> tuple[list[int], list[Piece]]:
    """Each tensor's offset in the buffer, and the runs of the file that fill it. The buffer is
    the file itself, with padding put in wherever a tensor would be misaligned."""
    offsets, starts, shift = [], [(0, 0)], 0
    for entry in entries:
        if entry.end > entry.start and (entry.start + shift) % entry.item_bytes:
            shift += -(entry.start + shift) % ALIGNMENT
            starts.append((entry.start, entry.start + shift))
        offsets.append(entry.start + shift)
    ends = [source for source, _ in starts[1:]] + [entries[-1].end if entries else 0]
    return offsets, [Piece(s, t, end - s) for (s, t), end in zip(starts, ends, strict=True)]


def _view(buffer: Any, offset: int, entry: Entry, device: torch.device) -> torch.Tensor:
    dtype, size = getattr(torch, entry.dtype), entry.end - entry.start
    if size == 0:
        return torch.empty(entry.shape, dtype=dtype, device=device)
    if isinstance(buffer, torch.Tensor):
        return buffer[offset : offset + size].view(dtype).view(entry.shape)
    # A storage of its own on the shared memory, so that saving one tensor saves only it.
    return torch.frombuffer(
        buffer, dtype=dtype, count=size // entry.item_bytes, offset=offset
    ).view(entry.shape)


@contextmanager
def filling(
    path: Path, pieces: list[Piece], size: int, device: torch.device, pin: bool
) -> Iterator[Any]:
    """A buffer on the device, which holds the pieces once the block has ended."""
    if device.type == "cpu":
        memory = allocate(size)
        with in_threads(path, pieces, lambda file, piece: file.read(piece, memory)):
            yield memory
    else:
        with staged(
            path, pieces, torch.empty(size, dtype=torch.uint8, device=device), pin
        ) as buffer:
            yield buffer


@contextmanager
def staged(
    path: Path, pieces: list[Piece], buffer: torch.Tensor, pin: bool
) -> Iterator[torch.Tensor]:
    """Each thread reads into one of its two staging buffers while the other is being copied."""
    is_asynchronous = pin and buffer.is_cuda
    stream = torch.cuda.current_stream(buffer.device) if is_asynchronous else None
    own = threading.local()

    def staging() -> tuple[torch.Tensor, Any]:
        if is_asynchronous:
            return torch.empty(CHUNK_BYTES, dtype=torch.uint8, pin_memory=True), torch.cuda.Event()
        return torch.frombuffer(allocate(CHUNK_BYTES), dtype=torch.uint8), None

    def copy(file: File, piece: Piece) -> None:
        own.turns = own.turns[::-1] if hasattr(own, "turns") else [staging(), staging()]
        host, copied = own.turns[0]
        if copied:
            copied.synchronize()
        file.read(piece._replace(target=0), memoryview(host.numpy().data))
        # A tensor made under inference mode can be written only under it, and that is by thread.
        with (
            torch.inference_mode(buffer.is_inference()),
            torch.cuda.stream(stream) if stream else nullcontext(),
        ):
            buffer[piece.target : piece.target + piece.size].copy_(
                host[: piece.size], is_asynchronous
            )
            if copied:
                copied.record(stream)

    with in_threads(path, pieces, copy):
        yield buffer
    if stream:
        stream.synchronize()
