"""Describes frames without their pixels, and finds what an operation makes of such frames."""

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from dlprof.fixes.layout import memory_order

ARRAY, TENSOR, IMAGE, FRAME = "array", "tensor", "image", "frame"  # the last is PyAV's
# These steps turn single frames into a clip, and a clip into a single frame or fewer.
STACK, AS_ONE_ARRAY, TAKE, PICK = "stack", "stack_by_array", "take", "pick"
MOST_TRIED = 4  # frames. Kernels have special cases for fewer, which may be taken for channels


class Step(NamedTuple):
    """An operation that treats each frame alone. A `STACK` takes any number of them."""

    name: str
    arguments: str
    run: Callable[..., Any]


class Form(NamedTuple):
    kind: str
    dtype: str  # or the format of a `FRAME`
    shape: tuple[int, ...]  # with one frame
    order: tuple[int, ...]  # of the axes in memory
    axis: int | None  # along which a clip's frames go

    @property
    def frame_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def shape_for(self, count: int) -> tuple[int, ...]:
        return tuple(count if nth == self.axis else size for nth, size in enumerate(self.shape))

    def array(self, count: int, memory: Any = None) -> np.ndarray:
        """Return an array for so many frames, on `memory` if that is given."""
        shape = self.shape_for(count)
        stored = np.ndarray([shape[axis] for axis in self.order], self.dtype, memory)
        return stored.transpose([*map(self.order.index, range(len(shape)))])

    def frame_in(self, array: np.ndarray, nth: int) -> np.ndarray:
        return array if self.axis is None else array[along(self.axis, slice(nth, nth + 1))]

    def value(self, array: np.ndarray) -> Any:
        if self.kind == IMAGE:
            return Image.fromarray(array).copy()
        return torch.from_numpy(array) if self.kind == TENSOR else array


def along(axis: int, index: Any) -> tuple[Any, ...]:
    return *[slice(None)] * axis, index


def as_array(value: Any) -> np.ndarray:
    return value.numpy() if type(value) is torch.Tensor else np.asarray(value)


def form_of(value: Any, axis: int | None = None) -> Form | None:
    """Return the form of some frames, or None if they cannot be stored."""
    if (av := sys.modules.get("av")) and type(value) is av.VideoFrame:
        return Form(FRAME, value.format.name, (value.height, value.width), (), None)
    kind = {np.ndarray: ARRAY, torch.Tensor: TENSOR, Image.Image: IMAGE}.get(type(value))
    if kind is None or (kind == IMAGE and (value.mode not in ("RGB", "L") or value.info)):
        return None
    array = as_array(value)
    if array.dtype.kind not in "uif" or array.ndim < 2 or not array.size:
        return None
    order = memory_order(array.strides)
    shape = [1 if nth == axis else size for nth, size in enumerate(array.shape)]
    return Form(kind, array.dtype.name, tuple(shape), tuple(order), axis)


def form_after(form: Form, step: Step, count: int) -> tuple[Form, bool] | None:
    """Return the form of a step's result, and whether that shares its input's memory.

    Return None unless it gives the same for `count` frames of noise together as for each alone.
    """
    try:
        return _of_a_frame(form, step) if form.kind == FRAME else _of_noise(form, step, count)
    except Exception:  # it will fail on the frames too, and say why
        return None


def _of_a_frame(form: Form, step: Step) -> tuple[Form, bool] | None:
    frame = sys.modules["av"].VideoFrame(*form.shape[::-1], form.dtype)
    result = form_of(made := step.run(frame))
    if result and result.kind == ARRAY:
        return result, np.may_share_memory(made, np.frombuffer(frame.planes[0], np.uint8))
    return result and (result, made is frame)


def _of_noise(form: Form, step: Step, count: int) -> tuple[Form, bool] | None:
    is_a_clip = form.axis is not None and step.name != TAKE
    is_a_stack = step.name in (STACK, AS_ONE_ARRAY)
    noise = [form.array(1) for _ in range(count if is_a_clip or is_a_stack else 1)]
    for seed, each in enumerate(noise):
        each[...] = np.random.default_rng(seed).integers(256, size=each.shape, dtype=np.uint8)
    given = [each.copy("K") for each in noise]
    alone = [step.run(form.value(each)) for each in given]
    is_a_view = np.may_share_memory(first := as_array(alone[0]), given[0])
    # A part of some floats has gaps that its copy would lack, and sums over the two differ.
    is_a_part = first.size < given[0].size or step.name in (TAKE, PICK)
    if is_a_view and is_a_part and first.dtype.kind == "f":
        return None
    if not (is_a_clip or is_a_stack):
        return (result := form_of(alone[0])) and (result, is_a_view)
    if is_a_stack:
        together = step.run(*map(form.value, noise))
    else:
        clip = form.array(count)
        for nth, each in enumerate(noise):
            form.frame_in(clip, nth)[...] = each
        together = step.run(form.value(clip))
    sizes = zip(first.shape, together.shape, strict=True)
    (axis,) = (nth for nth, (one, many) in enumerate(sizes) if one != many)
    is_apart = np.array_equal(np.concatenate([*map(as_array, alone)], axis), as_array(together))
    result = form_of(together, axis) if is_apart and together.shape[axis] == count else None
    return result and (result, is_a_view)
