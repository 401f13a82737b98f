"""Compares two recordings batch by batch."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from dlprof import units
from dlprof.analysis.sameness.recorded import BatchPosition, LoaderRecording
from dlprof.records import schema
from dlprof.wire.recordings import Piece

# Where batches vary in size, another order moves their number in an epoch by up to this share,
# and the mean size of the first few by up to that.
BATCHES_VARY, SIZES_VARY = 0.05, 0.4


class Mismatch(NamedTuple):
    """One field of one sample that differs. `a` or `b` is None on the side that lacks it."""

    spot_a: BatchPosition
    spot_b: BatchPosition
    a: Piece | None
    b: Piece | None

    @property
    def piece(self) -> Piece:
        either = self.a or self.b
        assert either
        return either

    @property
    def is_of_values(self) -> bool:
        return bool(self.a and self.b) and _form(self.a) == _form(self.b)

    @property
    def is_of_types(self) -> bool:
        return bool(self.a and self.b and self.a.type != self.b.type)


@dataclass(frozen=True)
class BatchComparison:
    samples: int
    mismatches: list[Mismatch]
    opaque: Piece | None  # the first that could not be compared
    has_a_second_epoch: bool = False


def compare_in_order(a: LoaderRecording, b: LoaderRecording) -> BatchComparison:
    """Compare the batches at the same positions, as far as both recordings go."""
    others = {spot[:3]: spot for spot in b.spots()}
    pairs = [(spot, others[spot[:3]]) for spot in a.spots() if spot[:3] in others]
    pieces = (piece for pair in pairs for spot in pair for piece in spot.batch.pieces.values())
    return BatchComparison(
        samples=sum(spot.batch.samples for spot, _ in pairs),
        mismatches=[mismatch for pair in pairs for mismatch in _mismatches(*pair)],
        opaque=next((piece for piece in pieces if piece.checksum is None), None),
        has_a_second_epoch=any(spot.epoch for spot, _ in pairs),
    )


def _mismatches(a: BatchPosition, b: BatchPosition) -> Iterator[Mismatch]:
    for place in a.batch.pieces | b.batch.pieces:
        ours, theirs = a.batch.pieces.get(place), b.batch.pieces.get(place)
        if ours != theirs:
            yield Mismatch(a, b, ours, theirs)


def _form(piece: Piece | None) -> tuple[str, list[int]] | None:
    return (piece.type, piece.shape) if piece else None


def size_difference(a: LoaderRecording, b: LoaderRecording) -> str | None:
    """Describe a difference in the epochs' sizes that no order or random draw explains, if any."""
    if len(a.recordings) != len(b.recordings):
        return f"A has {units.count(len(a.recordings), 'rank')}, and B has {len(b.recordings)}."
    sizes = a.facts["batch_size"], b.facts["batch_size"]
    if all(sizes) and sizes[0] != sizes[1]:
        return f"A's batch size is {sizes[0]}, and B's is {sizes[1]}."
    if not all(sizes) and (message := _other_sizes(a, b)):
        return message
    if not (a.facts["is_stream"] or b.facts["is_stream"]):
        batches = a.facts["length"], b.facts["length"]
        if all(batches) and batches[0] != batches[1]:
            return f"An epoch has {batches[0]:,} batches in A, and {batches[1]:,} in B."
        samples = a.facts["dataset_length"], b.facts["dataset_length"]
        if all(sizes) and all(samples) and samples[0] != samples[1]:
            return f"A's dataset has {samples[0]:,} samples, and B's has {samples[1]:,}."
    for nth, (ours, theirs) in enumerate(zip(_epoch_sizes(a), _epoch_sizes(b), strict=False)):
        if ours.has_fewer_than(theirs) or theirs.has_fewer_than(ours):
            message = f"Epoch {nth} has {ours} samples in A, and {theirs} in B."
            is_cut = b.facts["is_stream"] and b.facts["drop_last"]
            return f"{message} Each worker drops its own last batch." if is_cut else message
    return None


def _other_sizes(a: LoaderRecording, b: LoaderRecording) -> str | None:
    """Compare the batch sizes of loaders that do not state them. Last batches may be short."""
    sizes = [[spot.batch.samples for spot in side.spots()] for side in (a, b)]
    ours, theirs = (own[: min(map(len, sizes))] for own in sizes)
    if all(own.count(max(own)) > len(own) / 2 for own in (ours, theirs)):
        means, tolerance = (float(max(ours)), float(max(theirs))), 0.0
    else:
        means, tolerance = (fmean(ours), fmean(theirs)), SIZES_VARY
    if math.isclose(*means, rel_tol=tolerance):
        return None
    return f"A's batches have {units.count(means[0], 'sample')}, and B's {units.brief(means[1])}."


class _EpochSize(NamedTuple):
    samples: int
    has_ended: bool

    def has_fewer_than(self, other: "_EpochSize") -> bool:
        return self.has_ended and self.samples < other.samples

    def __str__(self) -> str:
        return f"{self.samples:,}" if self.has_ended else f"at least {self.samples:,}"


def _epoch_sizes(recorded: LoaderRecording) -> Iterator[_EpochSize]:
    for epochs in zip(
        *(recording.epochs for recording in recorded.recordings.values()), strict=False
    ):
        samples = sum(batch.samples for epoch in epochs for batch in epoch.batches)
        yield _EpochSize(samples, all(epoch.has_ended for epoch in epochs))


def has_read_samplers(a: LoaderRecording, b: LoaderRecording) -> bool:
    return all(
        recording.epochs[0].sampled for side in (a, b) for recording in side.recordings.values()
    )


def sampler_difference(a: LoaderRecording, b: LoaderRecording) -> str | None:
    """Describe how the samplers differ beyond their order, or return None. Which samples a last
    batch drops, or repeats to fill up the ranks, counts as order."""
    has_last_batch_cut = a.facts["drop_last"] or a.facts["batch_size"] is None
    for nth, sides in enumerate(zip(_sampled(a), _sampled(b), strict=False)):
        ours, theirs = (Counter(index for batch in side for index in batch) for side in sides)
        if not math.isclose(len(sides[0]), len(sides[1]), rel_tol=BATCHES_VARY):
            return f"Epoch {nth} has {len(sides[0]):,} batches in A, and {len(sides[1]):,} in B."
        apart = max((ours - theirs).total(), (theirs - ours).total())
        if apart >= len(a.recordings) * (max(map(len, sides[0])) if has_last_batch_cut else 1):
            return (
                f"B's sampler chooses other samples: in epoch {nth}, {apart:,} of "
                f"{max(ours.total(), theirs.total()):,} are on one side only."
            )
    return None


def _sampled(recorded: LoaderRecording) -> Iterator[list[list[int]]]:
    """Yield each epoch's batches of indices, over all ranks."""
    for epochs in zip(
        *(recording.epochs for recording in recorded.recordings.values()), strict=False
    ):
        if not all(epoch.sampled for epoch in epochs):
            return
        yield [batch for epoch in epochs for batch in epoch.sampled or ()]


def difference_at(loader: str, mismatch: Mismatch, message: str) -> schema.BatchDifference:
    spot, a, b = mismatch.spot_a, mismatch.a, mismatch.b
    return overall_difference(loader, message) | {
        "rank": spot.rank,
        "epoch": spot.epoch,
        "batch": spot.position,
        "field": mismatch.piece.field,
        "sample": mismatch.piece.sample,
        "dtype_a": a.type if a else None,
        "dtype_b": b.type if b else None,
        "shape_a": a.shape if a else None,
        "shape_b": b.shape if b else None,
    }


def overall_difference(loader: str, message: str) -> schema.BatchDifference:
    return {
        "message": message,
        "loader": loader,
        "rank": None,
        "epoch": None,
        "batch": None,
        "field": None,
        "sample": None,
        "dtype_a": None,
        "dtype_b": None,
        "shape_a": None,
        "shape_b": None,
        "mean_error": None,
        "largest_error": None,
        "is_in_grey_levels": False,
    }
