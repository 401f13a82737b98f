"""What the probes tie to lines of the user's code."""

from typing import Literal

from typing_extensions import NotRequired

from dlprof.records.schema.common import Frame, OfLoader

# What was being sampled: making batches, the sampler's work per batch, starting a sampler,
# starting a dataset, or a script's set-up before its first loader.
Work = Literal["making", "sampler", "sampler_start", "start", "set_up"]


class CallPath(OfLoader):
    """The lines that led to a cost, outermost first, and the library function that it was `inside`.
    `share` is of that `work`'s sampled time."""

    kind: Literal["call_path"]
    work: Work
    frames: list[Frame]
    inside: str | None
    share: float
    sampled_s: float


Repetition = Literal["result", "setup", "few_results"]


class TracedLine(OfLoader):
    """The last of `frames`, or with `call` only that call in it. Runs and bytes are per sample.
    `repeats` is what was the same in each of the samples that were `compared`. `storage_bytes` is
    of a small view that it made, `dtype` of the largest array, and the input is the largest
    variable that it names."""

    kind: Literal["traced_line"]
    frames: list[Frame]
    call: str | None
    runs: float
    read_bytes: float
    made_bytes: float
    storage_bytes: int
    compared: int
    repeats: Repetition | None
    returns: bool
    dtype: NotRequired[str]
    input_name: NotRequired[str]
    input_bytes: NotRequired[int]


class Sampler(OfLoader):
    """Means of its time in the main process, to start a pass and for each later batch. `frame` is
    the line that most often made the iterator."""

    kind: Literal["sampler"]
    starts: int
    start_s: float
    start_bytes: int | None
    batch_s: float | None
    frame: Frame | None


class Kept(OfLoader):
    """The loop still holds so much of each batch, after so many `batches`."""

    kind: Literal["kept"]
    batches: int
    batch_bytes: int
    storages: int
    frame: Frame | None


Remark = Literal[
    "growing", "collector_off", "shared_offset", "stale", "mutated", "transform", "dataset_call"
]


class Clue(OfLoader):
    """Something about the object `name` of a dataset, and the line that makes or changes it.
    `detail` is a count of items, a file, an old and a new value, or a transform's package."""

    kind: Literal["clue"]
    remark: Remark
    name: str
    detail: str
    frame: Frame | None
