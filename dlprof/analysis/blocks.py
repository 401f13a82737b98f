"""Works out a loader's speed over a whole epoch from one timed block of its batches."""

from collections.abc import Sequence
from statistics import fmean, median
from typing import NamedTuple

from dlprof.wire.questions import Row

# A step that takes this much longer than the usual one, in both ways, held something else.
PAUSE_FACTOR, PAUSE_S = 20, 0.5


class BlockTime(NamedTuple):
    """The mean time of a batch over an epoch, and two parts of it."""

    batch_s: float
    step_s: float
    start_s: float  # a batch's share of what it takes to start the epoch

    @property
    def waiting(self) -> float:
        """The share of the time that is not spent in steps."""
        return max(0.0, 1 - self.step_s / self.batch_s)


def block_time(
    rows: Sequence[Row], warm_up: int, workers: int, length: int | None, watched_step_s: float = 0.0
) -> BlockTime | None:
    """Use the block's whole epochs after its first, if it has any. Otherwise take the time of a
    batch after the warm-up, and spread what the warm-up cost over an epoch of `length` batches.

    Return None if the script's own epochs have left too little of the block.
    """
    usual_s = median([step_s for *_, step_s in rows if step_s is not None] or [0.0])
    # One step on the host may wait for a GPU that is behind by all the others.
    longest_s = max(PAUSE_FACTOR * usual_s, usual_s + PAUSE_S, len(rows) * watched_step_s)
    epochs: list[list[tuple[float, float]]] = []
    for position, wait_s, step_s in rows:
        if not (position and epochs):
            epochs.append([])
        step_s = usual_s if step_s is None or step_s > longest_s else step_s
        epochs[-1].append((wait_s + step_s, step_s))
    inner = epochs[1:-1]
    is_the_scripts = len(inner) > 1 and len(set(map(len, inner))) == 1  # it cuts each one short
    whole = inner if is_the_scripts or not length else [e for e in epochs[1:] if len(e) == length]
    if whole:
        batch_s, step_s = _means([batch for each in whole for batch in each])
        start_s = sum(max(0.0, each[0][0] - batch_s) for each in whole) / sum(map(len, whole))
        return BlockTime(batch_s, step_s, start_s)
    steady = [batch for each in epochs for batch in _whole_rounds(each[warm_up:], workers)]
    if not steady:
        return None
    batch_s, step_s = _means(steady)
    starts = [each[:warm_up] for each in epochs if len(each) >= warm_up]
    lost_s = sum(took_s - batch_s for took_s, _ in starts[-1])
    start_s = max(0.0, lost_s) / length if length else 0.0
    return BlockTime(batch_s + start_s, step_s, start_s)


def _whole_rounds(batches: list[tuple[float, float]], workers: int) -> list[tuple[float, float]]:
    """Workers deliver in rounds, so a part of one would not show its share of the wait."""
    return batches[: len(batches) - len(batches) % max(1, workers)]


def _means(batches: list[tuple[float, float]]) -> tuple[float, float]:
    return fmean(took_s for took_s, _ in batches), fmean(step_s for _, step_s in batches)
