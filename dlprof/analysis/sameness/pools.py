"""Compares two recordings as pools of samples in any order, and by how varied their samples are."""

from collections import Counter
from collections.abc import Collection
from itertools import pairwise, takewhile
from statistics import fmean
from typing import NamedTuple

from dlprof import units
from dlprof.analysis.sameness.positions import BatchComparison, Mismatch, compare_in_order
from dlprof.analysis.sameness.recorded import BatchPosition, LoaderRecording
from dlprof.records import group
from dlprof.wire.recordings import Piece, RecordedEpoch, read_starts

# A field tells samples apart if this share of its values occur once.
IDENTIFYING = 0.9
# Fewer moved samples than this may be copies of one file.
FEWEST_MOVED = 3
# A pool with under this share of the other's distinct samples repeats itself.
FEWER_DISTINCT = 0.75


class PooledSample(NamedTuple):
    spot: BatchPosition
    pieces: dict[str, Piece]  # by field

    def content(self, fields: Collection[str] | None = None) -> tuple[object, ...]:
        chosen = sorted(self.pieces.keys() if fields is None else self.pieces.keys() & fields)
        return tuple((name, _content(self.pieces[name])) for name in chosen)


def _content(piece: Piece) -> tuple[object, ...]:
    return piece.type, tuple(piece.shape), piece.checksum


def pool_of(recorded: LoaderRecording, epoch: int = 0) -> list[PooledSample]:
    """List an epoch's samples, ranks interleaved. A batch's unsplit fields count as one more."""
    spots = sorted((s for s in recorded.spots() if s.epoch == epoch), key=lambda s: s.position)
    return [
        PooledSample(spot, {piece.field: piece for piece in pieces})
        for spot in spots
        for pieces in group(spot.batch.pieces.values(), lambda piece: piece.sample).values()
    ]


def count_matched(
    a: LoaderRecording, b: LoaderRecording, fields: Collection[str] | None = None
) -> int:
    """Return how many samples both sides share, or 0 if either lacks one. Without a whole epoch,
    only the first half of each side is checked, since the later ones may be still to come."""
    if whole := whole_epochs(a, b):
        are_alike = all(_contents(a, e, fields) == _contents(b, e, fields) for e in whole)
        return sum(s.batch.samples for s in a.spots() if s.epoch in whole) if are_alike else 0
    ours, theirs = ([each.content(fields) for each in pool_of(side)] for side in (a, b))
    half = min(len(ours), len(theirs)) // 2
    is_within = Counter(ours[:half]) <= Counter(theirs) and Counter(theirs[:half]) <= Counter(ours)
    samples = min(sum(s.batch.samples for s in side.spots() if not s.epoch) for side in (a, b))
    return samples // 2 if is_within else 0


def whole_epochs(a: LoaderRecording, b: LoaderRecording) -> list[int]:
    return list(takewhile(lambda epoch: _is_whole(a, b, epoch), _begun(a, b)))


def are_permuted(a: LoaderRecording, b: LoaderRecording) -> bool:
    """Return whether each epoch that both began is whole, with the same samples on both sides."""
    return all(_is_whole(a, b, epoch) for epoch in _begun(a, b)) and bool(count_matched(a, b))


def _begun(a: LoaderRecording, b: LoaderRecording) -> range:
    return range(
        min(len(recording.epochs) for side in (a, b) for recording in side.recordings.values())
    )


def _is_whole(a: LoaderRecording, b: LoaderRecording, epoch: int) -> bool:
    return all(
        recording.epochs[epoch].has_ended
        for side in (a, b)
        for recording in side.recordings.values()
    )


def _contents(side: LoaderRecording, epoch: int, fields: Collection[str] | None) -> Counter[object]:
    return Counter(sample.content(fields) for sample in pool_of(side, epoch))


def describe_repeats(a: LoaderRecording, b: LoaderRecording) -> str | None:
    """Describe a side that repeats its samples, as when every worker reads a whole stream."""
    pools = pool_of(a), pool_of(b)
    size = min(map(len, pools))
    ours, theirs = (len({each.content() for each in pool[:size]}) for pool in pools)
    if min(ours, theirs) >= FEWER_DISTINCT * max(ours, theirs):
        return None
    return (
        f"{'B' if theirs < ours else 'A'} repeats samples: of an epoch's first {size:,}, "
        f"{ours:,} are distinct in A, and {theirs:,} in B."
    )


def pair_samples(a: LoaderRecording, b: LoaderRecording) -> list[tuple[PooledSample, PooledSample]]:
    """Pair A's samples with B's, by the identifying field that pairs the most of them."""
    ours, theirs = pool_of(a), pool_of(b)
    best: list[tuple[PooledSample, PooledSample]] = []
    for field in dict.fromkeys(name for sample in ours for name in sample.pieces):
        once_a, once_b = _by_unique_value(ours, field), _by_unique_value(theirs, field)
        pairs = [(sample, once_b[key]) for key, sample in once_a.items() if key in once_b]
        best = max(best, pairs, key=len)
    return best


def _by_unique_value(pool: list[PooledSample], field: str) -> dict[object, PooledSample]:
    having = [sample for sample in pool if field in sample.pieces]
    by_value = group(having, lambda sample: sample.pieces[field].checksum)
    once: dict[object, PooledSample] = {
        key: own[0] for key, own in by_value.items() if len(own) == 1
    }
    return once if len(once) >= IDENTIFYING * len(having) else {}


def is_reordered(a: LoaderRecording, b: LoaderRecording) -> bool:
    """Return whether the first epoch's samples recur on the other side, but in other places."""

    def place(sample: PooledSample) -> tuple[object, ...]:
        return *sample.spot[:3], next(iter(sample.pieces.values())).sample

    if not (pairs := pair_samples(a, b)):
        return _is_whole(a, b, 0) and _contents(a, 0, None) == _contents(b, 0, None)
    moved = [(ours, theirs) for ours, theirs in pairs if place(ours) != place(theirs)]
    # A changed value can be another sample's by chance, but the fields that stayed then disagree.
    changed = {mismatch.piece.field for mismatch in compare_in_order(a, b).mismatches}
    stayed = pairs[0][0].pieces.keys() - changed
    whole = sum(ours.content(stayed) == theirs.content(stayed) for ours, theirs in moved)
    return whole >= max(FEWEST_MOVED, len(moved) / 2)


def invariant_fields(a: LoaderRecording, reseeded: LoaderRecording) -> set[str]:
    """Return the fields that depend on neither random draws nor, as padding does, their batch."""
    pieces = group((p for s in pool_of(a) for p in s.pieces.values()), lambda piece: piece.field)
    pairs = pair_samples(a, reseeded)

    def is_fixed(field: str) -> bool:
        is_paired_alike = all(x.content([field]) == y.content([field]) for x, y in pairs)
        return (bool(pairs) and is_paired_alike) or bool(count_matched(a, reseeded, [field]))

    return {
        field
        for field, own in pieces.items()
        if len({tuple(piece.shape) for piece in own}) == 1 or not own[0].shape
        if all(piece.sample is not None for piece in own) and is_fixed(field)
    }


def compare_paired(
    a: LoaderRecording, b: LoaderRecording, fields: Collection[str]
) -> BatchComparison:
    pairs = pair_samples(a, b)
    mismatches = [
        Mismatch(ours.spot, theirs.spot, ours.pieces.get(field), theirs.pieces.get(field))
        for ours, theirs in pairs
        for field in sorted(fields)
        if ours.content([field]) != theirs.content([field])
    ]
    return BatchComparison(len(pairs), mismatches, None)


# B's share of worker epochs that begin in another's random state may exceed A's by this much.
REPEATS_TOLERANCE = 0.1
# From one index to the next, a shuffle moves a third of their range on average.
SHUFFLED, IN_ORDER, FEWEST_INDICES = 0.2, 0.07, 16
FIRST_BATCHES = 4


def lost_variety(a: LoaderRecording, b: LoaderRecording) -> str | None:
    """Return how B's order or draws differ in kind from A's. Neither may have been aligned."""
    return _repeated_draws(a, b) or _other_shuffling(a, b) or describe_repeats(a, b)


def _other_shuffling(a: LoaderRecording, b: LoaderRecording) -> str | None:
    for (one, ours), (other, theirs) in (("A", a), ("B", b)), (("B", b), ("A", a)):
        if (_disorder(ours, default=0) > SHUFFLED) and _disorder(theirs, default=1) < IN_ORDER:
            return f"{one} shuffles its samples, and {other} does not."
    repeated, renewed = _fields_by_start(b)[0], _fields_by_start(a)[1]
    if repeated & renewed:
        return "B's epochs all begin with the same samples, and A's do not."
    return None


def _disorder(recorded: LoaderRecording, default: float) -> float:
    epoch = next(iter(recorded.recordings.values())).epochs[0]
    batches = (each if isinstance(each, list) else [each] for each in epoch.indices)
    indices = [index for batch in batches for index in batch if index is not None]
    if len(set(indices)) < FEWEST_INDICES:
        return default
    span = max(indices) - min(indices)
    return fmean(abs(x - y) for x, y in pairwise(indices)) / span


def _fields_by_start(recorded: LoaderRecording) -> tuple[set[str], set[str]]:
    """Return the fields whose first values come again in every epoch, and those that never do."""
    first, *later = map(_start, next(iter(recorded.recordings.values())).epochs)
    repeated, renewed = set(), set()
    for field, values in first.items():
        pairs = [list(zip(values, each.get(field, ()), strict=False)) for each in later]
        pairs = [own for own in pairs if len(own) >= FEWEST_INDICES // 2]
        are_same = [all(x == y for x, y in own) for own in pairs]
        if are_same and all(are_same) and len(set(values[: min(map(len, pairs))])) > 2:
            repeated.add(field)
        elif are_same and not any(are_same):
            renewed.add(field)
    return repeated, renewed


def _start(epoch: RecordedEpoch) -> dict[str, list[object]]:
    fields: dict[str, list[object]] = {}
    for batch in epoch.batches[:FIRST_BATCHES]:
        for piece in batch.pieces.values():
            fields.setdefault(piece.field, []).append(piece.checksum)
    return fields


def _repeated_draws(a: LoaderRecording, b: LoaderRecording) -> str | None:
    ours, theirs = (_share_repeated(read_starts(side.folder)) for side in (a, b))
    epochs = [[len(recording.epochs) for recording in side.recordings.values()] for side in (a, b)]
    is_comparable = not ours or epochs[0] == epochs[1]
    if not (is_comparable and theirs > ours + REPEATS_TOLERANCE):
        return None
    return (
        f"B repeats its random draws: {units.percent(theirs)} of its workers' epochs begin in "
        f"the random state of another, and {units.percent(ours)} of A's."
    )


def _share_repeated(starts: dict[str, set[int]]) -> float:
    seen: set[int] = set()
    repeats = 0
    for states in starts.values():
        repeats += not seen.isdisjoint(states)
        seen.update(states)
    return repeats / max(1, len(starts))
