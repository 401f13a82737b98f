"""Checksums of the first samples of a pass, which show repeated data and a repeated order."""

import zlib
from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np

from dlprof.probes.digests import excerpt
from dlprof.probes.structure import leaves
from dlprof.records import schema

SAMPLES = 64
LEAVES = 64
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".tif", ".tiff")


class Fingerprinter:
    """For one worker's pass. A sample is known by its file where that is safe, because
    augmentation changes its content."""

    def __init__(self, locate: Callable[[Any], str | None] | None) -> None:
        self._locate = locate
        self.room = SAMPLES
        self.data: Any = None  # what went into collate
        self.files: list[str | None] = []  # what a reader opened for each sample

    def checksums(self, index: Any) -> schema.Checksums:
        """About the batch that has just been made."""
        is_batched = isinstance(index, list)
        indices = (index if is_batched else [index])[: self.room]
        is_split = is_batched and isinstance(self.data, list)
        samples = self.data[: self.room] if is_split else [self.data]
        files = self.files + [None] * len(samples)
        self.data, self.files, self.room = None, [], max(0, self.room - len(indices))
        prints = [
            self._print(sample, each if is_split else None, file)
            for sample, each, file in zip(samples, indices, files, strict=False)
        ]
        numbers = [int(each) for each in indices if isinstance(each, int | np.integer)]
        return {"samples": prints, "indices": numbers}

    def _print(self, sample: Any, index: Any, opened: str | None) -> int:
        file = self._locate(index) if self._locate and index is not None else None
        file = file or (opened if (opened or "").lower().endswith(IMAGE_SUFFIXES) else None)
        if file:
            return zlib.crc32(f"{file} {index}".encode(errors="replace"))
        return zlib.crc32(b"|".join(map(excerpt, islice(leaves(sample), LEAVES))))
