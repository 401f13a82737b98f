"""Types for a loader's recorded batches, and for the judgement on two such recordings."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dlprof.records import schema
from dlprof.wire.recordings import Piece, RankRecording, RecordedBatch, value_file


class BatchPosition(NamedTuple):
    """A recorded batch, with its rank, its epoch and its position in that epoch."""

    rank: int
    epoch: int
    position: int
    batch: RecordedBatch


@dataclass(frozen=True)
class LoaderRecording:
    """One loader's batches on all ranks, as an untimed run recorded them."""

    name: str
    facts: schema.Loader
    recordings: dict[int, RankRecording]  # by rank
    folder: Path

    def spots(self) -> Iterator[BatchPosition]:
        for rank, recording in self.recordings.items():
            for nth, epoch in enumerate(recording.epochs):
                yield from (BatchPosition(rank, nth, *each) for each in enumerate(epoch.batches))

    @property
    def has_a_whole_epoch(self) -> bool:
        return all(recording.epochs[0].has_ended for recording in self.recordings.values())

    def value_file(self, spot: BatchPosition, piece: Piece) -> str:
        return value_file(self.name, spot.rank, spot.batch.number, piece)

    def values(self, spot: BatchPosition, piece: Piece) -> np.ndarray | None:
        """Load a piece's values. Return None unless the run was asked to keep them."""
        file = self.folder / self.value_file(spot, piece)
        return np.load(file) if file.exists() else None


@dataclass(frozen=True)
class Example:
    """An excerpt of the user's own data where it differs, which they may not want shown."""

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
