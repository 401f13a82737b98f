"""Pickles a batch with its small tensors in one buffer. Each arrives with a storage of its own."""

import io
import pickle
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import accumulate
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch

from dlprof.fixes.handover import buffers
from dlprof.fixes.layout import span
from dlprof.records import group

# Above this, copying a tensor once more costs as much as a shared-memory file of its own.
SMALL_BYTES = 256 << 10
PIPE_BYTES = 32 << 10  # up to this much is sent inside the pickle
ALIGNMENT = 16


class Parts(NamedTuple):
    skeleton: bytes  # the pickled batch, with a number for each tensor
    tensors: list[torch.Tensor]
    packed: list[torch.Tensor]  # those of them that are better off in the buffer


@dataclass(frozen=True)
class Packed:
    """Wraps a batch so that it is pickled with one buffer. Unpickling gives the batch itself."""

    batch: Any

    def __reduce__(self) -> tuple[Any, ...]:
        skeleton, tensors, packed = split_batch(self.batch)
        numbers = {id(tensor): number for number, tensor in enumerate(tensors)}
        groups = list(group(packed, lambda each: each.dtype).values())
        sizes = (-(-sum(each.nbytes for each in own) // ALIGNMENT) * ALIGNMENT for own in groups)
        *starts, size = accumulate(sizes, initial=0)
        carrier, room = buffers.lend(size) if size > PIPE_BYTES else (bytearray(size),) * 2
        runs, unpacked = [], list[Any](tensors)
        for own, start in zip(groups, starts, strict=True):
            dense = [each if each.is_contiguous() else each.clone() for each in own]
            counts = [each.numel() for each in dense]
            run = _Run(start, own[0].dtype, counts, [])
            torch.cat(
                [e.as_strided((n,), (1,)) for e, n in zip(dense, counts, strict=True)],
                out=run.inside(room),
            )
            for tensor, laid_out in zip(own, dense, strict=True):
                unpacked[number := numbers[id(tensor)]] = None
                run.layouts.append((number, tuple(laid_out.shape), laid_out.stride()))
            runs.append(run)
        return _unpacked, (skeleton, carrier, runs, unpacked)


class _Run(NamedTuple):
    """The tensors of one type, one after another in the buffer."""

    start: int
    dtype: torch.dtype
    counts: list[int]
    layouts: list[tuple[int, tuple[int, ...], tuple[int, ...]]]  # number, shape and strides

    def inside(self, buffer: Any) -> torch.Tensor:
        return torch.frombuffer(buffer, dtype=self.dtype, count=sum(self.counts), offset=self.start)


def _unpacked(skeleton: bytes, carrier: Any, runs: list[_Run], tensors: list[Any]) -> Any:
    is_lent = isinstance(carrier, buffers.BufferHandle)
    with buffers.borrowed(carrier) if is_lent else nullcontext(carrier) as buffer:
        for run in runs:
            copies = torch.ops.aten.split_with_sizes_copy(run.inside(buffer), run.counts)
            for copy, (number, shape, strides) in zip(copies, run.layouts, strict=True):
                tensors[number] = copy if copy.shape == shape else copy.as_strided_(shape, strides)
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


def split_batch(batch: Any) -> Parts:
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
    """Return the ids of the tensors that share memory, and must still share it on arrival."""
    found: set[int] = set()
    reach, furthest = 0, 0
    for tensor in sorted(tensors, key=torch.Tensor.data_ptr):
        start, end = span(tensor)
        if start < reach:
            found |= {id(tensor), furthest}
        if end > reach:
            reach, furthest = end, id(tensor)
    return found
