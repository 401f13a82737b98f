"""What `dlprof fix` finds."""

from typing import Literal

from typing_extensions import NotRequired, TypedDict

from dlprof.records.schema.common import Interval, Json
from dlprof.records.schema.proofs import Sameness


class Cached(TypedDict):
    size_bytes: int | None
    sample_bytes: NotRequired[int]
    share: float
    epochs: int
    first_speedup: float | None
    later_speedup: float | None
    run_speedup: float | None
    is_first_foreseen: NotRequired[bool]


class Fix(TypedDict):
    """A fix that [`dlprof fix`](fix.md) tried. `speedup` is its gain on top of those kept
    before it, and `reason` says why it was not kept. `is_offered` if `--allow` alone kept it out.
    `by_hand` is the same change in plain PyTorch, to make at `location`. One with a `risk` to the
    data is only advice. A `cache` has the size of all samples (null if their number is unknown)
    and of one, the `share` that fits, and the gain of all the loader's fixes in the first epoch, in
    later ones, and over `epochs`. If `is_first_foreseen`, the first is worked out, not timed."""

    kind: Literal["fix"]
    loader: str
    name: str
    title: str
    options: Json
    sameness: Sameness | None
    samples_compared: int
    mean_error: float | None
    largest_error: float | None
    speedup: float | None
    saved_bytes: int | None
    kept: bool
    is_offered: bool
    reason: str | None
    location: str | None
    by_hand: str | None
    risk: NotRequired[str]
    cache: NotRequired[Cached]


class Remedy(TypedDict):
    """The answer of `dlprof fix`. `next_steps` are commands and advice, by their labels.
    `starts` is how often the script was started, and `warnings` repeat the critical findings."""

    kind: Literal["remedy"]
    message: str
    speedup: float | None
    speedup_ci95: Interval | None
    confirmed: bool
    next_steps: dict[str, str]
    starts: NotRequired[int]
    warnings: NotRequired[list[str]]
