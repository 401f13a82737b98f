"""Measures by how much mismatched values differ, and judges whether they are still close."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, takewhile
from statistics import fmean

import numpy as np

from dlprof import units
from dlprof.analysis.sameness import images
from dlprof.analysis.sameness.positions import BatchComparison, Mismatch, difference_at
from dlprof.analysis.sameness.recorded import Example, Judgement, LoaderRecording
from dlprof.records import group, schema
from dlprof.wire.recordings import read_draws

# At most this much of each side's differing values is stored in the scratch folder.
KEPT_BYTES, KEPT_PIECES = 256 << 20, 4000
SCALE_FROM = 16  # images
EXCERPT_VALUES, EXCERPT_CHARACTERS = 6, 60


def worth_keeping(compared: BatchComparison) -> list[Mismatch]:
    """Choose the mismatches whose values to store: each field's first, then as many as fit."""
    fields = group(compared.mismatches, lambda each: each.piece.field).values()
    firsts = [own[0] for own in fields]
    room, kept = KEPT_BYTES, []
    for mismatch in compared.mismatches[:KEPT_PIECES]:
        if (room := room - mismatch.piece.bytes) > 0:
            kept.append(mismatch)
    return firsts[:KEPT_PIECES] + kept


@dataclass(frozen=True)
class _Inspection:
    """The result of inspecting the values of one mismatch."""

    mismatch: Mismatch
    change: str | None  # None for an image that is close
    mean_error: float | None = None
    largest_error: float | None = None
    scale: images.Scale | None = None


def judge_values(a: LoaderRecording, b: LoaderRecording, compared: BatchComparison) -> Judgement:
    """Judge the data `close` or `different`. Both sides must hold the values `worth_keeping`."""
    fields = group(compared.mismatches, lambda each: each.piece.field)
    scales = {name: _scale(a, name, own) for name, own in fields.items()}
    looks = []
    for mismatch in compared.mismatches:
        look = _inspect(a, b, mismatch, scales[mismatch.piece.field])
        if look and look.change:
            return _different(a, b, compared, look, look.change)
        looks += [look] if look else []
    if _draw_differently(a, b):
        return _different(a, b, compared, looks[0], "a random step was dropped, added or changed")
    worst = max(looks, key=lambda look: look.mean_error or 0.0)
    mean = fmean(look.mean_error or 0.0 for look in looks)
    largest = max(look.largest_error or 0.0 for look in looks)
    message = (
        f"{worst.mismatch.piece.field} differs by {units.error(mean)} grey levels on average, "
        f"and by {units.error(largest)} at most, in {units.count(len(looks), 'image')} whose "
        "values were compared. Everything else is exact."
    )
    difference = _described(a, worst, message) | {"mean_error": mean, "largest_error": largest}
    return Judgement("close", compared.samples, None, difference, _example(a, b, worst))


def _different(
    a: LoaderRecording,
    b: LoaderRecording,
    compared: BatchComparison,
    look: _Inspection,
    change: str,
) -> Judgement:
    field = look.mismatch.piece.field
    own = [each for each in compared.mismatches if each.piece.field == field]
    message = f"{field}: {change}."
    if look.mismatch.piece.sample is not None and look.mismatch.is_of_values:
        message += f" It differs in {len(own):,} of {units.count(compared.samples, 'sample')}."
    others = list(
        dict.fromkeys(e.piece.field for e in compared.mismatches if e.piece.field != field)
    )
    if others:
        message += f" Also not exact: {', '.join(others[:4])}{', ...' if others[4:] else ''}."
    difference = _described(a, look, message)
    return Judgement("different", compared.samples, None, difference, _example(a, b, look))


def _described(a: LoaderRecording, look: _Inspection, message: str) -> schema.BatchDifference:
    return difference_at(a.name, look.mismatch, message) | {
        "mean_error": look.mean_error,
        "largest_error": look.largest_error,
        "is_in_grey_levels": look.scale is not None,
    }


def _values(
    a: LoaderRecording, b: LoaderRecording, mismatch: Mismatch
) -> tuple[np.ndarray | None, np.ndarray | None]:
    ours = a.values(mismatch.spot_a, mismatch.a) if mismatch.a else None
    return ours, b.values(mismatch.spot_b, mismatch.b) if mismatch.b else None


def _scale(a: LoaderRecording, field: str, mismatches: list[Mismatch]) -> images.Scale | None:
    def frames() -> Iterator[np.ndarray]:
        for each in mismatches[:KEPT_PIECES]:
            if each.a and (values := a.values(each.spot_a, each.a)) is not None:
                found = images.as_frames(values, each.a.type)
                yield from () if found is None else (found,)

    examples = list(islice(frames(), SCALE_FROM))
    return images.scale_of(field, examples) if examples else None


def _in_grey_levels(
    values: np.ndarray | None, kind: str, scale: images.Scale | None
) -> np.ndarray | None:
    frames = None if values is None else images.as_frames(values, kind)
    if frames is None or scale is None or frames.shape[1] != len(scale.step):
        return None
    return frames.astype(np.float32) if frames.dtype == np.uint8 else scale.grey_levels(frames)


def _inspect(
    a: LoaderRecording, b: LoaderRecording, mismatch: Mismatch, scale: images.Scale | None
) -> _Inspection | None:
    """Inspect the values of one mismatch. Return None for an image whose values were not kept."""
    first, second = mismatch.a, mismatch.b
    if not (first and second):
        sizes = mismatch.spot_a.batch.samples, mismatch.spot_b.batch.samples
        if sizes[0] != sizes[1]:
            return _Inspection(
                mismatch, f"A's batch has {sizes[0]} samples, and B's has {sizes[1]}"
            )
        return _Inspection(mismatch, f"only {'A' if first else 'B'} has it")
    change = None
    if first.type != second.type:
        change = f"{first.type} in A, and {second.type} in B"
    elif first.shape != second.shape:
        change = f"its shape is {first.shape} in A, and {second.shape} in B"
    ours, theirs = _values(a, b, mismatch)
    if ours is None or theirs is None:
        is_an_image = scale and not change
        return None if is_an_image else _Inspection(mismatch, change or "its values differ")
    if ours.shape != theirs.shape or not {ours.dtype.kind, theirs.dtype.kind} <= set("biuf"):
        return _Inspection(mismatch, change or "its values differ", scale=scale)
    grey_a, grey_b = (_in_grey_levels(each, first.type, scale) for each in (ours, theirs))
    with np.errstate(invalid="ignore", over="ignore"):
        if grey_a is None or grey_b is None:
            errors = np.abs(theirs.astype(float) - ours.astype(float))
            change, scale = change or "its values differ", None
        else:
            errors = np.abs(grey_b - grey_a)
            change = change or images.change_between(grey_a, grey_b)
    if not (errors := errors[np.isfinite(errors)]).size:
        return _Inspection(mismatch, change, scale=scale)
    return _Inspection(mismatch, change, float(errors.mean()), float(errors.max()), scale)


def _draw_differently(a: LoaderRecording, b: LoaderRecording) -> bool:
    ours, theirs = read_draws(a.folder), read_draws(b.folder)
    return any(ours[batch] != theirs[batch] for batch in ours.keys() & theirs.keys())


def _example(a: LoaderRecording, b: LoaderRecording, look: _Inspection) -> Example | None:
    ours, theirs = _values(a, b, look.mismatch)
    if ours is None or theirs is None:
        return None
    grey_a, grey_b = (
        _in_grey_levels(each, look.mismatch.piece.type, look.scale) for each in (ours, theirs)
    )
    if grey_a is not None and grey_b is not None:
        return Example("", "", images.pictures(grey_a, grey_b))
    return Example(*_excerpts(ours, theirs))


def _excerpts(a: np.ndarray, b: np.ndarray) -> tuple[str, str]:
    """Return a short excerpt of each array, from about where they first differ."""
    if a.dtype.kind == b.dtype.kind == "U" and a.ndim == b.ndim == 0:
        ours, theirs = str(a), str(b)
        shared = len(list(takewhile(bool, map(str.__eq__, ours, theirs))))
        start = max(0, shared - EXCERPT_CHARACTERS // 2)
        return _cut(ours, start), _cut(theirs, start)
    flat_a, flat_b = a.ravel(), b.ravel()
    shared = min(len(flat_a), len(flat_b))
    start = 0
    if max(len(flat_a), len(flat_b)) > EXCERPT_VALUES and a.dtype.kind == b.dtype.kind:
        start = int(np.append(flat_a[:shared] != flat_b[:shared], True).argmax())
    return _listed(flat_a, start), _listed(flat_b, start)


def _cut(text: str, start: int) -> str:
    end = start + EXCERPT_CHARACTERS
    return f"{'...' if start else ''}{text[start:end]!r}{'...' if text[end:] else ''}"


def _listed(values: np.ndarray, start: int) -> str:
    shown = ", ".join(str(each)[:EXCERPT_CHARACTERS] for each in values[start:][:EXCERPT_VALUES])
    more = ", ..." if len(values) > start + EXCERPT_VALUES else ""
    return f"{f'from value {start:,}: ' if start else ''}{shown}{more}"
