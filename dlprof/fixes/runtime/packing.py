"""Pickles a batch with its small tensors in one buffer. Each arrives with a storage of its own."""

import io
import math
import pickle
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import accumulate
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch

from dlprof.fixes.runtime import buffers

# Above this, copying a tensor once more costs as much as a shared-memory file of its own.
SMALL_BYTES = 256 << 10
ALIGNMENT = 16

Layout = tuple[int, torch.dtype, tuple[int, ...], tuple[int, ...]]


class Parts(NamedTuple):
    skeleton: bytes  # the pickled batch, with a number for each tensor
    tensors: list[torch.Tensor]
    packed: list[torch.Tensor]  # those of them that are better off in the buffer


@dataclass(frozen=True)
class Packed:
    """Unpickling it gives the batch."""

    batch: Any

    def __reduce__(self) -> tuple[Any, ...]:
        skeleton, tensors, packed = taken_apart(self.batch)
        sizes = (-(-each.nbytes // ALIGNMENT) * ALIGNMENT for each in packed)
        *starts, size = accumulate(sizes, initial=0)
        carrier = buffers.lend(size) if size > SMALL_BYTES else bytearray(size)  # for the pipe
        layouts, buffer = {}, _bytes_in(carrier)
        for tensor, start in zip(packed, starts, strict=True):
            dense = tensor if tensor.is_contiguous() else tensor.clone()
            layouts[id(tensor)] = layout = start, dense.dtype, tuple(dense.shape), dense.stride()
            _placed(buffer, *layout).copy_(dense)
        return _unpacked, (skeleton, carrier, [layouts.get(id(each), each) for each in tensors])


def _bytes_in(carrier: torch.Tensor | bytearray) -> Any:
    return buffers.contents(carrier).numpy() if isinstance(carrier, torch.Tensor) else carrier


def _placed(buffer: Any, start: int, dtype: torch.dtype, shape: Any, strides: Any) -> torch.Tensor:
    flat = torch.frombuffer(buffer, dtype=dtype, count=math.prod(shape), offset=start)
    return flat.as_strided(shape, strides)


def _unpacked(skeleton: bytes, carrier: Any, entries: list[Layout | torch.Tensor]) -> Any:
    buffer = _bytes_in(carrier)
    with buffers.borrowed(carrier) if isinstance(carrier, torch.Tensor) else nullcontext():
        tensors = [_placed(buffer, *e).clone() if isinstance(e, tuple) else e for e in entries]
    return _Unpickler(skeleton, tensors).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, skeleton: bytes, tensors: list[Any]) -> None:
        super().__init__(io.BytesIO(skeleton))
        self._tensors = tensors

    def persistent_load(self, number: int) -> Any:
        return self._tensors[number]


class _Pickler(ForkingPickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: dict[int, tuple[int, torch.Tensor]] = {}

    def persistent_id(self, value: Any) -> int | None:
        if not issubclass(type(value), torch.Tensor):
            return None
        return self.tensors.setdefault(id(value), (len(self.tensors), value))[0]


def taken_apart(batch: Any) -> Parts:
    pickler = _Pickler(file := io.BytesIO())
    pickler.dump(batch)
    tensors = [tensor for _, tensor in pickler.tensors.values()]
    plain = list(filter(_is_plain, tensors))
    shared = _overlapping(plain)
    packed = [
        each
        for each in plain
        if id(each) not in shared and (each.nbytes <= SMALL_BYTES or is_a_small_part(each))
    ]
    return Parts(file.getvalue(), tensors, packed)


def is_a_small_part(tensor: torch.Tensor) -> bool:
    return tensor.untyped_storage().nbytes() > max(SMALL_BYTES, 2 * tensor.nbytes)


def _is_plain(tensor: torch.Tensor) -> bool:
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided:
        return False
    is_special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested
    is_special = is_special or tensor.is_conj() or tensor.is_neg()
    return tensor.is_cpu and not is_special and tensor.numel() > 0


def _overlapping(tensors: list[torch.Tensor]) -> set[int]:
    """A change to one of these shows in another, and must still do so when they have arrived."""
    found: set[int] = set()
    reach, furthest = 0, 0
    for tensor in sorted(tensors, key=torch.Tensor.data_ptr):
        start, size = tensor.data_ptr(), tensor.nbytes
        if not tensor.is_contiguous():
            steps = sum(
                (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            size = (steps + 1) * tensor.element_size()
        if start < reach:
            found |= {id(tensor), furthest}
        if start + size > reach:
            reach, furthest = start + size, id(tensor)
    return found
