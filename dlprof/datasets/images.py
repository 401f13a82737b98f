"""Reads and decodes image files, for every dataset that has them."""

import io
from importlib.util import find_spec
from typing import Any

from PIL import Image, UnidentifiedImageError

from dlprof.errors import ConfigError, DataError
from dlprof.instrument.core.stages import stage
from dlprof.storage.locations import is_url
from dlprof.storage.remote import RemotePath

SUFFIXES: tuple[str, ...] = (
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".jp2",
    ".png",
    ".bmp",
    ".gif",
    ".tga",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
    ".pbm",
    ".pnm",
    ".webp",
)
if find_spec("PIL._avif"):  # from Pillow 11.3
    SUFFIXES += (".avif",)


def decode(data: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(data))
    image.load()
    return as_rgb(image)


def as_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "P":  # Pillow warns about a palette with transparency, except via RGBA
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")


def read_image(file: str, decoder: Any = decode) -> Any:
    try:
        with stage("read"):
            if is_url(file):
                data = RemotePath(file).read_bytes()
            else:
                with open(file, "rb", buffering=0) as stream:
                    data = stream.read()
        with stage("decode"):
            return decoder(data)
    except ConfigError:
        raise
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        is_unknown = isinstance(error, UnidentifiedImageError)
        why = "it is not an image" if is_unknown else getattr(error, "strerror", None) or error
        raise DataError(f"Cannot load {file}: {why}. Repair or remove it") from error
