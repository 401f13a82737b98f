"""Float images that stay bytes until something looks at them, or they reach the main process.

The steps that end a Compose map each byte of a channel to one float. Run on all 256 bytes, they
give a table, so the floats are bit for bit the user's own.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from PIL import Image
from torch.utils._pytree import tree_map_only
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from dlprof.fixes.base import Fix, Read
from dlprof.fixes.runtime.arrival import Arrival, expanded, reduced
from dlprof.probes.hooks import for_good, hook

# By their exact classes, as a subclass may do anything.
PER_BYTE = {
    "torchvision": (
        *("ToTensor", "PILToTensor", "ToImage", "ToPureTensor"),
        *("ConvertImageDtype", "ToDtype", "Normalize"),
    ),
    "timm": ("MaybeToTensor", "MaybePILToTensor"),
}
FLOATS = (torch.float32, torch.float16, torch.float64)
QUESTIONS = ("shape", "dtype", "device", "ndim", "size", "dim", "numel", "__len__")
MOST_TABLES = 64


class Table(NamedTuple):
    values: torch.Tensor  # channels x 256
    kind: type[torch.Tensor]  # that the steps give
    steps: tuple[str, ...]


class _ThisThread(threading.local):
    arrival: Arrival | None = None  # while samples are being read


_this_thread = _ThisThread()
_tables: dict[Any, Table | None] = {}


@dataclass(frozen=True)
class Deferring(Fix):
    device: str | None
    is_pinned: bool

    def reading(self, read: Read, dataset: Any) -> Read:
        return deferring(Arrival(self.device, self.is_pinned))(read)


@contextmanager
def deferring(arrival: Arrival | None = None) -> Iterator[None]:
    for module, method in (("transforms", "__call__"), ("transforms.v2", "forward")):
        if compose := getattr(sys.modules.get(f"torchvision.{module}"), "Compose", None):
            hook(compose, method, _compose_hook, for_good)
    _this_thread.arrival = arrival or Arrival()
    try:
        yield
    finally:
        _this_thread.arrival = None


def _compose_hook(own: Callable[..., Any]) -> Callable[..., Any]:
    def compose(self: Any, *inputs: Any, **named: Any) -> Any:
        arrival = _this_thread.arrival
        if arrival is None or named or len(inputs) != 1:
            return own(self, *inputs, **named)
        (value,), steps = inputs, list(self.transforms)
        for nth, step in enumerate(steps):
            is_the_tail = all(map(_is_per_byte, steps[nth:]))
            if is_the_tail and (pending := _pending(value, steps[nth:], arrival)) is not None:
                return pending
            value = step(value)
        return value

    return compose


def _is_per_byte(step: Any) -> bool:
    kind = type(step)
    if kind.__name__ not in PER_BYTE.get(kind.__module__.partition(".")[0], ()):
        return False
    own = vars(step)
    return not (own.get("_forward_hooks") or own.get("_forward_pre_hooks") or "forward" in own)


def _pending(image: Any, steps: list[Any], arrival: Arrival) -> "Pending | None":
    is_pillows = isinstance(image, Image.Image) and image.mode in ("RGB", "L")
    is_a_tensor = type(image) is torch.Tensor or type(image).__module__.endswith("tensors._image")
    if not (is_pillows or (is_a_tensor and image.dtype == torch.uint8 and image.ndim == 3)):
        return None
    form = image.mode if is_pillows else (type(image), len(image))
    if (key := (form, *map(_settings, steps))) not in _tables:
        if len(_tables) >= MOST_TABLES:
            return None
        _tables[key] = _table(form, steps)
    if (table := _tables[key]) is None:
        return None
    if is_pillows:
        bands = bytearray().join(image.tobytes("raw", band) for band in image.getbands())
        pixels = torch.frombuffer(bands, dtype=torch.uint8).view(-1, image.height, image.width)
    else:
        pixels = image.as_subclass(torch.Tensor).clone(memory_format=torch.contiguous_format)
    return Pending(pixels, table, arrival)


def _settings(step: Any) -> tuple[type, str]:
    values = (vars(step).get(name) for name in ("mean", "std", "dtype", "scale"))
    return type(step), repr([getattr(each, "tolist", lambda e=each: e)() for each in values])


def _table(form: Any, steps: list[Any]) -> Table | None:
    ramp = np.arange(256, dtype=np.uint8)[None]
    if isinstance(form, str):
        value: Any = Image.fromarray(ramp).convert(form)
    else:
        value = torch.from_numpy(ramp).repeat(form[1], 1, 1).as_subclass(form[0])
    for step in steps:
        value = step(value)
    if not (isinstance(value, torch.Tensor) and value.dtype in FLOATS):
        return None
    values = value.as_subclass(torch.Tensor)[:, 0].contiguous()
    return Table(values, type(value), tuple(type(step).__name__ for step in steps))


class Pending(torch.Tensor):
    """It has no storage, so nothing can read it without coming through here."""

    pixels: torch.Tensor
    table: Table
    arrival: Arrival
    floats: torch.Tensor | None

    @staticmethod
    def __new__(cls: Any, pixels: torch.Tensor, table: Table, arrival: Arrival) -> "Pending":
        self: Any = torch.Tensor._make_wrapper_subclass(cls, pixels.shape, dtype=table.values.dtype)
        vars(self).update(pixels=pixels, table=table, arrival=arrival, floats=None)
        return self  # type: ignore[no-any-return]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_plain_stack = (
            func is torch.stack and args[1:] in ((), (0,)) and kwargs in ({}, {"dim": 0})
        )
        if is_plain_stack and args and _are_alike(args[0]):
            return _stacked(args[0])
        name = getattr(getattr(func, "__self__", func), "__name__", None)
        if name in QUESTIONS and args and is_waiting(args[0]):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(Pending, _floats_of, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _floats_of(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return _floats_of(self).clone()


def is_waiting(value: Any) -> TypeGuard[Pending]:
    return type(value) is Pending and value.floats is None


def _floats_of(pending: Pending) -> torch.Tensor:
    if pending.floats is None:
        floats = expanded(pending.pixels, pending.table.values, Arrival())
        pending.floats = floats.as_subclass(pending.table.kind)
    return pending.floats


def _are_alike(images: Sequence[Any]) -> bool:
    first = images[0]
    return all(
        is_waiting(each) and each.table.values is first.table.values
        and each.pixels.shape == first.pixels.shape
        for each in images
    )  # fmt: skip


def _stacked(images: Sequence[Pending]) -> Pending:
    table = images[0].table._replace(kind=torch.Tensor)
    return Pending(torch.stack([each.pixels for each in images]), table, images[0].arrival)


def _collate(images: Sequence[Any], **_: Any) -> Any:
    if _are_alike(images):
        return _stacked(images)
    return default_collate(tree_map_only(Pending, _floats_of, list(images)))


def _sent(pending: Pending) -> tuple[Any, ...]:
    if pending.floats is not None or pending.table.kind is not torch.Tensor:
        return _itself, (_floats_of(pending),)
    return reduced(pending.pixels, pending.table.values.numpy(), pending.arrival)


def _itself(value: Any) -> Any:
    return value


default_collate_fn_map[Pending] = _collate
ForkingPickler.register(Pending, _sent)
