"""Distinguishes an image that was only resampled differently from one that was changed."""

import re
from typing import NamedTuple

import numpy as np

from dlprof import units
from dlprof.shapes import image_layout

NOT_AN_IMAGE = re.compile(r"mask|label|seg|depth|box|target|flow|point", re.IGNORECASE)
SMALLEST_SIDE = 8
# A mask has few values. These are the least that a grey and a colour image have.
GREY_VALUES, COLOUR_VALUES = 64, 16
# Resampling leaves errors that are fine-grained and cancel out. This is the most that any one image
# may be off, in grey levels: on average, in a channel's mean, and in that of any cell of a grid.
MEAN_ERROR, CHANNEL_SHIFT, CELL_SHIFT, CELLS = 12.0, 1.5, 12.0, 8
# Errors above rounding must also leave the cells most of their contrast, and the image about as
# sharp. A small decode is sharper than a resized large one.
ROUNDING, OF_CONTRAST, LEAST_SHARPNESS, MOST_SHARPNESS = 2.0, 0.5, 0.6, 2.2
# Values from 0 to less than this are on a scale of their own.
DARKEST = 0.25


def as_frames(values: np.ndarray, kind: str) -> np.ndarray | None:
    """Return an image or a clip as frames x channels x height x width, and None for other data."""
    if values.dtype != np.uint8 and values.dtype.kind != "f":
        return None
    if values.ndim == 2 and kind.startswith("PIL"):
        values = values[None]
    layout = image_layout(values.shape, SMALLEST_SIDE, is_one_sample=True)
    if not (layout and layout.channel_axis and values.size):
        return None
    values = np.moveaxis(values, layout.channel_axis, -3)
    return values.reshape(-1, *values.shape[-3:])


class Scale(NamedTuple):
    """For each channel, the value of black and of one grey level."""

    black: np.ndarray
    step: np.ndarray

    def grey_levels(self, frames: np.ndarray) -> np.ndarray:
        return np.asarray((frames - self.black) / self.step, np.float32)


def scale_of(field: str, examples: list[np.ndarray]) -> Scale | None:
    """Infer the grey-level scale from some of a field's frames. Return None for non-images."""
    channels = examples[0].shape[1]
    alike = [each[0] for each in examples if each.shape[1] == channels]
    pooled = [np.unique(np.concatenate([e[n].ravel() for e in alike])) for n in range(channels)]
    fewest = GREY_VALUES if channels == 1 else COLOUR_VALUES
    is_varied = any(len(np.unique(each)) > fewest for each in alike)
    if NOT_AN_IMAGE.search(field) or not is_varied or not np.isfinite(np.hstack(pooled)).all():
        return None
    if channels == 1 and all(map(_is_mostly_empty, alike)):
        return None
    black, step = np.array(list(map(_black_and_step, pooled))).T
    return Scale(black[:, None, None], step[:, None, None])


def _is_mostly_empty(frame: np.ndarray) -> bool:
    """Return whether half of the frame is at about its minimum, as in a heat map."""
    return bool(np.median(frame) - frame.min() <= np.ptp(frame) / 255)


def _black_and_step(values: np.ndarray) -> tuple[float, float]:
    """Return the values of black and of one grey level. Normalised bytes keep their spacing. Other
    values are taken to span the whole range, which can only overstate an error."""
    if values.dtype == np.uint8 or len(values) < 2:
        return 0.0, 1.0
    low, high = float(values[0]), float(values[-1])
    if low >= 0 and DARKEST <= high <= 1:
        return 0.0, 1 / 255
    are_bytes = GREY_VALUES < len(values) <= 256
    step = float(np.diff(values).min()) if are_bytes else (high - low) / 255
    return (low + high - 255 * step) / 2, step


def change_between(a: np.ndarray, b: np.ndarray) -> str | None:
    """Describe how frames `b` differ from `a`, both in grey levels. Return None if close."""
    errors = b - a
    mean = float(np.abs(errors).mean())
    if not np.isfinite(mean):
        return "B has values that are not numbers"
    if np.abs(errors).max() <= ROUNDING and np.abs(errors.mean()) <= CHANNEL_SHIFT:
        return None
    for undone, change in ((b[:, ::-1], "swapped channels"), (b[..., ::-1], "a mirror image")):
        if np.abs(undone - a).mean() < mean / 2:
            return f"B has {change}"
    if (shift := np.abs(errors.mean(axis=(2, 3))).max()) > CHANNEL_SHIFT:
        return f"a channel's mean moves by {units.brief(shift)} grey levels"
    cell_errors, contrast = _cell_means(errors), _cell_means(a).std(axis=(2, 3)).mean()
    if mean > MEAN_ERROR or cell_errors.std() > OF_CONTRAST * contrast:
        return "it differs by more than resampling would"
    if _is_shifted(a, b):
        return "B is shifted"
    sharp_a, sharp_b = (np.abs(np.diff(frames)).mean() for frames in (a, b))
    if not LEAST_SHARPNESS * sharp_a <= sharp_b <= MOST_SHARPNESS * sharp_a:
        return "B is blurred" if sharp_b < sharp_a else "B is sharper, or noisier"
    # Errors cancel less in the few pixels of a small image's cell.
    limit = CELL_SHIFT * max(1.0, CELLS * CELLS / min(a.shape[2:]))
    return "a part of it has changed" if np.abs(cell_errors).max() > limit else None


def _cell_means(frames: np.ndarray) -> np.ndarray:
    for axis in (2, 3):
        strips = np.array_split(frames, CELLS, axis)
        frames = np.stack([strip.mean(axis) for strip in strips], axis)
    return frames


def _is_shifted(a: np.ndarray, b: np.ndarray) -> bool:
    """Return whether `b` fits `a` better when it is moved by a pixel."""

    def error(down: int, right: int) -> float:
        return float(np.abs(np.roll(b, (down, right), (2, 3)) - a)[..., 1:-1, 1:-1].mean())

    return min(error(0, 1), error(0, -1), error(1, 0), error(-1, 0)) < error(0, 0)


def pictures(a: np.ndarray, b: np.ndarray) -> dict[str, np.ndarray]:
    """Return pictures of the frame that differs most, by caption, as height x width x RGB bytes."""
    if a.shape != b.shape:
        return {"A": _shown(a[0]), "B": _shown(b[0])}
    errors = np.nan_to_num(np.abs(b - a), nan=255, posinf=255)
    worst = int(errors.mean(axis=(1, 2, 3)).argmax())
    largest = float(errors[worst].max()) or 1.0
    return {
        "A": _shown(a[worst]),
        "B": _shown(b[worst]),
        f"Difference: white is {units.count(largest, 'grey level')}": _shown(
            errors[worst].max(axis=0, keepdims=True) * 255 / largest
        ),
    }


def _shown(frame: np.ndarray) -> np.ndarray:
    colours = frame[:3] if len(frame) >= 3 else frame.repeat(3, axis=0)
    return np.asarray(np.nan_to_num(colours).round().clip(0, 255), np.uint8).transpose(1, 2, 0)
