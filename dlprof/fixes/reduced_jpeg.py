"""A JPEG that is about to shrink is decoded at 1/2, 1/4 or 1/8 size, or else resized by torch's
vectorised kernel. It keeps its full size for the user's code, so boxes and masks stay in step."""

from dataclasses import dataclass
from statistics import median_high
from typing import Any

from dlprof.fixes.base import Fix, Read, Specimen, Suggestion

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
    def suggest(cls, specimen: Specimen) -> Suggestion | None:
        from dlprof.fixes.runtime.lazy_jpeg import Deferral

        if not specimen.read:
            return None
        with Deferral(may_reduce=True) as deferral:
            specimen.read()
        if not deferral.scales:
            return None
        if (scale := median_high(deferral.scales)) == 1:
            return Suggestion(cls(), "resize with torch's kernel", "resizing", FOR_SMALL)
        return Suggestion(cls(), f"decode at 1/{scale} size", "decoding", FOR_LARGE)

    def reading(self, read: Read, dataset: Any) -> Read:
        from dlprof.fixes.runtime.lazy_jpeg import deferred

        return deferred(read, dataset, may_reduce=True)
