"""A JPEG that is about to shrink is decoded at 1/2, 1/4 or 1/8 size, or else resized by torch's
vectorised kernel. It keeps its full size for the user's code, so boxes and masks stay in step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median_high
from typing import Any

from dlprof.fixes.base import Candidate, Fix, FixContext, LoaderHooks

FOR_LARGE = """\
image = Image.open(path)
image.draft("RGB", (width, height))  # the least that you need; scale any boxes and masks to fit"""
FOR_SMALL = """\
# Resize uint8 tensors, not PIL images: start the transforms with
v2.PILToTensor(), v2.RandomResizedCrop(...)  # or v2.Resize(...), from torchvision.transforms"""


@dataclass(frozen=True)
class ReducedJpeg(Fix):
    name = "reduced_jpeg"
    sameness = "close"
    depends_on = ("dataset", "transforms", "libraries", "samples")
    needs_workers = False
    needs_indices = True
    defers_images = True

    @classmethod
    def candidates(cls, context: FixContext) -> Iterator[Candidate]:
        from dlprof.fixes.runtime.lazy_jpeg import Deferral

        if not context.read:
            return
        with Deferral(may_reduce=True) as deferral:
            context.read()
        if deferral.scales and (scale := median_high(deferral.scales)) > 1:
            yield Candidate(cls(), f"decode at 1/{scale} size", "decoding", FOR_LARGE)
        elif deferral.scales:
            yield Candidate(cls(), "resize with torch's kernel", "resizing", FOR_SMALL)

    def install(self, loader: Any, fixes: Sequence[Fix]) -> LoaderHooks:
        from dlprof.fixes.runtime.lazy_jpeg import deferred

        return LoaderHooks(read=partial(deferred, may_reduce=True))
