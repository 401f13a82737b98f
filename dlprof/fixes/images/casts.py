"""Hooks the places where bytes become wider numbers, so that they give deferred tensors instead."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils._pytree import tree_leaves
from torch.utils.data import get_worker_info

from dlprof.fixes.handover.buffers import Arrival
from dlprof.fixes.images.deferred import (
    LookupTable,
    Pending,
    arrival,
    is_deferred,
    table_after,
    with_real_tensors,
)
from dlprof.instrument.core.hooks import Call, around, for_good, hook, intercept_once

# The per-byte transforms, by module. A subclass may do anything, so it does not count.
PER_BYTE = {
    "torchvision.transforms": ("ToTensor", "ConvertImageDtype", "Normalize"),
    "torchvision.transforms.v2": (
        *("ToTensor", "ConvertImageDtype", "Normalize", "ToDtype", "ToPureTensor"),
    ),
    "timm.data.transforms": ("MaybeToTensor",),
}
# Those of v2's transforms that treat an image as they do a plain tensor.
GEOMETRIC = (
    *("RandomCrop", "CenterCrop", "RandomHorizontalFlip", "RandomVerticalFlip"),
    *("Resize", "RandomResizedCrop"),
)
WIDENING_METHODS = ("float", "half", "double", "long", "to", "type", "div", "__truediv__")
FLOATS = (torch.float32, torch.float16, torch.float64)
FEWEST_PIXELS, MOST_TABLES = 1024, 64
EVERY_BYTE = torch.arange(256, dtype=torch.uint8, device="cpu")[None]

_kinds: set[type] = set()
_tables: dict[Any, tuple[LookupTable, bool] | None] = {}  # with whether the step is in place


@contextmanager
def deferring(to: Arrival | None = None) -> Iterator[None]:
    """Within the block, tensors stay bytes for as long as they can."""
    _hook_torchvision()
    _hook_albumentations()
    if get_worker_info() and type(vars(torch.Tensor).get("float")) is not _WideningMethod:
        for name in WIDENING_METHODS:
            setattr(torch.Tensor, name, _WideningMethod(getattr(torch.Tensor, name)))
    token = arrival.set(to or arrival.get() or Arrival())
    try:
        yield
    finally:
        arrival.reset(token)


class _WideningMethod:
    """Replaces a method of tensors. It equals that method, which subclasses look up in tables."""

    def __init__(self, own: Any) -> None:
        self._own = own

    def __get__(self, tensor: Any, _kind: Any = None) -> Any:
        return self if tensor is None else MethodType(self, tensor)

    def __call__(self, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_bytes = type(tensor) is torch.Tensor and tensor.dtype is torch.uint8
        if is_bytes and (to := arrival.get()) and _is_an_image(tensor):
            table = LookupTable(EVERY_BYTE, None)
            if wider := table_after(self._own, table, tensor.shape, args, kwargs, False):
                return Pending(tensor.clone(), wider, to)
        return self._own(tensor, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._own

    def __hash__(self) -> int:
        return hash(self._own)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def __reduce__(self) -> Any:
        return getattr, (torch.Tensor, self._own.__name__)


def _is_an_image(tensor: torch.Tensor) -> bool:
    is_plain = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested
    return is_plain and tensor.numel() >= FEWEST_PIXELS


def _hook_torchvision() -> None:
    for module, names in PER_BYTE.items():
        for kind in filter(None, (getattr(sys.modules.get(module), n, None) for n in names)):
            _kinds.add(kind)
            hook(kind, "forward" if hasattr(kind, "forward") else "__call__", _step_hook, for_good)
    if v2 := sys.modules.get("torchvision.transforms.v2"):  # these go by an input's exact type
        hook(v2.Transform, "__call__", _with_real_inputs, for_good)
        hook(sys.modules["torchvision.tv_tensors"], "wrap", _with_real_inputs, for_good)
        _register_kernels()


@functools.cache
def _register_kernels() -> None:
    """Let v2's functions keep an image's type, which they look up by its exact class."""

    def run(function: Call, plain: Call, image: Pending, /, *args: Any, **kwargs: Any) -> Any:
        if image.kind is torch.Tensor:
            return plain(image, *args, **kwargs)
        return function(image.computed(), *args, **kwargs)

    utilities = sys.modules["torchvision.transforms.v2.functional._utils"]
    for function, kernels in utilities._KERNEL_REGISTRY.items():
        if torch.Tensor in kernels:
            kernels[Pending] = functools.partial(run, function, kernels[torch.Tensor])


def _with_real_inputs(own: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 2 and not kwargs and is_deferred(image := args[1]):
            step, v2 = type(args[0]), sys.modules["torchvision.transforms.v2"]
            if step in _kinds:
                return own(*args)
            is_an_image = image.kind is torch.Tensor or image.kind.__name__ == "Image"
            if is_an_image and step.__name__ in GEOMETRIC and step is getattr(v2, step.__name__):
                return _as_kind(own(args[0], _as_kind(image, torch.Tensor)), image.kind)
        given = (*args, *kwargs.values())
        is_suspect = any(type(e) is Pending or isinstance(e, list | tuple | dict) for e in given)
        if is_suspect and any(type(each) is Pending for each in tree_leaves(given)):
            args, kwargs = with_real_tensors((args, kwargs))
        return own(*args, **kwargs)

    return call


def _as_kind(image: Any, kind: type[torch.Tensor]) -> Any:
    if is_deferred(image):
        return image if image.kind is kind else image.viewed(lambda each: each, kind)
    return with_real_tensors(image).as_subclass(kind)


def _step_hook(own: Callable[..., Any]) -> Callable[..., Any]:
    def step(self: Any, *inputs: Any, **named: Any) -> Any:
        is_plain = type(self) in _kinds and len(inputs) == 1 and not named
        if (to := arrival.get()) and is_plain and (found := _table_after(own, self, *inputs)):
            (image,) = inputs
            if not is_deferred(image):
                return Pending(bytes_of(image), found[0], to)
            if found[1] and found[0].kind is not image.kind:  # it only changes the type
                return _as_kind(image, found[0].kind)
            if (mapped := image.mapped(*found)) is not None:
                return mapped
        if type(self).__module__.startswith("torchvision.transforms.v2"):
            inputs = with_real_tensors(inputs)
        return own(self, *inputs, **named)

    return step


def _table_after(run: Call, step: Any, image: Any) -> tuple[LookupTable, bool] | None:
    """Return the lookup table after `step`, or None unless it maps the image's bytes to floats."""
    form: Any
    if is_deferred(image):
        values, axis, kind = image.table
        is_planar = image.ndim == 3 and axis in (None, 0)
        form = (values.dtype, values.numpy().tobytes(), len(image), kind) if is_planar else None
    elif isinstance(image, Image.Image):
        form = image.mode if image.mode in ("RGB", "L") else None
    else:
        is_an_image = type(image) is torch.Tensor or type(image).__module__.endswith("s._image")
        is_bytes = is_an_image and image.dtype == torch.uint8 and image.ndim == 3 and image.is_cpu
        form = (type(image), len(image)) if is_bytes else None
    if form is None:
        return None
    given = (vars(step).get(name) for name in ("mean", "std", "dtype", "scale", "inplace"))
    settings = repr([each.tolist() if hasattr(each, "tolist") else each for each in given])
    if (key := (form, type(step), settings)) not in _tables and len(_tables) < MOST_TABLES:
        _tables.setdefault(key, _run_on_every_byte(run, step, image))  # a thread may be quicker
    return _tables.get(key)


def _run_on_every_byte(run: Call, step: Any, image: Any) -> tuple[LookupTable, bool] | None:
    channels = len(image.getbands()) if isinstance(image, Image.Image) else len(image)
    if isinstance(image, Image.Image):
        given: Any = Image.fromarray(EVERY_BYTE.numpy()).convert(image.mode)
    else:
        values = image.table.values if is_deferred(image) else EVERY_BYTE
        given = values.expand(channels, -1)[:, None].clone().as_subclass(image.__class__)
    token = arrival.set(None)
    try:
        result = run(step, given)
    except (TypeError, ValueError, RuntimeError):  # it will fail on the image, and say so itself
        return None
    finally:
        arrival.reset(token)
    is_floats = isinstance(result, torch.Tensor) and result.dtype in FLOATS
    if not (is_floats and result.shape == (channels, 1, 256)):
        return None
    values = result.as_subclass(torch.Tensor)[:, 0].contiguous()
    is_in_place = is_deferred(image) and result.data_ptr() == given.data_ptr()
    return LookupTable(values, 0 if channels > 1 else None, type(result)), is_in_place


def bytes_of(image: Any) -> torch.Tensor:
    """Return a copy of the image's bytes, as channels x height x width."""
    if isinstance(image, Image.Image):
        bands = bytearray().join(image.tobytes("raw", band) for band in image.getbands())
        return torch.frombuffer(bands, dtype=torch.uint8).view(-1, image.height, image.width)
    pixels: torch.Tensor = image.as_subclass(torch.Tensor)
    return pixels.clone()


@dataclass
class _Ending:
    """The Normalize that ends a Compose of albumentations, but for ToTensorV2."""

    normalize: Any
    tables: dict[int, tuple[Any, Any]] = field(default_factory=dict)  # by the id of skipped images


_ending: ContextVar[_Ending | None] = ContextVar("ending", default=None)
STACKS = {"images", "volume", "volumes"}  # which albumentations reshapes around a transform


def _hook_albumentations() -> None:
    if pytorch := sys.modules.get("albumentations.pytorch"):
        module = sys.modules["albumentations"]
        intercept_once(module.Compose.__call__, _compose)
        intercept_once(module.Normalize.apply, _normalize)
        intercept_once(pytorch.ToTensorV2.apply, _to_tensor)


@around
def _compose(proceed: Call, compose: Any, /, *args: Any, **data: Any) -> Any:
    steps, module = compose.transforms[-2:], sys.modules["albumentations"]
    has_it = list(map(type, steps)) == [module.Normalize, module.pytorch.ToTensorV2]
    has_it = has_it and steps[0].normalization == "standard" and steps[1].p >= 1
    is_usual = STACKS.isdisjoint([*data, *compose.additional_targets.values()])
    token = _ending.set(_Ending(steps[0]) if has_it and is_usual and arrival.get() else None)
    try:
        return proceed(compose, *args, **data)
    finally:
        _ending.reset(token)


@around
def _normalize(proceed: Call, step: Any, image: Any, /, **params: Any) -> Any:
    is_bytes = type(image) is np.ndarray and image.dtype == np.uint8 and image.ndim == 3
    if not ((ending := _ending.get()) and ending.normalize is step and is_bytes):
        return proceed(step, image, **params)
    every_byte = EVERY_BYTE.numpy()[..., None].repeat(image.shape[2], 2)
    image = image.copy()
    ending.tables[id(image)] = image, proceed(step, every_byte, **params)
    return image


@around
def _to_tensor(proceed: Call, step: Any, image: Any, /, **params: Any) -> Any:
    pixels, ending, to = proceed(step, image, **params), _ending.get(), arrival.get()
    if not (ending and to and id(image) in ending.tables):
        return pixels
    values = torch.from_numpy(ending.tables[id(image)][1].reshape(256, -1).T.copy())
    return Pending(pixels, LookupTable(values, 0 if len(values) > 1 else None), to)
