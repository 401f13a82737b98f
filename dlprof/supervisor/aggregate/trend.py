"""Tracks how a loader's times change in the course of a run."""

from collections import Counter
from dataclasses import dataclass, field

from dlprof.records import schema
from dlprof.wire import events
from dlprof.wire import journal as column
from dlprof.wire.journal import NONE

FIRST_WIDTH_S, MOST_PERIODS, FEWEST_PERIODS = 2.0, 64, 8
STAGES_KEPT, MOST_STAGES = 12, 200


@dataclass
class _Period:
    sums: Counter[str] = field(default_factory=Counter)
    stages: Counter[str] = field(default_factory=Counter)
    steps: Counter[int] = field(default_factory=Counter)  # by rank
    stepping: Counter[int] = field(default_factory=Counter)

    def add(self, other: "_Period") -> None:
        self.sums.update(other.sums)
        self.stages.update(other.stages)
        self.steps.update(other.steps)
        self.stepping.update(other.stepping)

    @property
    def step_s(self) -> float | None:
        """The shortest mean step of any rank, since the others' steps include waiting for it."""
        means = (self.stepping[rank] / count / 1e9 for rank, count in self.steps.items() if count)
        return min(means, default=None)


class Trend:
    """Sums batch, step and stage times by period. Periods widen so that there are never many."""

    def __init__(self) -> None:
        self._width_s = FIRST_WIDTH_S
        self._periods: dict[int, _Period] = {}  # by their start, in widths

    def handle(self, event: events.FromLoop | events.FromProbe) -> None:
        if event["event"] == "rows":
            rows = event["rows"]
            steps = rows[:, column.STEP][rows[:, column.STEP] != NONE]
            period = self._at(int(rows[-1, column.ARRIVED]) / 1e9)
            sums = period.sums
            sums["batches"] += len(rows)
            sums["cycles"] += int((rows[:, column.DONE] - rows[:, column.ASKED]).sum())
            period.steps[event["rank"]] += len(steps)
            period.stepping[event["rank"]] += int(steps.sum())
        elif event["event"] == "stages" and not event["is_first"]:
            period = self._at(event["time_s"])
            period.sums["samples"] += event["amounts"].get("samples", 0)
            for path, wall, _, _ in event["stages"]:
                if (name := " > ".join(path)) in period.stages or len(period.stages) < MOST_STAGES:
                    period.stages[name] += wall

    def _at(self, time_s: float) -> _Period:
        while len(self._periods) >= MOST_PERIODS:
            narrow, self._periods = self._periods, {}
            self._width_s *= 2
            for number, period in narrow.items():
                self._periods.setdefault(number // 2, _Period()).add(period)
        return self._periods.setdefault(int(time_s / self._width_s), _Period())

    def records(self) -> list[schema.Trend]:
        periods = sorted((n, each) for n, each in self._periods.items() if each.sums["batches"])
        if len(periods) < FEWEST_PERIODS:
            return []
        whole = sum((each.stages for _, each in periods), Counter[str]())
        names = [name for name, _ in whole.most_common(STAGES_KEPT)]
        return [{"kind": "trend", "periods": [self._record(*each, names) for each in periods]}]

    def _record(self, number: int, period: _Period, names: list[str]) -> schema.Period:
        sums = period.sums
        timed = names if sums["samples"] else []
        return {
            "time_s": number * self._width_s,
            "duration_s": self._width_s,
            "batch_s": sums["cycles"] / sums["batches"] / 1e9,
            "step_s": period.step_s,
            "stages": {
                name: round(period.stages[name] / sums["samples"] / 1e9, 9) for name in timed
            },
        }
