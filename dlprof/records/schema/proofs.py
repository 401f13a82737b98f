"""What `dlprof prove` finds."""

from typing import Literal

from typing_extensions import TypedDict

from dlprof.records.schema.common import Interval

Sameness = Literal["identical", "equivalent", "close", "different", "unknown"]
ProofOutcome = Literal["faster", "slower", "level", "undecided"]


class ComparedFigure(TypedDict):
    name: str
    unit: str
    a: float
    b: float
    ratio: float
    ratio_ci95: list[float]
    repeats: bool
    verdict: str
    undecided: bool  # it is within noise, but that noise could hide a change


class BatchDifference(TypedDict):
    """Where two runs' batches differ, counted from 0. The place is null if whole epochs differ."""

    message: str
    loader: str
    rank: int | None
    epoch: int | None
    batch: int | None
    field: str | None
    sample: int | None
    dtype_a: str | None
    dtype_b: str | None
    shape_a: list[int] | None
    shape_b: list[int] | None
    mean_error: float | None
    largest_error: float | None
    is_in_grey_levels: bool


class Turn(TypedDict):
    """One timed run of a proof. `epoch_samples_per_s` is that of its whole epochs after the first,
    with their restarts."""

    kind: Literal["turn"]
    trial: int
    side: str
    pair: int
    samples_per_s: float
    epoch_samples_per_s: float | None
    core_speed: float | None
    busy_cores: float | None


class Proof(TypedDict):
    """The answer of [`dlprof prove`](prove.md). `speedup` is B's throughput over A's. `reason`
    explains an `unknown` or `equivalent`, and `needed_s` would settle an `undecided`."""

    kind: Literal["proof"]
    message: str
    speedup: float | None
    speedup_ci95: Interval | None
    outcome: ProofOutcome
    pairs: int
    smallest_change: float | None
    needed_s: float | None
    sameness: Sameness
    samples_compared: int
    reason: str | None
    difference: BatchDifference | None
    figures: list[ComparedFigure]
    remarks: list[str]


class Example(TypedDict):
    """The user's data where a proof's batches differ. `pictures` are files beside this one, by
    their captions."""

    kind: Literal["example"]
    a: str
    b: str
    pictures: dict[str, str]
