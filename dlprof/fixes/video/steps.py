"""The arrays, tensors and images that stand in for frames, and the steps that they record."""

import enum
import functools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL import Image

from dlprof.fixes.calls import hooking
from dlprof.fixes.images.deferred import ARITHMETIC, CASTS, METADATA_QUERIES
from dlprof.fixes.images.lazy import LazyImage
from dlprof.fixes.video.clips import STAND_INS, Clip, active
from dlprof.fixes.video.forms import (
    ARRAY,
    AS_ONE_ARRAY,
    IMAGE,
    PICK,
    STACK,
    TAKE,
    TENSOR,
    Step,
    along,
)
from dlprof.instrument.core.hooks import Wrap, around

LAYOUTS = {"permute", "transpose", "movedim", "moveaxis", "swapaxes", "squeeze", "unsqueeze"}
COPIES = {"contiguous", "clone", "copy", "astype", "byte", "numpy", "reshape", "view"}
# Each gives the same result every time. `forms.py` tests that it treats each frame alone.
PURE = {*LAYOUTS, *COPIES, *CASTS, *ARITHMETIC, "round", "interpolate"}
# Native functions, which no stand-in can intercept.
FUNCTIONS = (
    *("torch:from_numpy", "torch:as_tensor", "torch:tensor", "PIL.Image:fromarray"),
    *("numpy:array", "numpy:asarray", "numpy:ascontiguousarray", "cv2:resize", "cv2:cvtColor"),
)
FACTS = {*METADATA_QUERIES, "requires_grad", "layout", "is_nested", "is_quantized", "is_complex"}
ARRAY_FACTS = {"shape", "dtype", "ndim", "size", "nbytes", "itemsize", "strides", "__class__"}
PLAIN = (int, float, str, slice, enum.Enum, np.number, np.dtype, torch.dtype, torch.memory_format)
EVERYTHING = slice(None)


def _clip_of(value: Any) -> Clip | None:
    if type(value) not in (_Array, _Tensor, _Image):
        return None
    clip: Clip | None = object.__getattribute__(value, "__dict__").get("_source")
    return None if clip is None or clip.is_filled else clip


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list, torch.Size):
        return all(map(_is_plain, value))
    is_a_dtype = type(value) is type and issubclass(value, np.number)
    return isinstance(value, PLAIN) or is_a_dtype or value is None or value is ...


def step_of(name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Step | None:
    """Return the step that calls `function` on its frames, if its other arguments are plain."""
    if not _is_plain([*args, *kwargs.values()]):
        return None
    # Its lists may be changed later.
    args = [list(each) if type(each) is list else each for each in args]
    kwargs = {key: list(each) if type(each) is list else each for key, each in kwargs.items()}
    given = ", ".join([*map(repr, args), *(f"{key}={each!r}" for key, each in kwargs.items())])
    return Step(name, given, lambda value: function(value, *args, **kwargs))


def _recorded(name: str, function: Any, first: Any, args: Any, kwargs: Any) -> Any:
    """Return the result of a call on stand-ins, or None if they have to be real for it."""
    if name in (STACK, "array", "asarray") and type(first) in (list, tuple):
        return _stacked(name, function, first, args, kwargs)
    if not ((clip := _clip_of(first)) and (step := step_of(name, function, args, kwargs))):
        return None
    if name in ("reshape", "view") and _keeps_its_shape(first, args):  # it may name the length
        step = Step(name, "", lambda value: value)
    return (result := clip.after(step)) and result.value()


def _keeps_its_shape(value: Any, args: Any) -> bool:
    shape = args[0] if len(args) == 1 and isinstance(args[0], Sequence) else args
    pairs = zip(shape, value.shape, strict=False)
    return len(shape) == value.ndim and [a for a, b in pairs if a != b] in ([], [-1])


def _stacked(name: str, function: Any, values: Sequence[Any], args: Any, kwargs: Any) -> Any:
    if not (values and (first := _clip_of(values[0])) and first.recipe.form.axis is None):
        return None
    others = [each for each in map(_clip_of, values[1:]) if each and first.is_like(each)]
    if len(others) + 1 < len(values) or not (step := step_of(STACK, function, args, kwargs)):
        return None
    joining = STACK if name == STACK else AS_ONE_ARRAY
    stack = Step(joining, step.arguments, lambda *frames: step.run(list(frames)))
    result = first.after(stack, None, others)
    return result and result.value()


def _indexed(value: Any, index: Any) -> Any:
    """Return `value[index]`, which may pick frames and crop them, or None."""
    if not (clip := _clip_of(value)):
        return None
    parts, axis = list(index) if type(index) is tuple else [index], clip.recipe.form.axis
    if axis is None or any(each is None for each in parts):
        is_simple = all(each is None or each is ... or type(each) in (int, slice) for each in parts)
        is_whole = all(
            each is None or each is ... or each == EVERYTHING for each in parts * is_simple
        )
        may_wait = is_simple and (axis is None or is_whole)
        return _recorded("crop", operator.getitem, value, [index], {}) if may_wait else None
    at = next((nth for nth, each in enumerate(parts) if each is ...), len(parts))
    parts[at : at + 1] = [EVERYTHING] * (value.ndim - len(parts) + (at < len(parts)))
    if len(parts) != value.ndim:
        return None
    wanted, rest = parts[axis], [*parts[:axis], EVERYTHING, *parts[axis + 1 :]]
    if not all(type(each) in (int, slice) for each in rest):
        return None
    if type(wanted) is slice and wanted == EVERYTHING:
        return _recorded("crop", operator.getitem, value, [tuple(rest)], {})
    is_whole = all(each == EVERYTHING for each in rest)
    if not (is_whole or type(wanted) in (int, slice)):
        return None
    if (picked := _picked(clip, axis, wanted)) is None or is_whole:
        return picked
    return picked[tuple(rest if type(wanted) is slice else rest[:axis] + rest[axis + 1 :])]


def _picked(clip: Clip, axis: int, wanted: Any) -> Any:
    picks: Any = None
    if type(wanted) in (list, range, np.ndarray, torch.Tensor):
        wanted = np.array(wanted.tolist() if type(wanted) is torch.Tensor else wanted)
        step = Step(PICK, "list", lambda e: e[along(axis, list(range(e.shape[axis])))])
        is_valid = wanted.dtype.kind == "i" and wanted.ndim == 1
    elif type(wanted) is slice:
        step, is_valid = Step(PICK, "slice", lambda each: each), (wanted.step or 1) > 0
    else:
        step = Step(TAKE, "", lambda each: each[along(axis, 0)])
        is_valid = type(wanted) is int or isinstance(wanted, np.integer)
    with suppress(IndexError, TypeError, ValueError):  # the real one will say why
        picks = np.arange(len(clip.recipe.numbers))[wanted].reshape(-1).tolist() * is_valid
    result = clip.after(step, picks) if picks else None
    return result and result.value()


def _plain(values: Any) -> Any:
    """Fill the stand-ins among some arguments, and return those with plain ones in their place."""
    if type(values) is _Tensor:
        vars(values).pop("_source").fill()
        values.__class__ = torch.Tensor  # type: ignore[assignment]
    elif type(values) is _Array:
        if clip := _clip_of(values):
            clip.fill()
        return np.ndarray.view(values, np.ndarray)
    elif type(values) is dict:
        return {name: _plain(each) for name, each in values.items()}
    elif isinstance(values, Sequence | np.ndarray) and _may_hold_frames(values):
        plain = list(map(_plain, values))
        if any(map(operator.is_not, plain, values)):
            return tuple(plain) if isinstance(values, tuple) else plain
    return values


def _may_hold_frames(values: Any) -> bool:
    if isinstance(values, np.ndarray):
        return values.dtype.hasobject and values.ndim == 1
    return not isinstance(values, str | bytes | bytearray | range | memoryview)


class _Array(np.ndarray):
    __module__ = "numpy"  # by which torch knows an array

    def __setattr__(self, name: str, value: Any) -> None:
        _plain(self)
        super().__setattr__(name, value)

    def __getattribute__(self, name: str) -> Any:
        if name in ARRAY_FACTS or name in ("__array_function__", "__array_ufunc__", "__dict__"):
            return super().__getattribute__(name)
        if name in PURE and hasattr(np.ndarray, name):
            return functools.partial(_call, name, getattr(np.ndarray, name), self)
        return getattr(_plain(self), name)

    def __getitem__(self, index: Any) -> Any:
        return _plain(self)[_plain(index)] if (part := _indexed(self, index)) is None else part

    def __setitem__(self, index: Any, value: Any) -> None:
        _plain(self)[_plain(index)] = _plain(value)

    def __iter__(self) -> Iterator[Any]:
        return (self[nth] for nth in range(len(self)))

    def __array_ufunc__(self, ufunc: Any, method: Any, *inputs: Any, **kwargs: Any) -> Any:
        return getattr(ufunc, method)(*_plain(inputs), **_plain(kwargs))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if args and (function.__name__ in PURE or function is np.stack):
            return _call(function.__name__, function, *args, **kwargs)
        return function(*_plain(args), **_plain(kwargs))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain(self).__reduce_ex__(protocol)


def _call(name: str, function: Any, first: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = _recorded(name, function, first, args, kwargs)
    return function(_plain(first), *_plain(args), **_plain(kwargs)) if result is None else result


class _Tensor(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, result = kwargs or {}, None
        whole_name = getattr(getattr(func, "__self__", None) or func, "__name__", "")
        name = whole_name.strip("_")
        if whole_name in FACTS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if name == "getitem":
            result = _indexed(*args)
        elif name == "index_select" and len(args) == 3 and (clip := _clip_of(args[0])):
            is_of_frames = type(args[1]) is int and args[1] % args[0].ndim == clip.recipe.form.axis
            if is_of_frames and type(args[2]) is torch.Tensor and bool((args[2] >= 0).all()):
                result = _picked(clip, args[1] % args[0].ndim, args[2])
                result = result if result is None else result.contiguous()
        elif whole_name == f"{name}_" and name in (*ARITHMETIC, "round") and args:
            clip, step = _clip_of(args[0]), step_of(whole_name, func, args[1:], kwargs)
            result = args[0] if clip and step and clip.change(step) else None
        elif args and (name in PURE or name == STACK) and whole_name != f"{name}_":
            result = _recorded(name, func, args[0], args[1:], kwargs)
        if result is None:
            return func(*_plain(args), **_plain(kwargs))
        return result

    def __iter__(self) -> Iterator[Any]:
        return (self[nth] for nth in range(len(self)))


class _Image(LazyImage):
    _source: Clip

    def decode(self) -> None:
        self.im = self._source.real().im

    def _step(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        function = getattr(Image.Image, name)
        if not self.info and (result := _recorded(name, function, self, args, kwargs)):
            return result
        self.decode()
        return function(self, *args, **kwargs)

    resize = functools.partialmethod(_step, "resize")
    convert = functools.partialmethod(_step, "convert")
    crop = functools.partialmethod(_step, "crop")


def _array(clip: Clip) -> Any:
    vars(array := clip.blank().view(_Array))["_source"] = clip
    return array


def _tensor(clip: Clip) -> Any:
    vars(tensor := torch.from_numpy(clip.blank()).as_subclass(_Tensor))["_source"] = clip
    return tensor


def _image(clip: Clip) -> Any:
    height, width, *channels = clip.recipe.form.shape
    image: Any = Image.new("RGB" if channels else "L", (0, 0))
    image._size, image._source, image.__class__ = (width, height), clip, _Image
    return clip.lend(image)


STAND_INS.update({ARRAY: _array, TENSOR: _tensor, IMAGE: _image})


def hook_functions(names: set[str] | None) -> None:
    """Hook the native functions that take these steps, or all of them."""
    for path in FUNCTIONS:
        name = path.partition(":")[2]
        is_wanted = names is None or name in names or (AS_ONE_ARRAY in names and "array" in name)
        # Numba knows NumPy's functions by their identity, and so does TorchScript torch's.
        if is_wanted and not (path.startswith("numpy") and "numba" in sys.modules):
            hooking.route(path, _hook_of(name), is_everywhere=False)
        if is_wanted and path.startswith("torch") and name != "from_numpy":
            torch.jit._builtins._register_builtin(getattr(torch, name), f"aten::{name}")


@functools.cache
def _hook_of(name: str) -> Wrap:
    @around
    def call(proceed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if args and active.get():
            first = args[0][0] if type(args[0]) in (list, tuple) and args[0] else args[0]
            if type(first) in (_Array, _Tensor, _Image):
                return _call(name, proceed, *args, **kwargs)
        return proceed(*args, **kwargs)

    return call
