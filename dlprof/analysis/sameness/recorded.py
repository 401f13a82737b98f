"""One loader as one untimed run saw it, and what is said of two of them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dlprof.records import schema
from dlprof.wire.recordings import Batch, Piece, Tape, value_file


class Spot(NamedTuple):
    """A batch, and where it came."""

    rank: int
    epoch: int
    position: int
    batch: Batch


@dataclass(frozen=True)
class Recorded:
    name: str
    facts: schema.Loader
    tapes: dict[int, Tape]  # by rank
    folder: Path

    def spots(self) -> Iterator[Spot]:
        for rank, tape in self.tapes.items():
            for nth, epoch in enumerate(tape.epochs):
                yield from (Spot(rank, nth, *each) for each in enumerate(epoch.batches))

    @property
    def has_a_whole_epoch(self) -> bool:
        return all(tape.epochs[0].has_ended for tape in self.tapes.values())

    def value_file(self, spot: Spot, piece: Piece) -> str:
        return value_file(self.name, spot.rank, spot.batch.number, piece)

    def values(self, spot: Spot, piece: Piece) -> np.ndarray | None:
        """Only if the run was asked to keep them."""
        file = self.folder / self.value_file(spot, piece)
        return np.load(file) if file.exists() else None


@dataclass(frozen=True)
class Example:
    """The user's own data where it differs, which they may not want shown."""

    a: str
    b: str
    pictures: dict[str, np.ndarray] = field(default_factory=dict)  # by caption


@dataclass(frozen=True)
class Judgement:
    sameness: schema.Sameness
    samples: int  # that were compared
    reason: str | None = None
    difference: schema.BatchDifference | None = None
    example: Example | None = None
    has_a_second_epoch: bool = False  # among what was compared
