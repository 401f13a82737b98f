"""`dataset.pipeline=fast`: the fixes `reduced_jpeg` and `uint8_images`, inside the dataset."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image

from dlprof.errors import ConfigError
from dlprof.fixes.handover import buffers
from dlprof.fixes.images.casts import bytes_of
from dlprof.fixes.images.lazy_jpeg import Deferral


def read_reduced(load: Callable[[int], Image.Image], index: int) -> torch.Tensor:
    """Return the image from `load(index)` as uint8, with its JPEG decoded at a reduced size."""
    with suppress(OSError), Deferral(may_reduce=True):
        return bytes_of(load(index))
    return bytes_of(load(index))  # a damaged file then fails where the error can name it


@dataclass(frozen=True)
class NormaliseOnDevice:
    """Applies ToTensor and Normalize to a whole uint8 batch, after its move to the device."""

    table: torch.Tensor  # the float for each byte of each channel

    @classmethod
    def of(cls, transforms: list[Any]) -> "NormaliseOnDevice":
        names = [type(transform).__name__ for transform in transforms]
        if names[-2:] != ["ToTensor", "Normalize"]:
            raise ConfigError(
                "dataset.pipeline=fast needs dataset.transforms to end with ToTensor and "
                f"Normalize. They are: {', '.join(names)}."
            )
        every_byte = Image.frombytes("L", (256, 1), bytes(range(256))).convert("RGB")
        return cls(transforms[-1](transforms[-2](every_byte))[:, 0])

    def __call__(self, batch: Any) -> Any:
        images, *rest = batch
        return [self._floats_of(images), *rest]

    def _floats_of(self, images: Any) -> Any:
        if isinstance(images, list):
            return list(map(self._floats_of, images))
        if images.is_cpu:
            return buffers.expand_pixels(images, self.table, buffers.Arrival())
        return buffers.expand_on_device(str(images.device), images, self.table)
