"""Stores the frames of ordinary footage as JPEGs. Masks and depth must stay exact."""

import io
import re
import struct
from typing import Any

import numpy as np
from PIL import Image

from dlprof.fixes.video.videos import Video

FOOTAGE_CODECS = ("h264", "hevc", "av1", "vp8", "vp9", "mpeg4", "mpeg2video", "mjpeg")
NOT_FOOTAGE = re.compile(r"mask|seg|label|annot|depth|dispar|flow|normal", re.IGNORECASE)
# In a mask, so few coarse colours cover this share of the picture.
FEW_COLOURS, FLAT_SHARE = 24, 0.9
RANGE = struct.Struct("<2d")  # what 0 and 255 stand for


def may_compress(video: Video, steps: str) -> bool:
    names = "/".join((video.file.path or "").split("/")[-3:])
    is_labelled = NOT_FOOTAGE.search(names) or "nearest" in steps
    return video.layout.codec in FOOTAGE_CODECS and not is_labelled


def compress(frame: np.ndarray, quality: int) -> bytes | None:
    """Return the frame as a JPEG, or None unless it looks like a photograph in colour."""
    pixels = _as_pixels(frame)
    if pixels is None or not (frame.dtype == np.uint8 or frame.dtype.kind == "f"):
        return None
    low, high = (
        (0.0, 255.0) if frame.dtype == np.uint8 else (float(frame.min()), float(frame.max()))
    )
    if frame.dtype != np.uint8 and low < high:
        pixels = ((pixels - low) * (255 / (high - low))).round().astype(np.uint8)
    if pixels.dtype != np.uint8 or _is_grey_or_flat(pixels[::4, ::4].reshape(-1, 3)):
        return None
    Image.fromarray(np.ascontiguousarray(pixels)).save(
        file := io.BytesIO(), "JPEG", quality=quality
    )
    data = RANGE.pack(low, high) + file.getvalue()
    return data if len(data) < frame.nbytes else None


def expand(data: Any, frame: np.ndarray) -> None:
    """Fill `frame` with what `compress` has made."""
    (low, high), pixels = RANGE.unpack_from(data), _as_pixels(frame)
    assert pixels is not None
    decoded = np.asarray(Image.open(io.BytesIO(data[RANGE.size :]), formats=["JPEG"]))
    if frame.dtype != np.uint8:
        decoded = np.linspace(low, high, 256, dtype=frame.dtype)[decoded]
    pixels[...] = decoded


def _as_pixels(frame: np.ndarray) -> np.ndarray | None:
    """Return a view with the three channels last."""
    shape = (frame := frame.squeeze()).shape
    has_channels = len(shape) == 3 and shape.count(3) == 1
    return np.moveaxis(frame, shape.index(3), -1) if has_channels else None


def _is_grey_or_flat(colours: np.ndarray) -> bool:
    red, green, blue = colours.T.astype(np.int16)
    if max(np.abs(red - green).max(), np.abs(blue - green).max()) <= 4:
        return True
    counts = np.bincount(red // 8 * 1024 + green // 8 * 32 + blue // 8)
    return bool(np.sort(counts)[-FEW_COLOURS:].sum() >= FLAT_SHARE * len(colours))
