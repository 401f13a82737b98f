"""Whether one recording has less variety than another, which aligning the two would hide."""

from itertools import pairwise
from statistics import fmean

from dlprof import units
from dlprof.analysis.sameness import pools
from dlprof.analysis.sameness.recorded import Recorded
from dlprof.wire.recordings import Epoch, read_starts

# B may have this much more of its passes begin as another did.
REPEATS_TOLERANCE = 0.1
# From one index to the next, a shuffle moves a third of their range on average.
SHUFFLED, IN_ORDER, FEWEST_INDICES = 0.2, 0.07, 16
FIRST_BATCHES = 4


def loss(a: Recorded, b: Recorded) -> str | None:
    """Return how B's order or draws differ in kind from A's. Neither may have been aligned."""
    return _repeated_draws(a, b) or _other_shuffling(a, b) or pools.repetition(a, b)


def _other_shuffling(a: Recorded, b: Recorded) -> str | None:
    for (one, ours), (other, theirs) in (("A", a), ("B", b)), (("B", b), ("A", a)):
        if (_disorder(ours, default=0) > SHUFFLED) and _disorder(theirs, default=1) < IN_ORDER:
            return f"{one} shuffles its samples, and {other} does not."
    repeated, renewed = _fields_by_start(b)[0], _fields_by_start(a)[1]
    if repeated & renewed:
        return "B's epochs all begin with the same samples, and A's do not."
    return None


def _disorder(recorded: Recorded, default: float) -> float:
    epoch = next(iter(recorded.tapes.values())).epochs[0]
    batches = (each if isinstance(each, list) else [each] for each in epoch.indices)
    indices = [index for batch in batches for index in batch if index is not None]
    if len(set(indices)) < FEWEST_INDICES:
        return default
    span = max(indices) - min(indices)
    return fmean(abs(x - y) for x, y in pairwise(indices)) / span


def _fields_by_start(recorded: Recorded) -> tuple[set[str], set[str]]:
    """Return the fields whose first values come again in every epoch, and those that never do."""
    first, *later = map(_start, next(iter(recorded.tapes.values())).epochs)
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


def _start(epoch: Epoch) -> dict[str, list[object]]:
    fields: dict[str, list[object]] = {}
    for batch in epoch.batches[:FIRST_BATCHES]:
        for piece in batch.pieces.values():
            fields.setdefault(piece.field, []).append(piece.checksum)
    return fields


def _repeated_draws(a: Recorded, b: Recorded) -> str | None:
    ours, theirs = (_share_repeated(read_starts(side.folder)) for side in (a, b))
    epochs = [[len(tape.epochs) for tape in side.tapes.values()] for side in (a, b)]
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
