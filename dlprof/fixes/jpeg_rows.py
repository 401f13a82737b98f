"""A JPEG is decoded only down to the last row that is cropped, and never copied whole."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from dlprof.fixes.base import Candidate, Fix, FixContext, LoaderHooks


@dataclass(frozen=True)
class JpegRows(Fix):
    name = "jpeg_rows"
    depends_on = ("dataset", "transforms", "libraries")
    needs_workers = False
    needs_indices = True
    defers_images = True

    @classmethod
    def candidates(cls, context: FixContext) -> Iterator[Candidate]:
        from dlprof.fixes.runtime.lazy_jpeg import Deferral

        if context.read:
            with Deferral(may_reduce=False) as deferral:
                context.read()
            if deferral.crops:
                yield Candidate(cls(), "decode only down to the crop", "decoding", None)

    def install(self, loader: Any, fixes: Sequence[Fix]) -> LoaderHooks:
        from dlprof.fixes.runtime.lazy_jpeg import deferred

        return LoaderHooks(read=partial(deferred, may_reduce=False))
