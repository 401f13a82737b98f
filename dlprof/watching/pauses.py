"""Tells a script's steps from its pauses, such as those for a checkpoint or for validation."""

from collections import deque

# A gap is a pause when it is this long, and this many times the usual step.
PAUSE_NS = 250_000_000
PAUSE_FACTOR = 8
# Less will do when another loader ran in it, as for validation.
INTERLUDE_FACTOR = 2
# Shorter gaps are those of batches fetched together, as for gradient accumulation.
BACK_TO_BACK_NS = 200_000
# Long gaps that recur within this many batches are part of the training: a sync, or the step after
# batches that were accumulated. They are alike if they differ by less than this factor.
LONGEST_PERIOD = 200
ALIKE = 3


class Pauses:
    def __init__(self) -> None:
        self.period: int | None = None  # in batches, of the long gaps that are part of training
        self.long_gap = 0  # the one before the period was known, which was taken for a pause
        self.saves_checkpoints = False  # so long gaps may recur without being steps
        self._steps: deque[int] = deque(maxlen=64)
        self._had_interlude = False
        self._since_long = 0  # gaps after the latest long one
        self._before_long: int | None = None

    def begin_epoch(self) -> None:
        """What happens once an epoch is no period."""
        self._since_long, self._before_long = 0, None

    def is_long(self, gap: int) -> bool:
        return gap > PAUSE_NS and bool(self._steps) and gap > PAUSE_FACTOR * self._usual()

    def is_pause(self, gap: int, is_interlude: bool) -> bool:
        """Another loader's batches belong to the step if they come in every gap, or cost little."""
        is_rare, self._had_interlude = is_interlude and not self._had_interlude, is_interlude
        if is_rare:
            return not self._steps or gap > INTERLUDE_FACTOR * self._usual()
        self._since_long += 1
        is_long = gap > PAUSE_NS and self.is_long(gap)
        is_pause = is_long and not self._is_periodic(gap)
        if gap > BACK_TO_BACK_NS:
            self._steps.append(gap)
        return is_pause

    def _usual(self) -> int:
        return sorted(self._steps)[len(self._steps) // 2]

    def _is_periodic(self, gap: int) -> bool:
        distance, self._since_long = self._since_long, 0
        if self.period:
            return gap < ALIKE * self.long_gap
        is_alike = self.long_gap / ALIKE < gap < self.long_gap * ALIKE
        is_on_time = self._before_long in (distance - 1, distance, distance + 1)
        if is_alike and is_on_time and distance <= LONGEST_PERIOD and not self.saves_checkpoints:
            self.period = distance
            return True
        self.long_gap, self._before_long = gap, distance
        return False
