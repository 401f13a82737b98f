"""What several kinds of record have in common."""

from collections.abc import Sequence
from typing import Any, Literal

from typing_extensions import TypedDict

Json = dict[str, Any]  # a mapping whose keys dlprof does not declare, such as a config
Interval = Sequence[float]  # the two ends of a 95% interval
Status = Literal["ok", "failed", "hung", "interrupted", "unfinished"]


# The supervisor adds these labels to a record on its way to the file.
class OfTrial(TypedDict, total=False):
    trial: int


class OfLoader(OfTrial, total=False):
    loader: str


class OfRank(OfLoader, total=False):
    rank: int


class OfNode(OfLoader, total=False):
    node: str


class Frame(TypedDict):
    """A line of code, and the function that it was calling."""

    file: str
    line: int
    function: str
    source: str
    calls: str | None


class Rate(TypedDict):
    samples_per_s: float | None
    samples_per_s_ci95: Interval | None


class Tried(Rate):
    """One of several trials that a workload compares. All keys are null if it measured nothing."""

    trial: int | None
    steady: bool | None
    peak_memory_bytes: int | None
