"""What the probes saw inside the workers."""

from typing import Literal

from typing_extensions import NotRequired, TypedDict

from dlprof.records.schema.code import CallPath, Clue, Kept, Sampler, TracedLine
from dlprof.records.schema.common import Frame, OfLoader, OfRank
from dlprof.records.schema.history import LongWaits, Trend


class Stage(OfLoader):
    """Times are per sample. `share` is of making a batch, and `inclusive_share` has the inner
    stages too."""

    kind: Literal["stage"]
    name: str
    parents: list[str]
    mean_s: float
    cpu_s: float | None
    share: float
    inclusive_share: float
    calls_per_sample: float | None
    samples: int


class Line(Frame):
    share: float


class HotLine(OfLoader, Line):
    """A line's share of the sampled time."""

    kind: Literal["hot_line"]
    sampled_s: float


LoopActivity = Literal["step", "data_work", "freeing", "copy", "waiting"]


class Loop(OfLoader):
    """A watched script's main thread, in seconds a batch. `blocked_s` is of a side thread that
    fetches. Data work includes freeing the batch before."""

    kind: Literal["loop"]
    sampled_s: float
    batch_s: float
    data_work_s: float
    copy_s: float
    waiting_s: float
    blocked_s: float


class LoopLine(OfLoader, Line):
    """A line of that thread, with its share of the time and its seconds a batch."""

    kind: Literal["loop_line"]
    activity: LoopActivity
    mean_s: float


class SampleTime(TypedDict):
    worker: int
    index: int | str
    file: str | None
    duration_s: float
    first_in_worker: bool


class SlowSample(OfRank, SampleTime):
    """One of the slowest samples."""

    kind: Literal["slow_sample"]


class Worker(OfRank):
    """How busy a worker was in the timed windows."""

    kind: Literal["worker"]
    worker: int
    busy_share: float


class Handover(OfLoader):
    """What it takes to get one batch from a worker to the loop."""

    kind: Literal["handover"]
    send_s: float | None
    receive_s: float | None
    pin_s: float | None
    batch_bytes: float | None
    batch_shared_bytes: float | None
    batch_float_image_bytes: float | None
    batch_storages: float | None
    queue_depth: float | None
    batch_unused_bytes: NotRequired[float]  # of storages that its tensors are only views of
    batch_samples: NotRequired[float]  # as the workers make them


class VideoEffort(TypedDict):
    decoded_frames: float
    converted_frames: float
    avoidable_frames: float
    blind_seeks: float


class Effort(OfLoader):
    """Shares are of the time to make a batch. Bytes, pixels, frames and requests over a network
    are per sample. `latency_s` is a request's wait for its first byte. `video` counts the frames
    that were decoded, those that became pictures, and those that keyframes 8 apart would spare. It
    leaves out the frames passed in `blind_seeks`, whose keyframes the decoder does not tell."""

    kind: Literal["effort"]
    cpu_share: float | None
    all_threads_cpu_share: float | None
    queued_share: float | None
    gc_share: float | None
    batch_cpu_s: float | None
    read_bytes: float | None
    storage_bytes: float | None
    decoded_pixels: float | None
    kept_pixels: float | None
    kept_frames: float | None
    slowest_fifth_share: NotRequired[float]  # of the time of all samples
    video: NotRequired[VideoEffort]
    requests: NotRequired[float]
    fetched_bytes: NotRequired[float]
    latency_s: NotRequired[float | None]


class Crew(OfLoader):
    """The sampled threads of a loader that is not a plain DataLoader, in seconds a sample. `own_s`
    is work in the fetching thread, and `busy_s` that of the first worker, the second, and so on.
    `gil_share` is how much of the time the GIL was taken, and `cores` what that work used."""

    kind: Literal["crew"]
    sampled_s: float
    fetching_s: float
    own_s: float
    busy_s: list[float]
    gil_share: float
    cores: float | None


class Pickled(TypedDict):
    size_bytes: int
    dump_s: float
    attributes: dict[str, int]


class Pickle(OfLoader, Pickled):
    """The dataset as a spawned worker is sent it, and its largest attributes."""

    kind: Literal["pickle"]


class Checksums(TypedDict):
    samples: list[int]
    indices: list[int]


class Fingerprint(OfRank, Checksums):
    """Checksums of a worker's first samples, and their indices.
    `later` has more checksums from that epoch."""

    kind: Literal["fingerprint"]
    later: NotRequired[list[int]]
    worker: int
    time_s: float


class GeneratorState(TypedDict):
    name: str
    state: int
    stream: int
    frame: NotRequired[Frame]  # where it was made


class Generator(OfRank, GeneratorState):
    """Checksums of a random generator that a worker drew from."""

    kind: Literal["generator"]
    worker: int


Probed = (
    Stage
    | HotLine
    | Loop
    | LoopLine
    | SlowSample
    | Handover
    | Effort
    | Crew
    | Pickle
    | Fingerprint
    | Generator
    | CallPath
    | TracedLine
    | Sampler
    | Kept
    | Clue
    | LongWaits
    | Trend
)


class Interim(OfLoader):
    """The probes' records so far, which stand in for the final ones if the run is killed."""

    kind: Literal["interim"]
    time_s: float
    records: list[Probed]
