"""Declares every event: those that measured processes send to their supervisor, and those that the
nodes watching them add. Durations are nanoseconds, unless a key says otherwise."""

from collections.abc import Mapping, Sequence
from typing import Literal, TypeGuard, get_args

import numpy as np
from numpy.typing import NDArray
from typing_extensions import NotRequired, TypedDict, TypeIs

from dlprof.records import Json, Record, schema

# Raise it with any change here. Two machines of one job may have different releases.
VERSION = 6


class Stamped(TypedDict, total=False):
    """The keys that the journal, and the rank that reads it, add to an event."""

    at: int
    pid: int
    time_s: float
    rank: int


class LoaderEvent(Stamped, total=False):
    loader: int  # which of its process's loaders


# Events about a process.


class Hello(Stamped):
    event: Literal["hello"]
    worker: int | None
    inherited: int | None  # the bytes of heap that a fork began with


class Phase(Stamped):
    event: Literal["phase"]
    phase: str


class Ready(Stamped):
    event: Literal["ready"]
    worker: int


class Leaving(Stamped):
    event: Literal["leaving"]
    worker: int


class ReadMemory(Stamped):
    event: Literal["read_memory"]
    name: str
    moment: schema.Moment


class WriteRecord(Stamped):
    event: Literal["record"]
    record: Record


class ScriptSettings(Stamped):
    event: Literal["script"]
    settings: Json


class Done(Stamped):
    event: Literal["done"]


class Raised(TypedDict):
    cause: str
    traceback: str
    is_config: bool


class Error(Stamped, Raised):
    """An exception in a main process."""

    event: Literal["error", "interrupted"]
    exits: dict[str, int]  # the exit code of each worker that died, by its process id


class Fault(Stamped, Raised):
    """An exception in a worker, as it started or made a batch."""

    event: Literal["fault"]
    worker: int
    activity: str


class Unsendable(Stamped, Raised):
    event: Literal["unsendable"]
    worker: int


class ProbeFailed(Stamped):
    event: Literal["probe_failed"]
    cause: str


# Events about a loader, from the loop that takes its batches.


class PipelineShape(TypedDict):
    workers: int
    depth: int
    in_order: bool


class Loader(LoaderEvent, PipelineShape):
    event: Literal["loader"]
    name: str
    facts: schema.LoaderFacts


class Pipeline(LoaderEvent, PipelineShape):
    event: Literal["pipeline"]


class Cache(LoaderEvent):
    event: Literal["cache"]
    record: schema.Cache


class EpochStart(LoaderEvent):
    event: Literal["epoch"]
    epoch: int
    cut: int | None


class Iterating(LoaderEvent):
    event: Literal["iterating"]


class Described(LoaderEvent):
    """A description of the batch whose row comes next."""

    event: Literal["described"]
    description: schema.Views


class Rows(LoaderEvent):
    event: Literal["rows"]
    rows: NDArray[np.int64]


class Pause(LoaderEvent):
    """Marks the next row as that of a batch whose step time is not known."""

    event: Literal["pause"]
    duration: int | None
    loader_name: str | None


class Period(LoaderEvent):
    """Long gaps recur, so they are part of the training. The previous one was sent as a pause."""

    event: Literal["period"]
    batches: int
    gap: int


class BlindSpot(LoaderEvent):
    event: Literal["blind_spot"]
    about: schema.Unseen
    reason: str


class EpochEnd(LoaderEvent):
    event: Literal["epoch_end"]
    is_cut: bool
    is_stopped: bool
    is_restart: NotRequired[bool]  # the loop makes a new iterator every few steps
    paused: int
    has_more: bool


class Note(LoaderEvent):
    event: Literal["note"]
    code: str
    message: str


class Finished(LoaderEvent):
    event: Literal["finished"]


# Events about a loader, from its probes.


class Amounts(TypedDict, total=False):
    """The totals of one timed batch. What this system cannot count is absent."""

    samples: int
    wall: int
    cpu: int
    process: int
    queued: int
    read: int
    storage: int
    requests: int
    fetched: int  # their bytes
    timed_requests: int
    latency: int  # of those
    decoded: int
    decoded_frames: int
    converted_frames: int
    avoidable_frames: int
    blind_seeks: int
    cycle_cpu: int
    cycle_batches: int
    cycle_making: int
    cycle_gc: int
    weighed: int
    bytes: int
    storages: int
    shared_bytes: int
    unused_bytes: int
    float_bytes: int
    pixels: int
    frames: int


class Stages(LoaderEvent):
    event: Literal["stages"]
    stages: Sequence[tuple[Sequence[str], int, int, float]]  # path, wall, CPU and calls
    amounts: Amounts
    is_first: bool


class Sent(LoaderEvent):
    event: Literal["sent"]
    took: int


class SlowSample(LoaderEvent):
    event: Literal["slow_sample"]
    sample: schema.SampleTime


class LateBatch(LoaderEvent):
    """A stack sample of a worker whose batch is taking much longer than usual."""

    event: Literal["late"]
    worker: int
    sample: str | None
    file: str | None
    frames: list[schema.Frame]
    inside: str | None


# File, line, function, source, what it calls, and seconds.
SampledLine = tuple[str, int, str, str, str | None, float]


# Name, seconds, and seconds on the CPU.
SampledStage = tuple[str, float, float | None]


# The lines that led to a cost, the library function that it was inside, and seconds.
SampledPath = tuple[list[schema.Frame], str | None, float]


class Lines(LoaderEvent):
    """One thread's sampled lines. `helped` is its time waiting for others, by their stages."""

    event: Literal["lines"]
    work: schema.Work
    lines: Sequence[SampledLine]
    paths: Sequence[SampledPath]
    helped: Sequence[SampledStage]


class TracedCounts(TypedDict):
    """Sums for a line or a call. The checksums are of its result, and of a set-up's arguments."""

    frames: list[schema.Frame]
    call: str | None
    runs: int
    previous: int | None  # the line that ran before it
    took: float
    read: float
    made: float
    storage: int
    dtype: str
    largest_input: tuple[int, str]  # its bytes and name
    results: list[int | None]
    setups: list[int | None]
    least_bytes: int
    returns: bool


class Traced(LoaderEvent):
    """The line trace of one batch, or of its first samples."""

    event: Literal["traced"]
    samples: int
    lines: Sequence[TracedCounts]


class SampleTimes(LoaderEvent):
    event: Literal["sample_times"]
    took: Sequence[int]


class SamplerStarted(LoaderEvent):
    event: Literal["sampler_started"]
    took: int
    bytes: int | None
    frame: schema.Frame | None


class IndicesDrawn(LoaderEvent):
    """The time that the sampler took to draw the indices of `n` batches."""

    event: Literal["drawn"]
    took: int
    n: int


class Clues(LoaderEvent):
    event: Literal["clues"]
    all: Sequence[schema.Clue]


class Kept(LoaderEvent):
    event: Literal["kept"]
    record: schema.Kept


class HasHelpers(LoaderEvent):
    """The worker probes miss some of the loader's work, so its helpers need sampling too."""

    event: Literal["has_helpers"]


class HelperSamples(LoaderEvent):
    """Stack samples of one process's helper threads, over `seconds` and the delivered `batches`."""

    event: Literal["sampled"]
    worker: int | None
    seconds: float
    batches: int
    samples: int
    fetching_s: float
    own_s: float  # the part of that in which the fetching thread did the work
    busy_s: Sequence[float]  # with at least one helper at work, at least two, and so on
    queued_s: float | None
    gc_s: float
    gil_share: float
    stages: Sequence[SampledStage]
    lines: Sequence[SampledLine]
    paths: Sequence[SampledPath]


class LoopLines(LoaderEvent):
    """The main thread's sampled lines, over `seconds` and `batches`."""

    event: Literal["loop_lines"]
    seconds: float
    batches: int
    blocked_s: float  # of a side thread that fetches
    lines: Mapping[schema.LoopActivity, Sequence[SampledLine]]


class Pickle(LoaderEvent):
    event: Literal["pickle"]
    pickled: schema.Pickled


class Generators(LoaderEvent):
    event: Literal["generators"]
    worker: int
    used: list[schema.GeneratorState]


class Fingerprints(LoaderEvent, schema.Checksums):
    event: Literal["fingerprints"]
    worker: int
    nth: int  # of this worker's epochs
    are_later: bool  # than its first samples


# Events from a node.


class Output(Stamped):
    event: Literal["output"]
    lines: list[str]


class Remark(Stamped):
    """A message that dlprof shows to the user at once."""

    event: Literal["remark"]
    message: str


class Held(Stamped):
    """A script in a trial has reached the cut, and waits there to be killed."""

    event: Literal["held"]


class Reading(Stamped):
    event: Literal["reading"]
    name: str | None  # of its loader; None where it is the whole command's
    record: schema.Reading


class Stall(Stamped):
    event: Literal["stall"]
    record: schema.Stall


class Pulse(Stamped):
    event: Literal["pulse"]
    phase: str | None
    silence_s: float
    all_waiting: bool
    memory_bytes: int | None


class End(Stamped):
    event: Literal["end"]
    status: schema.Status
    error: str | None
    is_config: NotRequired[bool]  # the config was at fault, not the pipeline
    is_stuck: NotRequired[bool]  # the main process was left waiting
    is_waiting: NotRequired[bool]  # for another rank, when it ended
    stop_reason: NotRequired[str]  # of all loaders, where they have none of their own


# fmt: off
FromLoop = (
    Loader | Pipeline | Cache | EpochStart | Iterating | Described | Rows | Pause | EpochEnd | Note
    | Period | BlindSpot | Finished
)
FromProbe = (
    Stages | Sent | SlowSample | Lines | HasHelpers | HelperSamples | LoopLines | Pickle
    | Generators | Fingerprints | Traced | SampleTimes | SamplerStarted | IndicesDrawn | Clues
    | Kept | LateBatch
)
Event = (
    FromLoop | FromProbe
    | Hello | Phase | Ready | Leaving | ReadMemory | WriteRecord | ScriptSettings | Done | Held
    | Error | Fault | Unsendable | ProbeFailed
    | Output | Remark | Reading | Stall | Pulse | End
)
# fmt: on

_FROM_PROBE = {get_args(each.__annotations__["event"])[0] for each in get_args(FromProbe)}


def is_of_a_loader(event: Event) -> TypeGuard[FromLoop | FromProbe]:
    return "loader" in event


def is_from_probe(event: Event) -> TypeIs[FromProbe]:
    return event["event"] in _FROM_PROBE


class Orders(TypedDict):
    """The values that the supervisor wants on one rank's board."""

    rank: int
    stopped: int
    sampling: int
