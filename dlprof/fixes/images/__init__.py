"""The fixes that decode less of an image, or keep it as bytes for longer."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median_high
from typing import Annotated, Any

from dlprof.config.options import Rule
from dlprof.fixes.base import Candidate, Fix, FixContext, LoaderHooks, Phase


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

        if context.read:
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
# Resize uint8 tensors, not PIL images: start the transforms with
v2.PILToTensor(), v2.RandomResizedCrop(...)  # or v2.Resize(...), from torchvision.transforms"""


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

        if not context.read:
            return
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
# End the transforms with PILToTensor(), in place of {}. In the loop:
images = images.to(device).float().div(255)  # and then normalize(images), if you had that"""
Device = Annotated[
    Any,
    Rule("a device such as cuda", lambda v: bool(re.fullmatch("cuda|xpu|mps|cpu", str(v)))),
]


@dataclass(frozen=True)
class Uint8Images(Fix):
    """Sends images from the workers as uint8, and converts them to floats when they arrive."""

    name = "uint8_images"
    phase = Phase.SEND
    depends_on = (*Fix.depends_on, "libraries")
    needs_indices = True
    defers_images = True

    device: Device = None  # where the images are to arrive

    @classmethod
    def candidates(cls, context: FixContext) -> Iterator[Candidate]:
        from dlprof.fixes.handover.packing import split_batch
        from dlprof.fixes.images import deferred

        if not context.read:
            return
        with deferred.deferring():
            tensors = split_batch(context.collate(context.read())).tensors
        if (waiting := next(filter(deferred.is_deferred, tensors), None)) is not None:
            by_hand = FOR_BYTES.format(" and ".join(waiting.table.steps))
            fix = cls(context.profile["device"])
            yield Candidate(fix, "send images as uint8", "normalising", by_hand)

    def settings(self) -> dict[str, Any]:
        return {"pin_memory": False} if self.device else {}  # torch would pin what has arrived

    def install(self, loader: Any, fixes: Sequence[Fix]) -> LoaderHooks:
        import torch

        from dlprof.fixes.handover.buffers import Arrival
        from dlprof.fixes.images.deferred import read_deferring

        device = _models_gpu() if self.device == "cuda" else self.device
        arrival = Arrival(device, loader.pin_memory and torch.cuda.is_available())
        return LoaderHooks(read=partial(read_deferring, arrival))


def _models_gpu() -> str:
    """Return the GPU where this process holds the most memory, which may not be the current one."""
    import torch

    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    held = {f"cuda:{each}": torch.cuda.memory_allocated(each) for each in gpus}
    return max(held, key=held.__getitem__) if any(held.values()) else "cuda"
