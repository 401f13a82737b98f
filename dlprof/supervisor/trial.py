"""Defines how a trial is followed, and its outcome."""

from dataclasses import dataclass, field

from dlprof.config.sections import Measure
from dlprof.records import schema


@dataclass(frozen=True)
class Policy:
    """The settings that differ between following dlprof's own trial and a user's command."""

    measure: Measure = field(default_factory=Measure)
    # None where the ranks show up one by one. The first `end` event then ends them all.
    ranks: int | None = 1
    # Whether the loaders run one after another, each until it is told that its rate is known.
    # If not, they take turns as their script pleases, and the busiest is the headline.
    drives_loaders: bool = True
    skip: int = 0  # each loader's first batches, which are left out of its rate
    stop_after_s: float | None = None  # counted from the first batch after those
    # That time goes on until a training loader has a rate from so many batches. The longer it
    # takes, the fewer will do.
    wanted_batches: int = 0
    # The command is ended once this loader's rate has been measured for `measure.min_seconds`.
    awaited: str | None = None
    samples_lines: bool = True


@dataclass(frozen=True)
class Outcome:
    """How a trial ended, and each loader's result."""

    status: schema.Status = "ok"
    error: str | None = None
    is_config: bool = False  # the config was at fault, not the pipeline
    results: dict[str, schema.Result] = field(default_factory=dict)  # by loader, the headline first
    is_stuck: bool = False  # the main process was left waiting

    @property
    def headline(self) -> schema.Result | None:
        return next(iter(self.results.values()), None)
