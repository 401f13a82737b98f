"""`dataset.pipeline=fast`: the standard pipeline's pictures, for a fraction of the work."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image

from dlprof.datasets.images import as_rgb
from dlprof.datasets.transforms import CenterCrop, Resize
from dlprof.errors import ConfigError
from dlprof.fixes.runtime.pixels import cropped, resized


@dataclass(frozen=True)
class DecodeCrop:
    """Decodes a JPEG at 1/2, 1/4 or 1/8 size where that leaves enough pixels, and keeps only
    the part that the centre crop would."""

    resize: Resize
    crop: CenterCrop

    def __call__(self, data: bytes) -> torch.Tensor:
        image = Image.open(io.BytesIO(data))
        size = self.resize.size_for(*image.size)
        drafted = image.draft("RGB", size)
        width, height = drafted[1][2:] if drafted else image.size
        left, top, right, bottom = self.crop.box_for(*size)
        across, down = width / size[0], height / size[1]
        (left, right), (top, bottom) = _span(left, right, across), _span(top, bottom, down)
        image.load()
        return cropped(as_rgb(image), (left, top, right, bottom))


def _span(start: int, end: int, scale: float) -> tuple[int, int]:
    """In source pixels: at least one, and none beyond the edge."""
    last = max(1, round(end * scale))
    return min(round(start * scale), last - 1), last


@dataclass(frozen=True)
class ResizeUint8:
    size: tuple[int, int] | None

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        return (resized(pixels, self.size) if self.size else pixels)[:3]


@dataclass(frozen=True)
class NormaliseOnDevice:
    """ToTensor and Normalize, for a whole batch that has been moved as uint8."""

    scale: torch.Tensor
    shift: torch.Tensor

    def __call__(self, batch: Any) -> Any:
        images, *rest = batch
        return [self._normalised(images), *rest]

    def _normalised(self, images: Any) -> Any:
        if isinstance(images, list):
            return [self._normalised(image) for image in images]
        scale, shift = (x.to(images.device, non_blocking=True) for x in (self.scale, self.shift))
        return images.float().mul_(scale).add_(shift)


def split_transforms(transforms: list[Any]) -> tuple[DecodeCrop, list[Any], Callable[[Any], Any]]:
    """What the decoder, the worker and the device each do of the configured transforms."""
    names = [type(transform).__name__ for transform in transforms]
    begins_well = [*map(type, transforms[:2])] == [Resize, CenterCrop]
    if not begins_well or names[-2:] != ["ToTensor", "Normalize"]:
        raise ConfigError(
            "dataset.pipeline=fast needs dataset.transforms to begin with dlprof's Resize and "
            f"CenterCrop, and to end with ToTensor and Normalize. They are: {', '.join(names)}."
        )
    resize, crop, *between, _, normalize = transforms
    mean, std = (torch.tensor(x).view(-1, 1, 1) for x in (normalize.mean, normalize.std))
    on_device = NormaliseOnDevice(1 / (255 * std), -mean / std)
    return DecodeCrop(resize, crop), [ResizeUint8(crop.size), *between], on_device
