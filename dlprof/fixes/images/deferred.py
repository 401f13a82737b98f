"""Tensors that stay uint8 until their values are used, or they reach the main process.

A cast, and arithmetic with constants, map each byte of a channel to one number. Run on all 256
bytes, they give a table, so the numbers are bit for bit the user's own. Crops and flips are done on
the bytes. `casts.py` finds where such tensors begin.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple, TypeGuard

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from dlprof.fixes.handover.buffers import Arrival, expand_pixels, reduce_pixels

DTYPES = (torch.float32, torch.float16, torch.float64, torch.int64, torch.int32)
METADATA_QUERIES = {
    *("shape", "dtype", "device", "ndim", "size", "dim", "numel", "__len__", "stride"),
    *("is_contiguous", "is_floating_point", "is_cuda", "is_cpu"),
}
CASTS = {"float", "half", "double", "long", "int", "to", "type"}
ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "rsub", "radd", "rmul", "clamp", "clip"}
VIEWS = {"permute", "transpose", "movedim", "squeeze", "unsqueeze", "narrow", "select", "getitem"}
RESHAPES, COPIES = {"reshape", "view"}, {"clone", "contiguous", "flip"}
FEWEST_LEVELS = 64  # with fewer, it may be a mask, whose soft edges rounding would remove
SMOOTH = ("bilinear", "bicubic")

# Set while samples are being read, also in the threads that overlap them.
arrival: ContextVar[Arrival | None] = ContextVar("arrival", default=None)
# Set where floats may be resized as bytes, which is only close. It is told of each such resize.
on_resize: ContextVar[Callable[[], object] | None] = ContextVar("on_resize", default=None)


class LookupTable(NamedTuple):
    values: torch.Tensor  # rows x 256
    axis: int | None  # of the pixels, along which the rows go. None if there is only one
    kind: type[torch.Tensor] = torch.Tensor


@dataclass
class _Storage:
    """What a deferred tensor shares with its views. Nothing ever writes to `pixels`."""

    pixels: torch.Tensor
    table: LookupTable
    real: torch.Tensor | None = None
    users: list[weakref.ref["Pending"]] = field(default_factory=list)


class Pending(torch.Tensor):
    """A tensor held as uint8 pixels and a table. With no storage, all reads go through it."""

    pixels: torch.Tensor
    kind: type[torch.Tensor]
    arrival: Arrival
    _storage: _Storage
    _rows: torch.Tensor | None  # of a view: each pixel's row in the storage's table
    _real: torch.Tensor | None

    @staticmethod
    def __new__(cls: Any, pixels: torch.Tensor, table: LookupTable, to: Arrival) -> "Pending":
        self: Pending = torch.Tensor._make_wrapper_subclass(
            cls, pixels.shape, pixels.stride(), dtype=table.values.dtype
        )
        vars(self).update(pixels=pixels, kind=table.kind, arrival=to, _real=None)
        self._join(_Storage(pixels, table), None)
        return self

    def _join(self, storage: _Storage, rows: torch.Tensor | None) -> "Pending":
        vars(self).update(_storage=storage, _rows=rows)
        storage.users.append(weakref.ref(self))
        return self

    @property
    def table(self) -> LookupTable:
        values, axis, _ = self._storage.table
        if (rows := self._rows) is not None:
            axes = [nth for nth, step in enumerate(rows.stride()) if step and rows.shape[nth] > 1]
            line = rows[tuple(slice(None) if nth in axes else 0 for nth in range(rows.ndim))]
            values, axis = values[line.reshape(-1)], next(iter(axes), None)
        return LookupTable(values, axis, self.kind)

    def mapped(self, table: LookupTable, is_in_place: bool) -> "Pending | None":
        """Return these pixels with another table, or None if a view would have to change too."""
        if not is_in_place:
            return Pending(self.dense()[0], table, self.arrival)
        if sum(each() is not None for each in self._storage.users) > 1:
            return None
        return self._join(_Storage(self.pixels, table), None)

    def viewed(self, view: Any, kind: type[torch.Tensor] = torch.Tensor) -> "Pending":
        """Return `view(self)`, which shares any later write with this tensor."""
        table, rows = self._storage.table, self._rows
        if rows is None and table.axis is not None:
            shape = [-1 if nth == table.axis else 1 for nth in range(self.pixels.ndim)]
            rows = torch.arange(len(table.values)).view(shape).expand(self.pixels.shape)
        viewed = Pending(view(self.pixels), table._replace(kind=kind), self.arrival)
        return viewed._join(self._storage, None if rows is None else view(rows))

    def dense(self) -> tuple[torch.Tensor, LookupTable]:
        """Return the pixels without gaps, in the layout that a new tensor would get from them."""
        pixels = self.pixels
        is_whole = pixels.untyped_storage().nbytes() == pixels.numel()
        return pixels if is_whole else pixels.clone(), self.table

    def computed(self) -> torch.Tensor:
        """Return the tensor that this one stands for."""
        storage, pixels = self._storage, self.pixels
        if storage.real is None:
            whole, (values, axis, _) = storage.pixels, storage.table
            storage.real = real = expand_pixels(whole, values, Arrival(), axis)
            if real.stride() != whole.stride():  # randn_like() and sums depend on the layout
                storage.real = real.new_empty_strided(whole.shape, whole.stride()).copy_(real)
        if self._real is None:
            start = pixels.storage_offset() - storage.pixels.storage_offset()
            real = storage.real.as_strided(pixels.shape, pixels.stride(), start)
            self._real = real if self.kind is torch.Tensor else real.as_subclass(self.kind)
        return self._real

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        name = getattr(getattr(func, "__self__", None) or func, "__name__", "")
        if is_deferred(first) and name in METADATA_QUERIES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if func is torch.stack and args[1:] in ((), (0,)) and kwargs in ({}, {"dim": 0}):
            if args and _are_alike(args[0]):
                return _stacked(args[0])
        elif is_deferred(first) and first.kind is torch.Tensor:
            with suppress(RuntimeError, TypeError, IndexError):  # the real one will say why
                if (result := _on_bytes(func, first, args[1:], kwargs)) is not None:
                    return result
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = with_real_tensors((args, kwargs or {}))
        return func(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The class of the real tensor, so that `isinstance(image, tv_tensors.Image)` holds."""
        return self.kind

    def dlprof_as_sent(self) -> torch.Tensor:
        """Return the tensor to be sent, so that the probes measure it without making it real."""
        return self.pixels if self._storage.real is None else self.computed()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.computed().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.computed().clone()


def is_deferred(value: Any) -> TypeGuard[Pending]:
    return type(value) is Pending and value._storage.real is None


def with_real_tensors(values: Any) -> Any:
    return tree_map_only(Pending, Pending.computed, values)


def restore_image(pixels: torch.Tensor, table: LookupTable) -> torch.Tensor:
    """Return a cached image as the transforms would now give it: deferred, or real."""
    image = Pending(pixels, table, (to := arrival.get()) or Arrival())
    return image if to else image.computed()


def _on_bytes(func: Any, tensor: Pending, args: Any, kwargs: dict[str, Any]) -> Pending | None:
    """Return `func(tensor, *args, **kwargs)` as a deferred tensor, or None if it cannot be one."""
    whole_name = getattr(func, "__name__", "")
    name = whole_name.strip("_")
    is_in_place = whole_name == f"{name}_" or (name[:1] == "i" and name[1:] in ARITHMETIC)
    if name in CASTS or name in ARITHMETIC or (is_in_place and name[1:] in ARITHMETIC):
        table = table_after(func, tensor.table, tensor.pixels.shape, args, kwargs, is_in_place)
        if table is None or (name in CASTS and table.values.dtype == tensor.dtype):
            return tensor if table and not kwargs else None
        return tensor.mapped(table, is_in_place)
    if name == "interpolate":
        return _resized(func, tensor, args, kwargs)
    if is_in_place or not all(map(_is_a_plain_index, (*args, *kwargs.values()))):
        return None

    def apply(each: torch.Tensor) -> Any:
        return func(each, *args, **kwargs)

    if name not in VIEWS | RESHAPES | COPIES or not (pixels := apply(tensor.pixels)).numel():
        return None
    is_a_view = pixels.untyped_storage().data_ptr() == tensor.pixels.untyped_storage().data_ptr()
    table, has_rows = tensor.table, tensor._storage.table.axis is not None
    if name in RESHAPES and has_rows and pixels.squeeze().shape != tensor.pixels.squeeze().shape:
        return None
    if is_a_view:
        return tensor if name in COPIES else tensor.viewed(apply)
    if name == "flip" and table.axis is not None:
        shape = [-1 if nth == table.axis else 1 for nth in range(pixels.ndim)]
        rows = apply(torch.arange(len(table.values)).view(shape))
        table = table._replace(values=table.values[rows.reshape(-1)])
    return Pending(pixels, table, tensor.arrival) if name in COPIES or not has_rows else None


def _is_a_plain_index(value: Any) -> bool:
    if type(value) in (tuple, list, torch.Size):
        return all(map(_is_a_plain_index, value))
    return type(value) in (int, slice, torch.memory_format) or value is None or value is ...


def table_after(
    func: Any, table: LookupTable, shape: torch.Size, args: Any, kwargs: Any, is_in_place: bool
) -> LookupTable | None:
    """Return the table after an operation on each number, or None if it is not that simple."""
    values, axis, _ = table
    if not kwargs.keys() <= {"dtype", "min", "max"} or any(map(torch.is_tensor, kwargs.values())):
        return None
    if len(args) == 1 and type(other := args[0]) is torch.Tensor and other.ndim:
        axes = [len(shape) - other.ndim + nth for nth, size in enumerate(other.shape) if size != 1]
        if other.ndim > len(shape) or other.requires_grad or len(axes) > 1 or other.numel() > 16:
            return None
        if axes and (axis not in (None, axes[0]) or other.numel() != shape[axes[0]]):
            return None
        args, axis = [other.reshape(-1, 1)], axes[0] if axes else axis
        values = values.expand(max(len(values), other.numel()), -1)
    elif not all(type(each) in (int, float, torch.dtype) for each in args):
        return None
    result = func(values.clone() if is_in_place else values, *args, **kwargs)
    is_usable = type(result) is torch.Tensor and result.dtype in DTYPES and result.is_cpu
    is_usable = is_usable and (axis is None or len(result) == shape[axis])
    return LookupTable(result.contiguous(), axis) if is_usable else None


def _resized(func: Any, tensor: Pending, args: Any, kwargs: dict[str, Any]) -> Pending | None:
    """Resize the bytes, if that is allowed and the table is a straight line."""
    values, axis, _ = table = tensor.table
    if not ((note := on_resize.get()) and kwargs.get("mode") in SMOOTH and axis in (None, 1)):
        return None
    steps = values.diff()
    if not (values.is_floating_point() and torch.allclose(steps, steps[:, :1], rtol=0.01)):
        return None
    if int(tensor.pixels.amax()) - int(tensor.pixels.amin()) < FEWEST_LEVELS:
        return None
    note()
    return Pending(func(tensor.pixels, *args, **kwargs), table, tensor.arrival)


def _are_alike(tensors: Sequence[Any]) -> bool:
    if not (tensors and all(map(is_deferred, tensors))):
        return False
    tables = [each.table for each in tensors]
    forms = {
        (each.pixels.shape, table.axis, table.values.dtype, table.values.numpy().tobytes())
        for each, table in zip(tensors, tables, strict=True)
    }
    return len(forms) == 1


def _stacked(tensors: Sequence[Pending], out: torch.Tensor | None = None) -> Pending:
    values, axis, _ = tensors[0].table
    pixels = torch.stack([each.pixels for each in tensors], out=out)
    return Pending(
        pixels, LookupTable(values, axis if axis is None else axis + 1), tensors[0].arrival
    )


def _collate(tensors: Sequence[Any], **_: Any) -> Any:
    if _are_alike(tensors):  # as in a worker's own collation, the result is contiguous
        return _stacked(tensors, torch.empty(len(tensors), *tensors[0].shape, dtype=torch.uint8))
    return default_collate(with_real_tensors(list(tensors)))


def _reduce_pending(pending: Pending) -> tuple[Any, ...]:
    is_shared = sum(each() is not None for each in pending._storage.users) > 1
    if is_shared or not is_deferred(pending) or pending.kind is not torch.Tensor:
        return _itself, (pending.computed(),)
    pixels, table = pending.dense()
    to = (
        pending.arrival
        if table.values.is_floating_point()
        else pending.arrival._replace(device=None)
    )
    return reduce_pixels(pixels, table.values.numpy(), to, table.axis)


def _itself(value: Any) -> Any:
    return value


default_collate_fn_map[Pending] = _collate
ForkingPickler.register(Pending, _reduce_pending)
