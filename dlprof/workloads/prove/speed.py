"""Times the two commands in pairs."""

import time
from collections.abc import Iterator
from statistics import fmean

from dlprof.analysis.pairs import MARGIN, SpeedupEstimate, TimedRun
from dlprof.analysis.proof import epoch_rate, timed_span
from dlprof.analysis.views import View, view_of
from dlprof.config.sections import Measure
from dlprof.records import schema
from dlprof.supervisor.trial import Outcome, Policy
from dlprof.workloads.paired import Side, in_pairs
from dlprof.workloads.prove.commands import Aborted, Commands

# A run is measured for half as long as it takes to start, within these limits.
SHORTEST_S, LONGEST_S = 2.0, 30.0
# A clear answer with a wide interval gets more pairs, until NARROWING_S have passed.
WIDE_INTERVAL, NARROWING_S = 0.1, 110.0


class SpeedComparison:
    """Times A and B alternately, and writes a `turn` record for each run."""

    def __init__(
        self,
        commands: Commands,
        loaders: dict[Side, str],
        measured_s: float,
        skip: int,
    ) -> None:
        """`loaders` names the loader to time on each side."""
        self._commands, self._loaders, self._skip = commands, loaders, skip
        self._measure = Measure(min_seconds=measured_s, max_seconds=max(measured_s, LONGEST_S))
        self._durations_s: list[float] = []
        self.views: dict[Side, list[View]] = {"A": [], "B": []}

    @property
    def pair_s(self) -> float:
        return 2 * fmean(self._durations_s)

    def answers(self, tolerance: float | None) -> Iterator[SpeedupEstimate]:
        """Yield the answer after each pair. Go on while its interval includes `1 - tolerance`."""

        def is_enough(answer: SpeedupEstimate) -> bool:
            assert answer.interval and answer.smallest_change
            low, high = answer.interval
            is_young = self._commands.budget.spent_s + self.pair_s < NARROWING_S
            is_vague = is_young and answer.smallest_change > WIDE_INTERVAL
            return not (is_vague or (tolerance is not None and low < 1 - tolerance < high))

        margin = MARGIN if tolerance is None else min(MARGIN, tolerance)
        return in_pairs(self._time, self._has_time, margin, is_enough=is_enough)

    def _has_time(self, _pairs: int) -> bool:
        return self.pair_s <= self._commands.budget.left_s

    def _time(self, side: Side, pair: int) -> TimedRun:
        name, began = self._loaders[side], time.monotonic()
        policy = Policy(
            self._measure,
            ranks=None,
            drives_loaders=False,
            skip=self._skip,
            awaited=name,
            samples_lines=False,
        )
        run, core_speed = self._commands.time(side, pair, policy)
        self._durations_s.append(time.monotonic() - began)
        result = next(iter(run.select(schema.Result, loader=name)), None)
        if not (result and result["samples_per_s"]):
            error = (
                f"{side} gave too few batches of {name} to have a rate. Let it train for longer."
            )
            raise Aborted(Outcome("failed", error, is_config=True))
        self.views[side].append(view := view_of(run, result))
        turn: schema.Turn = {
            "kind": "turn",
            "trial": result["trial"],
            "side": side,
            "pair": pair,
            "samples_per_s": result["samples_per_s"],
            "epoch_samples_per_s": epoch_rate(view),
            "core_speed": core_speed.between(*timed_span(view)),
            "busy_cores": result["busy_cores"],
        }
        self._commands.supervisor.write(turn)
        return TimedRun(
            turn["samples_per_s"],
            turn["core_speed"],
            turn["busy_cores"],
            turn["epoch_samples_per_s"],
        )


def measuring_time_s(start_up_s: float) -> float:
    return min(LONGEST_S, max(SHORTEST_S, start_up_s / 2))
