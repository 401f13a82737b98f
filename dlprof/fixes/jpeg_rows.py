"""A JPEG is decoded only down to the last row that is cropped, and never copied whole."""

from dataclasses import dataclass
from typing import Any

from dlprof.fixes.base import Fix, Read, Specimen, Suggestion


@dataclass(frozen=True)
class JpegRows(Fix):
    name = "jpeg_rows"
    depends_on = ("dataset", "transforms", "libraries")
    needs_workers = False
    needs_indices = True
    defers_images = True

    @classmethod
    def suggest(cls, specimen: Specimen) -> Suggestion | None:
        from dlprof.fixes.runtime.lazy_jpeg import Deferral

        if not specimen.read:
            return None
        with Deferral(may_reduce=False) as deferral:
            specimen.read()
        title = "decode only down to the crop"
        return Suggestion(cls(), title, "decoding", None) if deferral.crops else None

    def reading(self, read: Read, dataset: Any) -> Read:
        from dlprof.fixes.runtime.lazy_jpeg import deferred

        return deferred(read, dataset, may_reduce=False)
