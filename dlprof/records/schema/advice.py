"""What dlprof concludes, and what it tells the user to do."""

from typing import Literal

from typing_extensions import NotRequired, TypedDict

from dlprof.records.schema.common import Frame, Interval, Json, OfLoader, Tried

Severity = Literal["critical", "warning", "info"]
VerdictBasis = Literal["host", "device", "bounds"]


class Verdict(TypedDict):
    """The sentence that a report leads with. `wait_share` is the share of the training lost to
    data; on the basis `bounds`, it is the upper one."""

    kind: Literal["verdict"]
    message: str
    healthy: bool
    wait_share: float | None
    least_wait_share: float | None
    basis: VerdictBasis | None
    headroom: float | None


class WallTime(OfLoader):
    """Where the whole run's time went. The seven parts add up to `total_s`."""

    kind: Literal["wall_time"]
    total_s: float
    start_up_s: float
    waiting_s: float
    data_work_s: float
    step_s: float
    restarts_s: float
    evaluation_s: float
    pauses_s: float
    samples_per_s: float
    training_samples_per_s: float | None


class Cause(OfLoader):
    code: str
    severity: Severity
    message: str
    fix: str
    overrides: list[str]
    speedup: float | None
    evidence: Json
    location: str | None
    file: NotRequired[str]
    line: NotRequired[int]
    path: NotRequired[list[Frame]]


class Finding(Cause):
    """A [cause](findings.md); the most important comes first. `location` is short for the `file`
    and `line` to change, and `path` has the calls through it, down to the cost."""

    kind: Literal["finding"]


class Cost(OfLoader):
    """A part of [the account](findings.md#the-account), with its seconds a sample and the
    `speedup` if it were gone. `share` is of making a batch, or for the loop of the training."""

    kind: Literal["cost"]
    work: Literal["sample", "collate", "loop"]
    name: str | None
    lines: list[Frame]
    share: float
    mean_s: float
    is_needed: bool
    speedup: float | None


class Forecast(Cause):
    """A finding that was told during the run."""

    kind: Literal["forecast"]


class Unchecked(TypedDict):
    """Findings that this run could not look for."""

    kind: Literal["unchecked"]
    codes: list[str]
    reason: str
    fix: str


class Prediction(TypedDict):
    """The model's figures for another setting."""

    kind: Literal["prediction"]
    overrides: list[str]
    varied: str
    num_workers: int
    prefetch_factor: int
    batch_size: int
    cores: float
    ranks: int
    step_s: float
    samples_per_s: float
    wait_share: float
    first_batch_s: float
    peak_memory_bytes: int | None
    read_bytes_per_s: float | None
    extrapolated: bool


class WhatIf(TypedDict):
    """What another machine would need."""

    kind: Literal["what_if"]
    message: str
    num_workers: int
    assumptions: list[str]


class Candidate(Tried):
    """A setting that the tuner tried."""

    kind: Literal["candidate"]
    label: str
    overrides: list[str]
    first_batch_s: float | None
    epoch_s: float | None
    expected_epoch_s: float | None
    ruled_out: str | None


class Recommendation(TypedDict):
    """The tuner's answer."""

    kind: Literal["recommendation"]
    message: str
    overrides: list[str]
    changes: Json
    samples_per_s: float | None
    epoch_s: float | None
    epoch_samples: float
    peak_memory_bytes: int | None
    speedup: float | None
    speedup_ci95: Interval | None
    confirmed: bool
