"""Float images that stay uint8 until their values are used, or they reach the main process.

ToTensor, Normalize and their like map each byte of a channel to one float. Run on all 256 bytes,
they give a table, so the floats are bit for bit the user's own.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from PIL import Image
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from dlprof.fixes.base import Read
from dlprof.fixes.handover.buffers import Arrival, expand_pixels, reduce_pixels
from dlprof.instrument.core.hooks import for_good, hook

# The per-byte transforms, by module. A subclass may do anything, so it does not count.
PER_BYTE = {
    "torchvision.transforms": ("ToTensor", "ConvertImageDtype", "Normalize"),
    "torchvision.transforms.v2": (
        *("ToTensor", "ConvertImageDtype", "Normalize", "ToDtype", "ToPureTensor"),
    ),
    "timm.data.transforms": ("MaybeToTensor",),
}
FLOATS = (torch.float32, torch.float16, torch.float64)
METADATA_QUERIES = ("shape", "dtype", "device", "ndim", "size", "dim", "numel", "__len__")
MOST_TABLES = 64


class LookupTable(NamedTuple):
    values: torch.Tensor  # channels x 256
    kind: type[torch.Tensor]  # that the steps give
    steps: tuple[str, ...]
    is_in_place: bool  # the last of them returns its input


# Set while samples are being read, also in the threads that overlap them.
_arrival: ContextVar[Arrival | None] = ContextVar("arrival", default=None)
_kinds: set[type] = set()
_tables: dict[Any, LookupTable | None] = {}


def read_deferring(arrival: Arrival, read: Read, _dataset: Any) -> Read:
    return deferring(arrival)(read)


@contextmanager
def deferring(arrival: Arrival | None = None) -> Iterator[None]:
    for module, names in PER_BYTE.items():
        for kind in filter(None, (getattr(sys.modules.get(module), n, None) for n in names)):
            _kinds.add(kind)
            hook(kind, "forward" if hasattr(kind, "forward") else "__call__", _step_hook, for_good)
    if v2 := sys.modules.get("torchvision.transforms.v2"):  # these go by an input's exact type
        hook(v2.Transform, "__call__", _with_floats, for_good)
        hook(sys.modules["torchvision.tv_tensors"], "wrap", _with_floats, for_good)
    token = _arrival.set(arrival or _arrival.get() or Arrival())
    try:
        yield
    finally:
        _arrival.reset(token)


def restore_image(pixels: torch.Tensor, table: LookupTable) -> torch.Tensor:
    """Return a cached image as the transforms would now give it: deferred, or as floats."""
    image = Pending(pixels, table, (arrival := _arrival.get()) or Arrival())
    return image if arrival else _floats_of(image)


def _with_floats(own: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        is_per_byte = len(args) == 2 and type(args[0]) in _kinds and type(args[1]) is Pending
        given = (*args, *kwargs.values())
        is_suspect = any(type(e) is Pending or isinstance(e, list | tuple | dict) for e in given)
        if is_suspect and not is_per_byte and any(type(e) is Pending for e in tree_leaves(given)):
            args, kwargs = tree_map_only(Pending, _floats_of, (args, kwargs))
        return own(*args, **kwargs)

    return call


def _step_hook(own: Callable[..., Any]) -> Callable[..., Any]:
    def step(self: Any, *inputs: Any, **named: Any) -> Any:
        arrival = _arrival.get()
        is_plain = type(self) in _kinds and len(inputs) == 1 and not named
        if arrival is None or not is_plain or (table := _table_after(own, self, *inputs)) is None:
            return own(self, *inputs, **named)
        (image,) = inputs
        if not is_deferred(image):
            return Pending(bytes_of(image), table, arrival)
        if table.is_in_place:
            image.table = table
            return image
        return Pending(image.pixels, table, arrival)

    return step


def _table_after(run: Callable[..., Any], step: Any, image: Any) -> LookupTable | None:
    """Return the lookup table after `step`, or None unless it maps the image's bytes to floats."""
    form: Any
    if is_deferred(image):
        form = id(image.table) if image.ndim == 3 else None
    elif isinstance(image, Image.Image):
        form = image.mode if image.mode in ("RGB", "L") else None
    else:
        is_an_image = type(image) is torch.Tensor or type(image).__module__.endswith("s._image")
        is_bytes = is_an_image and image.dtype == torch.uint8 and image.ndim == 3 and image.is_cpu
        form = (type(image), len(image)) if is_bytes else None
    if form is None:
        return None
    values = (vars(step).get(name) for name in ("mean", "std", "dtype", "scale", "inplace"))
    settings = repr([each.tolist() if hasattr(each, "tolist") else each for each in values])
    if (key := (form, type(step), settings)) not in _tables and len(_tables) < MOST_TABLES:
        _tables.setdefault(key, _table(run, step, image))  # another thread may have been quicker
    return _tables.get(key)


def _table(run: Callable[..., Any], step: Any, image: Any) -> LookupTable | None:
    ramp, before = np.arange(256, dtype=np.uint8)[None], image.table if is_deferred(image) else None
    if before:
        given: Any = before.values[:, None].clone().as_subclass(before.kind)
    elif isinstance(image, Image.Image):
        given = Image.fromarray(ramp).convert(image.mode)
    else:
        given = torch.from_numpy(ramp).repeat(len(image), 1, 1).as_subclass(type(image))
    token = _arrival.set(None)
    try:
        result = run(step, given)
    except (TypeError, ValueError, RuntimeError):  # it will fail on the image, and say so itself
        return None
    finally:
        _arrival.reset(token)
    is_floats = isinstance(result, torch.Tensor) and result.dtype in FLOATS
    if not (is_floats and result.shape[1:] == ramp.shape):
        return None
    if len(result) != (len(image.getbands()) if isinstance(image, Image.Image) else len(image)):
        return None
    values = result.as_subclass(torch.Tensor)[:, 0].contiguous()
    steps = *(before.steps if before else ()), type(step).__name__
    return LookupTable(
        values, type(result), steps, result.data_ptr() == given.data_ptr() if before else False
    )


def bytes_of(image: Any) -> torch.Tensor:
    """Return a copy of the image's bytes, as channels x height x width."""
    if isinstance(image, Image.Image):
        bands = bytearray().join(image.tobytes("raw", band) for band in image.getbands())
        return torch.frombuffer(bands, dtype=torch.uint8).view(-1, image.height, image.width)
    pixels: torch.Tensor = image.as_subclass(torch.Tensor)
    return pixels.clone()


class Pending(torch.Tensor):
    """A float tensor held as uint8 pixels and a table. With no storage, all reads go through it."""

    pixels: torch.Tensor
    table: LookupTable
    arrival: Arrival
    floats: torch.Tensor | None

    @staticmethod
    def __new__(cls: Any, pixels: torch.Tensor, table: LookupTable, arrival: Arrival) -> "Pending":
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
        if name in METADATA_QUERIES and args and is_deferred(args[0]):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(Pending, _floats_of, (args, kwargs or {}))
        return func(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The class of the floats, so that `isinstance(image, tv_tensors.Image)` still holds."""
        return self.table.kind

    def dlprof_as_sent(self) -> torch.Tensor:
        """Return the tensor to be sent, so that the probes measure it without making floats."""
        return self.pixels if self.floats is None else self.floats

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _floats_of(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return _floats_of(self).clone()


def is_deferred(value: Any) -> TypeGuard[Pending]:
    return type(value) is Pending and value.floats is None


def _floats_of(pending: Pending) -> torch.Tensor:
    if pending.floats is None:
        floats = expand_pixels(pending.pixels, pending.table.values, Arrival())
        if not pending.pixels.is_contiguous():  # randn_like() and sums depend on the layout
            floats = torch.empty_like(pending.pixels, dtype=floats.dtype).copy_(floats)
        pending.floats = floats.as_subclass(pending.table.kind)
    return pending.floats


def _are_alike(images: Sequence[Any]) -> bool:
    first = images[0]
    return all(
        is_deferred(each) and each.table.values is first.table.values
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


def _reduce_pending(pending: Pending) -> tuple[Any, ...]:
    if pending.floats is not None or pending.table.kind is not torch.Tensor:
        return _itself, (_floats_of(pending),)
    return reduce_pixels(pending.pixels, pending.table.values.numpy(), pending.arrival)


def _itself(value: Any) -> Any:
    return value


default_collate_fn_map[Pending] = _collate
ForkingPickler.register(Pending, _reduce_pending)
