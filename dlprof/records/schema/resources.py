"""The memory and CPU use that the supervisor reads from outside the measured processes."""

from typing import Literal

from typing_extensions import NotRequired, TypedDict

from dlprof.records.schema.common import OfNode

Moment = Literal["before_loader", "started", "running", "epoch", "end"]
Role = Literal["main", "worker", "helper"]


class When(TypedDict):
    time_s: float
    moment: Moment


class Who(TypedDict):
    rank: int
    pid: int
    role: Role
    worker: int | None


class Memory(OfNode, When, Who):
    """One process. `copied_bytes` is of what a fork inherited."""

    kind: Literal["memory"]
    rss_bytes: int
    pss_bytes: int | None
    uss_bytes: int | None
    peak_pss_bytes: int | None
    inherited_bytes: int | None
    copied_bytes: int | None


class Process(OfNode, When, Who):
    """One process, more often."""

    kind: Literal["process"]
    cpu_s: float
    heap_bytes: int | None
    descriptors: int | None
    descriptor_limit: int | None
    threads: int
    running_threads: int | None
    pinned_to: list[int] | None


class Usage(OfNode, When):
    """One node's process tree. Peaks are since the last record, and CPU figures are running
    totals. `is_estimate` on [a large node](method.md#memory)."""

    kind: Literal["usage"]
    memory_bytes: int | None
    pss_bytes: int | None
    shm_bytes: int | None
    peak_memory_bytes: int | None
    peak_pss_bytes: int | None
    peak_shm_bytes: int | None
    machine_used_bytes: int
    machine_total_bytes: int
    cpu_s: float
    other_cpu_s: float
    cpu_periods: int | None
    throttled_periods: int | None
    is_estimate: NotRequired[bool]


class Video(OfNode):
    """A file that workers read, and the time of one frame."""

    kind: Literal["video"]
    file: str
    width: int
    height: int
    keyframe_spacing: float
    decode_s: float
    convert_s: float


Reading = Memory | Process | Usage | Video
