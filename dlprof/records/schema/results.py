"""The figures that sum up a loader, a rank, a machine and a run."""

from typing import Literal

from typing_extensions import NotRequired, TypedDict

from dlprof.records.schema.common import OfLoader, Rate, Status

# What a rate rests on, best first. `body` was too short or still draining, and `epochs` are
# whole epochs with their start-up, for a dataset that ends before its workers are in step.
# `start` is all there was of a run that ended before any of those.
Basis = Literal["steady", "body", "epochs", "start", "nothing"]


class BatchTimes(TypedDict):
    wait_mean_s: float | None
    wait_std_s: float | None
    wait_p1_s: float | None
    wait_p5_s: float | None
    wait_p50_s: float | None
    wait_p95_s: float | None
    wait_p99_s: float | None
    transfer_mean_s: float | None
    transfer_std_s: float | None
    transfer_p1_s: float | None
    transfer_p5_s: float | None
    transfer_p50_s: float | None
    transfer_p95_s: float | None
    transfer_p99_s: float | None
    step_mean_s: float | None
    step_std_s: float | None
    step_p1_s: float | None
    step_p5_s: float | None
    step_p50_s: float | None
    step_p95_s: float | None
    step_p99_s: float | None
    make_mean_s: float | None
    make_std_s: float | None
    make_p1_s: float | None
    make_p5_s: float | None
    make_p50_s: float | None
    make_p95_s: float | None
    make_p99_s: float | None


class MemoryFigures(TypedDict):
    memory_before_bytes: int | None
    memory_started_bytes: int | None
    memory_increase_bytes: int | None
    peak_pss_bytes: int | None
    peak_shm_bytes: int | None
    peak_memory_bytes: int | None


class Result(OfLoader, Rate, BatchTimes, MemoryFigures):
    """One loader in one trial, over all ranks. `samples` and `batches` count all of them, not only
    the steady ones. `wait_share` is the host's, in `next()`."""

    kind: Literal["result"]
    samples: int
    batches: int
    images_per_s: float | None
    steady: bool
    basis: Basis
    stop_reason: str
    measured_s: float | None
    drained_s: float
    blocks: int
    dataset_build_s: float | None
    loader_build_s: float | None
    iter_s: float | None
    first_batch_s: float | None
    wait_share: float | None
    device_idle_share: float | None
    busy_cores: float | None
    other_busy_cores: float | None
    ranks: int
    slowest_rank: int | None
    repeats: NotRequired[int]


class Summary(OfLoader, Rate):
    """The last record, absent if the run was killed. Where there is a headline `result`, it has all
    of that one's keys. The rates are means over repeats, and the rest is the median repeat's."""

    kind: Literal["summary"]
    status: Status
    error: str | None
    config_error: bool
    ended: str | None
    samples: int | None
    batches: int | None
    steady: bool | None
    stop_reason: str | None
    first_batch_s: float | None
    wait_share: float | None
    peak_pss_bytes: int | None
    peak_shm_bytes: int | None
    peak_memory_bytes: int | None


class Rank(OfLoader, Rate, BatchTimes):
    """One rank's part in a result."""

    kind: Literal["rank"]
    rank: int
    node: str
    batches: int
    samples: int
    steady: bool
    dataset_build_s: float | None
    first_batch_s: float | None
    wait_share: float | None
    device_idle_share: float | None


class Node(OfLoader):
    """One machine's part in a result."""

    kind: Literal["node"]
    node: str
    ranks: list[int]
    peak_memory_bytes: int | None
    peak_shm_bytes: int | None
    machine_used_bytes: int | None
    machine_total_bytes: int | None
