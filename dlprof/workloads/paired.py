"""The one way to compare the speed of two things: in turns, until the answer is clear."""

from collections.abc import Callable, Iterator
from typing import Literal

from dlprof.analysis.pairs import MARGIN, NARROWEST, Answer, Pair, Turn, answer

Side = Literal["A", "B"]


def in_pairs(
    measure: Callable[[Side, int], Turn],
    may_go_on: Callable[[int], bool],
    margin: float = MARGIN,
    narrowest: float = NARROWEST,
    is_enough: Callable[[Answer], bool] = lambda _: True,
) -> Iterator[Answer]:
    """Yields the answer after each pair, and the last one stands. A and B take turns to go first,
    so that a drifting machine and a warming cache fall on both.

    `measure` is given the number of the pair, and `may_go_on` how many there have been. A clear
    answer ends the pairs only if it `is_enough`.
    """
    pairs: list[Pair] = []
    while True:
        order: tuple[Side, Side] = ("B", "A") if len(pairs) % 2 else ("A", "B")
        turns = {side: measure(side, len(pairs)) for side in order}
        pairs.append((turns["A"], turns["B"]))
        is_last = not may_go_on(len(pairs))
        yield (latest := answer(pairs, is_last, margin, narrowest))
        if is_last or (_is_clear(latest, margin) and is_enough(latest)):
            return


def _is_clear(latest: Answer, margin: float) -> bool:
    """A change within the margin is the kind that luck makes, so it waits for more pairs."""
    is_large = max(latest.speedup, 1 / latest.speedup) > 1 + margin
    return latest.outcome == "level" or (latest.outcome != "undecided" and is_large)
