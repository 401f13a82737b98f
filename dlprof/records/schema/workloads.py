"""The results of workloads that measure something other than one loader."""

from typing import Literal

from typing_extensions import TypedDict

from dlprof.records.schema.common import Interval, OfLoader, OfRank, Tried


class Percentiles(TypedDict):
    p1_s: float | None
    p5_s: float | None
    p50_s: float | None
    p95_s: float | None
    p99_s: float | None


class Distribution(Percentiles):
    mean_s: float | None
    std_s: float | None


class Rung(Tried, Percentiles):
    """A step of the ladder and its waits, or the reason that it was `left_out`."""

    kind: Literal["rung"]
    name: str
    workers: int | None
    ranks: int
    left_out: str | None


class Loss(TypedDict):
    """What a part of the ladder costs; the largest comes first."""

    kind: Literal["loss"]
    part: str
    rung: str
    cost_s: float
    share: float
    significant: bool
    message: str


class Ceiling(TypedDict):
    """A model's rate on its loader, and on cached batches."""

    kind: Literal["ceiling"]
    samples_per_s: float | None
    cached_samples_per_s: float | None
    cached_samples_per_s_ci95: Interval | None
    headroom: float | None
    headroom_ci95: Interval | None
    steady: bool


class Latency(OfLoader, Distribution):
    """The time of one sample, from `workload=sample`."""

    kind: Literal["latency"]
    samples: int
    stages_s: float | None
    staged_sample_s: float | None


class SourceTime(OfRank):
    """The time of one clip, by the size of its source."""

    kind: Literal["source_time"]
    width: int
    height: int
    clips: int
    mean_s: float


class Field(TypedDict):
    path: str
    type: str
    shape: list[int] | None
    dtype: str | None
    bytes: int | None


class Source(TypedDict):
    width: int | None
    height: int | None
    codec: str
    keyframe_spacing: float | None
    files: int


class Overview(OfRank):
    """A dataset, one of its samples and its files, from `workload=overview`."""

    kind: Literal["overview"]
    repr: str
    length: int | None
    sequences: int | None
    sample_data: bool
    notes: list[str]
    sample_bytes: int
    fields: list[Field]
    files: int
    files_inspected: int
    sources: list[Source]
    dataset_build_s: float | None


class LoadSetting(TypedDict):
    fs_name: str | None
    device: str
    pin_memory: bool
    size_bytes: int


class LoadTimes(TypedDict):
    priming_s: float | None
    returned_s: float | None
    ready_s: float | None
    bytes_per_s: float | None
    peak_memory_bytes: int | None
    maps_page_cache: bool | None


class Load(OfRank, LoadSetting, LoadTimes):
    """One load of a checkpoint, or its `error`."""

    kind: Literal["load"]
    reader: str
    file_bytes: int
    cache_wanted: str
    cache: str
    repeat: int | None
    ceiling_share: float | None
    error: str | None
