"""Guesses from an array's shape whether it holds images, and how they are laid out."""

from collections.abc import Sequence
from typing import NamedTuple


class ImageLayout(NamedTuple):
    channel_axis: int | None  # from the end. Grey images may have none
    channels: int
    height: int
    width: int


def image_layout(
    shape: Sequence[int], least_side: int, is_one_sample: bool = False
) -> ImageLayout | None:
    """Return the layout of an image, a clip or a batch of those, or None if it is too small.

    In a batch, an axis of 4 before the rows is more often samples or frames than channels.
    """
    places = [(-1, 3), (-1, 1), (-1, 4), (-3, 3), (-4, 3), (-3, 1), (-4, 1)]
    for axis, channels in places + [(-3, 4), (-4, 4)] * is_one_sample:
        if len(shape) >= max(3, -axis) and shape[axis] == channels:
            height, width = shape[-3:-1] if axis == -1 else shape[-2:]
            is_large = min(height, width) >= least_side
            return ImageLayout(axis, channels, height, width) if is_large else None
    is_grey = len(shape) >= 2 and min(shape[-2:]) >= least_side
    return ImageLayout(None, 1, shape[-2], shape[-1]) if is_grey else None
