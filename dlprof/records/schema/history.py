"""Records of a long run's stalls and trend, of its nodes, and of `dlprof attach`."""

from typing import Literal

from typing_extensions import TypedDict

from dlprof.records.schema.common import Frame, Interval, OfLoader, OfRank, OfTrial, Status


class LongWait(OfRank):
    """A stall: one wait for a batch that was far longer than usual. `path` is the stack of the
    worker that was late, and `inside` the library function that it was in. One is written when it
    is among the worst so far."""

    kind: Literal["long_wait"]
    time_s: float
    duration_s: float
    batch: int  # of the whole run, on its rank
    worker: int | None
    sample: str | None
    file: str | None
    path: list[Frame]
    inside: str | None


class LongWaits(OfLoader):
    """All stalls together. `period_batches` and `period_s` are set if they recur."""

    kind: Literal["long_waits"]
    count: int
    lost_s: float
    period_batches: float | None
    period_s: float | None
    is_per_worker: bool


class Period(TypedDict):
    time_s: float
    duration_s: float
    batch_s: float
    step_s: float | None
    stages: dict[str, float]


class Trend(OfLoader):
    """The run in up to 64 `periods`, each with the mean time from one batch to the next, of a step,
    and of each stage of a sample."""

    kind: Literal["trend"]
    periods: list[Period]


class Part(OfTrial):
    """One node's part in a merged run. It has `unfinished` as its status if it has no end."""

    kind: Literal["part"]
    node: str
    folder: str
    ranks: list[int]
    status: Status
    last_heard_s: float
    wait_share: float | None
    make_mean_s: float | None


class Outside(OfTrial):
    """What [`dlprof attach`](watch.md#attach-to-a-running-job) saw. `looks` are the samples of the
    training processes' stacks, and `wait_share` is the share of those in a loader."""

    kind: Literal["outside"]
    duration_s: float
    looks: int
    trainers: int
    workers: int
    wait_share: float | None
    wait_share_ci95: Interval | None
    why_unknown: str | None
    worker_busy_share: float | None
    busy_cores: float | None
    peak_memory_bytes: int | None
