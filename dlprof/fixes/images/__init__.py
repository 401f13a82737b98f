"""The fixes that decode less of an image, keep it as bytes for longer, or augment it faster."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median_high
from typing import Annotated, Any, ClassVar

from dlprof.config.options import Rule
from dlprof.fixes.base import Candidate, Fix, FixContext, LoaderHooks, Phase, start_method, within


@dataclass(frozen=True)
class JpegRows(Fix):
    """Decodes a JPEG only down to the last row that its crop needs."""

    name = "jpeg_rows"
    depends_on = ("dataset", "transforms", "libraries")
    needs_workers = False
    needs_indices = True
    defers_images = True

    @classmethod
    def candidates(cls, context: FixContext) -> Iterator[Candidate]:
        from dlprof.fixes.images.lazy_jpeg import Deferral

        with Deferral(may_reduce=False) as deferral:
            context.read()
        if deferral.crops:
            yield Candidate(cls(), "decode only down to the crop", "decoding", None)

    def install(self, loader: Any, fixes: Sequence[Fix]) -> LoaderHooks:
        from dlprof.fixes.images.lazy_jpeg import with_lazy_jpegs

        return LoaderHooks(read=partial(with_lazy_jpegs, may_reduce=False))


FOR_LARGE = """\
image = Image.open(path)
image.draft("RGB", (width, height))  # the least that you need; scale any boxes and masks to fit"""
FOR_SMALL = """\
from torchvision.transforms import v2  # it resizes uint8 tensors faster than images or floats
v2.Compose([v2.PILToTensor(), v2.RandomResizedCrop(size), v2.ToDtype(torch.float32, scale=True)])"""


@dataclass(frozen=True)
class ReducedJpeg(Fix):
    """Decodes a JPEG that will shrink at 1/2, 1/4 or 1/8 size, or else resizes it with torch.

    The user's code still sees the full size, so boxes and masks stay in step.
    """

    name = "reduced_jpeg"
    sameness = "close"
    depends_on = ("dataset", "transforms", "libraries", "samples")
    needs_workers = False
    needs_indices = True
    defers_images = True

    @classmethod
    def candidates(cls, context: FixContext) -> Iterator[Candidate]:
        from dlprof.fixes.images.lazy_jpeg import Deferral

        with Deferral(may_reduce=True) as deferral:
            context.read()
        if deferral.scales and (scale := median_high(deferral.scales)) > 1:
            yield Candidate(cls(), f"decode at 1/{scale} size", "decoding", FOR_LARGE)
        elif deferral.scales:
            yield Candidate(cls(), "resize with torch's kernel", "resizing", FOR_SMALL)

    def install(self, loader: Any, fixes: Sequence[Fix]) -> LoaderHooks:
        from dlprof.fixes.images.lazy_jpeg import with_lazy_jpegs

        return LoaderHooks(read=partial(with_lazy_jpegs, may_reduce=True))


FOR_BYTES = """\
return pil_to_tensor(image)  # in the dataset: uint8, with no cast or normalising
images = normalize(images.to(device).float().div(255))  # in the loop. Cast masks there too"""
Device = Annotated[
    Any,
    Rule("a device such as cuda", lambda v: bool(re.fullmatch("cuda|xpu|mps|cpu", str(v)))),
]


@dataclass(frozen=True)
class Uint8Images(Fix):
    """Sends images and masks from the workers as uint8, and widens them when they arrive."""

    name = "uint8_images"
    phase = Phase.SEND
    depends_on = (*Fix.depends_on, "libraries")
    defers_images = True

    device: Device = None  # where the images are to arrive

    @classmethod
    def candidates(cls, context: FixContext) -> Iterator[Candidate]:
        from dlprof.fixes.handover.packing import split_batch
        from dlprof.fixes.images import casts, deferred

        with casts.deferring():
            if not context.indices:  # a stream that batches may have begun its next batch
                context.read()
            tensors = split_batch(context.collate(context.read())).tensors
        if any(map(deferred.is_deferred, tensors)):
            fix = cls(context.profile["device"])
            yield Candidate(fix, "send images as uint8", "normalising", FOR_BYTES)

    def settings(self) -> dict[str, Any]:
        return {"pin_memory": False} if self.device else {}  # torch would pin what has arrived

    def install(self, loader: Any, fixes: Sequence[Fix]) -> LoaderHooks:
        import torch

        from dlprof.fixes.handover.buffers import Arrival
        from dlprof.fixes.images.casts import deferring

        device = _models_gpu() if self.device == "cuda" else self.device
        arrival = Arrival(device, loader.pin_memory and torch.cuda.is_available())
        return within(partial(deferring, arrival))


def _models_gpu() -> str:
    """Return the GPU where this process holds the most memory, which may not be the current one."""
    import torch

    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    held = {f"cuda:{each}": torch.cuda.memory_allocated(each) for each in gpus}
    return max(held, key=held.__getitem__) if any(held.values()) else "cuda"


Flag = Annotated[bool, Rule("true or false", lambda v: type(v) is bool)]


@dataclass(frozen=True)
class _Kernel(Fix):
    """Runs an augmentation with a quicker kernel: see `kernels.py`."""

    depends_on = ("dataset", "transforms", "libraries")
    kernel: ClassVar[str]
    title: ClassVar[str]
    by_hand: ClassVar[str]

    @classmethod
    def candidates(cls, context: FixContext) -> Iterator[Candidate]:
        from dlprof.fixes.images import kernels

        if cls.kernel in context.once(kernels.in_use):
            yield Candidate(cls(), cls.title, "resizing", cls.by_hand)

    def install(self, loader: Any, fixes: Sequence[Fix]) -> LoaderHooks:
        from dlprof.fixes.images import kernels

        return within(partial(kernels.using, self.kernel))


@dataclass(frozen=True)
class JitterTables(_Kernel):
    """Looks up ColorJitter's brightness, contrast and hue on Pillow's images in tables."""

    name, kernel, title = "jitter_tables", "jitter", "look up ColorJitter in tables"
    by_hand = """\
def adjust_brightness(image, factor):  # for contrast, blend with the mean grey in place of 0
    every_byte = Image.frombytes("L", (256, 1), bytes(range(256)))
    table = Image.blend(Image.new("L", (256, 1), 0), every_byte, factor)
    return image.point(list(table.tobytes()) * 3)"""

    hue: Flag = False  # its tables take 128 MiB, which forked workers share

    @classmethod
    def candidates(cls, context: FixContext) -> Iterator[Candidate]:
        from dlprof.fixes.images.kernels import colour_table

        for found in super().candidates(context):
            yield found._replace(fix=cls(bool(colour_table.cache_info().currsize)))

    def install(self, loader: Any, fixes: Sequence[Fix]) -> LoaderHooks:
        from dlprof.fixes.images.kernels import colour_table

        if self.hue and start_method(loader) == "fork":
            colour_table("RGB", "HSV")
            colour_table("HSV", "RGB")
        return super().install(loader, fixes)


@dataclass(frozen=True)
class SeparableBlur(_Kernel):
    """Runs torchvision's Gaussian blur along rows and then columns."""

    name, kernel, title = "separable_blur", "blur", "blur rows and columns apart"
    sameness = "close"
    by_hand = """\
image = F.gaussian_blur(F.gaussian_blur(image, [size, 1], sigma), [1, size], sigma)"""


@dataclass(frozen=True)
class Uint8Resize(_Kernel):
    """Resizes Pillow's images, and floats that were bytes, with torch's kernel for uint8."""

    name, kernel, title = "uint8_resize", "resize", "resize as uint8, with torch's kernel"
    sameness = "close"
    by_hand = FOR_SMALL
    defers_images = True
