"""The resize and crop of the standard image pipeline, scaled to `dataset.resolution`."""

from PIL import Image

from dlprof.config.options import Resolution, Scale, parse_resolution


class Resize:
    """Scales an image, keeping its aspect ratio, to cover `margin` times the resolution.

    For a resolution of 224 this is torchvision's `Resize(256)`.
    """

    def __init__(self, resolution: Resolution, margin: Scale = 256 / 224) -> None:
        size = parse_resolution(resolution)
        self.cover = size and (round(size[0] * margin), round(size[1] * margin))

    def size_for(self, width: int, height: int) -> tuple[int, int]:
        if self.cover is None:
            return width, height
        least_height, least_width = self.cover
        if least_height * width >= least_width * height:
            return int(least_height * width / height), least_height
        return least_width, int(least_width * height / width)

    def __call__(self, image: Image.Image) -> Image.Image:
        if self.cover is None:
            return image
        return image.resize(self.size_for(*image.size), Image.Resampling.BILINEAR)


class CenterCrop:
    """Crops the centre of an image to the resolution. At `native` it does nothing."""

    def __init__(self, resolution: Resolution) -> None:
        self.size = parse_resolution(resolution)

    def box_for(self, width: int, height: int) -> tuple[int, int, int, int]:
        kept_height, kept_width = self.size or (height, width)
        left, top = round((width - kept_width) / 2), round((height - kept_height) / 2)
        return left, top, left + kept_width, top + kept_height

    def __call__(self, image: Image.Image) -> Image.Image:
        return image if self.size is None else image.crop(self.box_for(*image.size))
