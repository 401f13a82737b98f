"""Resizes Pillow's images with torch's vectorised kernel, which is about five times as fast."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import interpolate

Box = tuple[int, int, int, int]


def cropped(image: Image.Image, box: Box) -> torch.Tensor:
    """An RGB image's part, in one copy, where crop() and tobytes() make three. It has four
    channels, as Pillow stores it and as the kernel takes it."""
    left, top, right, bottom = box
    pixels = np.empty((bottom - top, right - left, 4), np.uint8)
    canvas = Image.frombuffer("RGBX", (right - left, bottom - top), pixels, "raw", "RGBX", 0, 1)
    canvas.im.paste(image.im, (-left, -top, image.width - left, image.height - top))
    return torch.from_numpy(pixels).permute(2, 0, 1)


def resized(pixels: torch.Tensor, size: tuple[int, int], mode: str = "bilinear") -> torch.Tensor:
    """To height x width. With a batch's own strides, the result is not rearranged."""
    batch = pixels.permute(1, 2, 0)[None].permute(0, 3, 1, 2)
    return interpolate(batch, size, mode=mode, antialias=True)[0]


def as_image(pixels: torch.Tensor) -> Image.Image:
    rows = pixels.permute(1, 2, 0).contiguous().numpy()
    return decoded((rows.shape[1], rows.shape[0]), rows, "raw", "RGBX")


def decoded(size: tuple[int, int], data: Any, decoder: str, arguments: Any) -> Image.Image:
    """As Image.frombytes, which would first paint it black."""
    image = Image.new("RGB", size, None)
    image.frombytes(data, decoder, arguments)
    return image
