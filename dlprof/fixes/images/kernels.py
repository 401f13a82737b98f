"""Quicker kernels for costly augmentations. The transforms, and so their draws, are the same."""

import functools
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageStat

from dlprof.fixes.base import FixContext
from dlprof.fixes.images import casts, deferred, lazy_jpeg
from dlprof.instrument.core.hooks import Call, around, for_good, hook, intercept_once

JITTER, BLUR, RESIZE = "jitter", "blur", "resize"
LOOKS, LOOKING_S = 3, 0.3
WIDE_KERNEL = 5  # a smaller one gains nothing from two passes
# The modules whose blur calls `conv2d`.
BLURRING = (
    "torchvision.transforms._functional_tensor",
    "torchvision.transforms.v2.functional._misc",
)

_chosen: ContextVar[frozenset[str]] = ContextVar("kernels", default=frozenset())
uses: Counter[str] = Counter()


@contextmanager
def using(kernel: str) -> Iterator[None]:
    if pillows := sys.modules.get("torchvision.transforms._functional_pil"):
        for name, quicker in JITTERS.items() if kernel == JITTER else ():
            intercept_once(getattr(pillows, name), quicker)
    for module in filter(None, map(sys.modules.get, BLURRING if kernel == BLUR else ())):
        hook(module, "conv2d", _in_two_passes, for_good)
    token = _chosen.set(_chosen.get() | {kernel})
    try:
        if kernel == RESIZE:
            with _resizing_bytes():
                yield
        else:
            yield
    finally:
        _chosen.reset(token)


def in_use(context: FixContext) -> set[str]:
    """Return the kernels that samples would use. Some are applied at random, so try a few times."""
    began = time.monotonic()
    uses.clear()
    with using(JITTER), using(BLUR), using(RESIZE):
        for _ in range(LOOKS):
            context.read()
            if time.monotonic() > began + LOOKING_S:
                break
    return set(+uses)


def _is_jittered(image: Any) -> bool:
    is_usual = isinstance(image, Image.Image) and image.mode == "RGB" and all(image.size)
    uses[JITTER] += (is_used := is_usual and JITTER in _chosen.get())
    return is_used


def _blended(image: Image.Image, level: int, factor: float) -> Image.Image:
    """Blend with one grey level, by a table that Pillow's own blend has filled."""
    every_byte = Image.frombytes("L", (256, 1), bytes(range(256)))
    table = Image.blend(Image.new("L", (256, 1), level), every_byte, factor).tobytes()
    result = image.point(list(table) * 3)
    result.info = {}  # a blend has that of its first image
    return result


@around
def _brightness(proceed: Call, img: Any, brightness_factor: float) -> Any:
    if not _is_jittered(img):
        return proceed(img, brightness_factor)
    return _blended(img, 0, brightness_factor)


@around
def _contrast(proceed: Call, img: Any, contrast_factor: float) -> Any:
    if not _is_jittered(img):
        return proceed(img, contrast_factor)
    return _blended(img, int(ImageStat.Stat(img.convert("L")).mean[0] + 0.5), contrast_factor)


@functools.cache
def colour_table(source: str, target: str) -> np.ndarray:
    """Return Pillow's conversion of every colour, as 32-bit pixels whose last byte is 0."""
    table = np.empty(1 << 24, "<u4")
    for part in range(0, len(table), 1 << 16):
        colours = np.arange(part, part + (1 << 16), dtype="<u4").view("u1").reshape(-1, 4)
        converted = Image.frombytes(source, (256, 256), colours[:, :3].tobytes()).convert(target)
        colours[:, :3] = np.asarray(converted).reshape(-1, 3)
        table[part : part + (1 << 16)] = colours.view("<u4")[:, 0]
    return table


@around
def _hue(proceed: Call, img: Any, hue_factor: float) -> Any:
    if not (-0.5 <= hue_factor <= 0.5 and _is_jittered(img)):
        return proceed(img, hue_factor)
    colours = np.frombuffer(img.tobytes("raw", "RGBX"), "<u4") & np.uint32(0xFFFFFF)
    colours = colour_table("RGB", "HSV").take(colours, mode="wrap")
    colours.view("u1")[::4] += np.uint8(int(hue_factor * 255) % 256)
    colours = colour_table("HSV", "RGB").take(colours, mode="wrap")
    return lazy_jpeg.decoded(img.size, colours, "raw", "RGBX")


JITTERS = {"adjust_brightness": _brightness, "adjust_contrast": _contrast, "adjust_hue": _hue}


@around
def _in_two_passes(proceed: Call, image: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Convolve rows and then columns, if the kernel is their product, as a Gaussian is."""
    if BLUR in _chosen.get() and not args and min(kernel.shape[-2:]) >= WIDE_KERNEL:
        rows, columns = kernel.sum(-2, keepdim=True), kernel.sum(-1, keepdim=True)
        if torch.allclose(rows * columns, kernel, atol=1e-7):
            uses[BLUR] += 1
            # The tails of a narrow Gaussian are denormal numbers, on which a CPU is very slow.
            rows, columns = (each * (each > 1e-12) for each in (rows, columns))
            return proceed(proceed(image, rows, **kwargs), columns, **kwargs)
    return proceed(image, kernel, *args, **kwargs)


@contextmanager
def _resizing_bytes() -> Iterator[None]:
    hook(Image.Image, "resize", _with_torchs_kernel, for_good)
    token = deferred.on_resize.set(lambda: uses.update([RESIZE]))
    try:
        with casts.deferring():
            yield
    finally:
        deferred.on_resize.reset(token)


@around
def _with_torchs_kernel(
    proceed: Call, image: Any, /, size: Any, resample: Any = None, *args: Any, **kwargs: Any
) -> Any:
    kernel = lazy_jpeg.KERNELS.get(Image.Resampling.BICUBIC if resample is None else resample)
    is_simple = kernel and not (args or kwargs) and min(*size, *image.size) > 0
    if not (is_simple and RESIZE in _chosen.get() and image.mode == "RGB"):
        return proceed(image, size, resample, *args, **kwargs)
    image.load()
    uses[RESIZE] += 1
    pixels = lazy_jpeg.cropped(image, (0, 0, image.width, image.height))
    result = lazy_jpeg.as_image(lazy_jpeg.resized(pixels, (size[1], size[0]), str(kernel)))
    result.info = image.info.copy()
    return result
