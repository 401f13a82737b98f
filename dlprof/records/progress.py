"""What the supervisor tells whoever shows its progress."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from dlprof.records import schema


class Counts(NamedTuple):
    """Of one loader so far. The seconds are those of the average rank."""

    batches: int
    samples: int
    waiting_s: float
    active_s: float


@dataclass(frozen=True)
class Progress:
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
    """Shows nothing; the terminal's displays build on it."""

    def show(self, progress: Progress) -> None:
        """Called several times a second."""

    def relay(self, lines: list[str]) -> None:
        """Pass on what a trial printed."""

    def remark(self, message: str) -> None:
        """Tell the user something, unless an earlier trial has already said it."""

    def close(self) -> None:
        """The run is over."""
