"""The progress that the supervisor reports, and the interface of a display for it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from dlprof.records import schema


class Counts(NamedTuple):
    """One loader's totals so far. The seconds are averaged over ranks."""

    batches: int
    samples: int
    waiting_s: float
    active_s: float


@dataclass(frozen=True)
class Progress:
    """A snapshot of the running trial."""

    label: str
    activity: str
    elapsed_s: float
    remaining_s: float | None
    silence_s: float
    batches: int
    samples_per_s: float | None
    memory_bytes: int | None
    loaders: Mapping[str, Counts] = field(default_factory=dict)
    interims: Callable[[], list[schema.Interim]] = list


class Display:
    """The base class of the terminal's displays. It shows nothing itself."""

    def show(self, progress: Progress) -> None:
        """Update the display. This is called several times a second."""

    def relay(self, lines: list[str]) -> None:
        """Pass on what a trial printed."""

    def remark(self, message: str) -> None:
        """Tell the user something, unless an earlier trial has already said it."""

    def close(self) -> None:
        """Close the display at the end of the run."""
