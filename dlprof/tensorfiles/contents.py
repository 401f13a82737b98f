"""Pages in the tensors that a checkpoint reader returned, and checks them against the file."""

import io
import math
import pickle
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from dlprof.errors import DataError, first_line
from dlprof.instrument.objects.batches import members
from dlprof.storage.locations import Location
from dlprof.tensorfiles.checkpoints import read_header

PAGE = 4096
CHUNK_BYTES = 1 << 24

Digests = dict[str, tuple[str, tuple[int, ...], int]]  # by name: dtype, shape and checksum


def named_tensors(value: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    for key, part in members(value) or ():
        yield from named_tensors(part, f"{name}.{key}" if name else str(key))


def touch_pages(tensors: list[torch.Tensor]) -> None:
    """Read a byte of every page, since a mapped file is not loaded until then."""
    for tensor in tensors:
        if tensor.is_cpu and tensor.layout is torch.strided and tensor.numel():
            storage = tensor.untyped_storage()
            start = tensor.data_ptr() - storage.data_ptr()
            reach = sum(
                (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            data = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
            own = data[start : start + (reach + 1) * tensor.element_size()]
            own[::PAGE].max(initial=own[-1])


def maps_file(tensors: list[torch.Tensor]) -> bool | None:
    """Return whether any tensor is only a memory-mapped view of a file, or None if unknown."""
    with suppress(OSError):
        lines = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
        spans = [
            [int(end, 16) for end in line.split()[0].split("-")]
            for line in lines
            if " /" in line and not line.endswith("(deleted)")
        ]
        addresses = [t.data_ptr() for t in tensors if t.is_cpu and t.layout is torch.strided]
        return any(low <= address < high for low, high in spans for address in addresses)
    return None


def digests(loaded: Any) -> Digests:
    return {name: _digest(tensor) for name, tensor in named_tensors(loaded)}


def file_digests(path: Location, kind: str) -> Digests:
    """Return the digests that a reader of this format must match. A pt file needs torch.load."""
    if kind == "pt":
        return digests(_load_safely(path))
    if kind == "bytes":
        size = path.stat().st_size
        with path.open("rb") as file:
            return {"": ("uint8", (size,), _checksum(file, 0, size))}
    entries = read_header(path)
    with path.open("rb") as file:
        return {e.name: (e.dtype, e.shape, _checksum(file, e.start, e.end)) for e in entries}


def tensor_bytes(found: Digests) -> int:
    """Return the bytes in the tensors' elements. A dtype that torch lacks counts as its widest."""
    return sum(
        math.prod(shape) * getattr(torch, dtype, torch.complex128).itemsize
        for dtype, shape, _ in found.values()
    )


def _load_safely(path: Location) -> Any:
    try:
        file = path if isinstance(path, Path) else io.BytesIO(path.read_bytes())
        return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        found = re.search(r"Unsupported global: (GLOBAL )?(\S+)", str(error))
        why = f"it holds a {found[2]}" if found else first_line(error)[:200]
        raise DataError(
            f"{path} does not load with weights_only=True, the only way that dlprof loads it "
            f"({why}). Save just its tensors to a new file"
        ) from None
    except (RuntimeError, EOFError) as error:
        why = first_line(error)[:200] or "it ends too early"
        raise DataError(f"torch.load cannot read {path}: {why}") from None


def difference(found: Digests, expected: Digests) -> str | None:
    if len(expected) == 1 and list(found) == [""]:  # a file's only tensor needs no name
        found = dict(zip(expected, found.values(), strict=True))
    for name in sorted(expected.keys() | found.keys()):
        if name not in found or name not in expected:
            return f"{name!r} is {'missing' if name in expected else 'not in the file'}"
        for what, ours, theirs in zip(
            ("dtype", "shape", "content"), found[name], expected[name], strict=True
        ):
            if ours != theirs:
                return f"the {what} of {name!r} differs from the file's"
    return None


def _digest(tensor: torch.Tensor) -> tuple[str, tuple[int, ...], int]:
    plain = torch.empty(0) if tensor.is_meta else tensor.detach().cpu()
    plain = (
        plain.int_repr() if plain.is_quantized else plain.to_dense().resolve_conj().resolve_neg()
    )
    # A lone element counts as contiguous whatever its stride, which a view as bytes refuses.
    flat = plain.contiguous().as_strided((plain.numel(),), (1,))
    data = flat.view(torch.uint8).numpy() if plain.numel() else np.empty(0)
    return str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), zlib.crc32(data.data)


def _checksum(file: BinaryIO, start: int, end: int) -> int:
    checksum = 0
    file.seek(start)
    while start < end and (chunk := file.read(min(CHUNK_BYTES, end - start))):
        checksum, start = zlib.crc32(chunk, checksum), start + len(chunk)
    return checksum
