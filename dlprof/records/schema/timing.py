"""Timings of the loop that consumes the batches."""

from typing import Literal

from typing_extensions import NotRequired, TypedDict

from dlprof.records.schema.common import OfRank

Phase = Literal["ramp", "body", "tail", "sampling"]
TimeName = Literal["wait", "transfer", "step", "make"]
Unseen = Literal["device", "thread"]


class StoredHistogram(TypedDict):
    bins: list[int]
    counts: list[int]


class Window(OfRank):
    """A stretch of batches in one [phase](method.md#the-steady-state), with the sums of their
    times. Where a GPU is timed, `duration_s` and `step_s` are on its clock."""

    kind: Literal["window"]
    phase: Phase
    epoch: int
    index: int
    time_s: float
    duration_s: float
    batches: int
    samples: int
    images: int | None
    wait_s: float
    transfer_s: float | None
    step_s: float | None
    make_s: float | None
    receive_s: float | None
    pin_s: float | None
    ready_s: float | None
    idle_s: float | None
    lag_s: float | None
    settled: NotRequired[bool]
    lead_start_s: float | None
    lead_end_s: float | None
    worker_busy_s: list[float]
    histograms: dict[TimeName, StoredHistogram]


class Views(TypedDict):
    views: int
    images: int
    shape: list[int]
    name: str | None


class Batch(OfRank):
    """One batch. The last four keys are those of a multi-view one."""

    kind: Literal["batch"]
    epoch: int
    index: int
    time_s: float
    samples: int
    wait_s: float
    transfer_s: float | None
    step_s: float | None
    receive_s: float | None
    pin_s: float | None
    idle_s: float | None
    views: NotRequired[int]
    images: NotRequired[int]
    shape: NotRequired[list[int]]
    name: NotRequired[str | None]


class Span(OfRank):
    """Which worker made that batch, and when."""

    kind: Literal["span"]
    epoch: int
    index: int
    worker: int
    time_s: float
    duration_s: float


class Startup(OfRank):
    """A rank's start."""

    kind: Literal["startup"]
    iter_s: float | None
    first_batch_s: float


class Epoch(OfRank):
    """One epoch. Its memory is read only with `measure.epochs`. `restarted` is one of a loop that
    makes a new iterator every few steps."""

    kind: Literal["epoch"]
    epoch: int
    time_s: float
    duration_s: float
    batches: int
    samples: int
    images: int | None
    iter_s: float | None
    first_batch_s: float
    wait_s: float
    idle_s: float | None
    complete: bool
    restarted: NotRequired[bool]
    had_more: NotRequired[bool]
    samples_per_s: float
    images_per_s: float | None
    memory_bytes: int | None
    machine_used_bytes: int | None
    machine_total_bytes: int | None


class Shape(OfRank):
    """Mean times of the multi-view batches of one shape."""

    kind: Literal["shape"]
    views: int
    shape: list[int]
    batches: int
    images: int
    make_s: float | None
    wait_s: float | None
    transfer_s: float | None


class Pause(OfRank):
    """A watched loader's pauses, by the loader that ran meanwhile."""

    kind: Literal["pause"]
    other_loader: str | None
    count: int
    duration_s: float


class Totals(OfRank):
    """Sums over all batches after start-up, of which `steps` had a step that is known."""

    kind: Literal["totals"]
    started_s: float
    ended_s: float
    epochs: int
    batches: int
    samples: int
    steps: int
    waiting_s: float
    step_s: float
    restarts_s: float


class BlindSpot(OfRank):
    """Why a watched loader's wait may not be the training's."""

    kind: Literal["blind_spot"]
    about: Unseen
    reason: str


class Steps(OfRank):
    """A watched loader's last steps, which a rerun replays."""

    kind: Literal["steps"]
    steps_s: list[float]


class Stall(OfRank):
    """A watched worker that is stuck."""

    kind: Literal["stall"]
    pid: int
    worker: int | None
    activity: str
    duration_s: float
    has_ended: bool
    batches: NotRequired[int]


class Cache(OfRank):
    """The state of the page cache, with `measure.cache`."""

    kind: Literal["cache"]
    wanted: str
    files: int
    cached_share: float | None
