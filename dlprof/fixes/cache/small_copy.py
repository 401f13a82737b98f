"""An image that has its full size for the transforms, and a smaller copy's pixels. So the random
draws, boxes and masks are computed as before."""

from typing import Any

from PIL import Image

from dlprof.fixes.runtime.lazy_jpeg import SMOOTH, LazyImage
from dlprof.fixes.runtime.pixels import Box


def factor_for(image: Image.Image, shortest_side: int) -> int:
    """Only photographs are shrunk. A mask must keep its exact values."""
    return min(image.size) // shortest_side if image.mode == "RGB" else 1


def standing_for(copy: Image.Image, size: tuple[int, int], factor: int) -> Image.Image:
    return _small((copy, factor), (0, 0, *size), copy.info)


def _small(source: Any, box: Box, info: Any) -> Image.Image:
    image: Any = Image.new("RGB", (0, 0))
    image._size, image.info = (box[2] - box[0], box[3] - box[1]), info.copy()
    image.__class__, image._source, image._box = _Small, source, box
    return image  # type: ignore[no-any-return]


class _Small(LazyImage):
    _source: Any  # the copy, and how many times smaller it is

    def decode(self) -> None:
        self.im = self.resize(self.size, Image.Resampling.BILINEAR).im

    def resize(self, size: Any, resample: Any = None, *args: Any, **kwargs: Any) -> Image.Image:
        smoothing = Image.Resampling.BICUBIC if resample is None else resample
        if smoothing not in SMOOTH or args or kwargs:
            self.decode()
            return self.resize(size, smoothing, *args, **kwargs)
        copy, factor = self._source
        resized: Image.Image = copy.resize(size, smoothing, [edge / factor for edge in self._box])
        return resized

    def _is_current(self) -> bool:
        return True

    def _part(self, box: Box) -> Image.Image:
        return _small(self._source, box, self.info)
