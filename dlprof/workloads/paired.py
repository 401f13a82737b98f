"""Compares two speeds by measuring A and B alternately, until the answer is clear."""

from collections.abc import Callable, Iterator
from typing import Literal

from dlprof.analysis.pairs import (
    MARGIN,
    NARROWEST,
    Pair,
    SpeedupEstimate,
    TimedRun,
    estimate_speedup,
)

Side = Literal["A", "B"]


def in_pairs(
    measure: Callable[[Side, int], TimedRun],
    may_go_on: Callable[[int], bool],
    margin: float = MARGIN,
    narrowest: float = NARROWEST,
    is_enough: Callable[[SpeedupEstimate], bool] = lambda _: True,
) -> Iterator[SpeedupEstimate]:
    """Measure A and B in pairs, and yield the answer after each. The last answer is final.

    They take turns to go first, so that machine drift and a warming cache affect both. `measure`
    gets the pair's index, and `may_go_on` the number of pairs so far. A clear answer ends the
    comparison only if it `is_enough`.
    """
    pairs: list[Pair] = []
    while True:
        order: tuple[Side, Side] = ("B", "A") if len(pairs) % 2 else ("A", "B")
        turns = {side: measure(side, len(pairs)) for side in order}
        pairs.append((turns["A"], turns["B"]))
        is_last = not may_go_on(len(pairs))
        yield (latest := estimate_speedup(pairs, is_last, margin, narrowest))
        if is_last or (_is_clear(latest, margin) and is_enough(latest)):
            return


def _is_clear(latest: SpeedupEstimate, margin: float) -> bool:
    """Return whether the answer is settled. A change within `margin` may be luck, so it is not."""
    is_large = max(latest.speedup, 1 / latest.speedup) > 1 + margin
    return latest.outcome == "level" or (latest.outcome != "undecided" and is_large)
