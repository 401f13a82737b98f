"""The batches that a command's loop received, as checksums, and the plan that asks for them.

A recording is a folder. The plan is put there first, and each rank then adds a file of lines.
"""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

VARIABLE = "DLPROF_RECORD"  # names the folder
PLAN_FILE, FULL_FILE = "plan.json", "full"
# An epoch that is left after so few batches, before a longer one, was only a peek at the data.
PEEK = 2

Indices = int | list[int]  # one item of a sampler


@dataclass(frozen=True)
class Plan:
    """What to record, and how. The command is ended once its training loader has reached the limit
    in `samples`, `seconds` or `epochs`."""

    samples: float
    seconds: float
    epochs: int = 3
    loader: str | None = None  # the training loader, if it is known
    patience_s: float = 600.0  # the wait for that loader, once any other has appeared
    second_epoch_s: float = 0.0  # how long it may run on, unrecorded, to reach a second epoch
    seed: int = 0
    # Reseed for each batch, or each sample, so that no draw depends on the worker that makes it.
    is_aligned: bool = False
    is_by_sample: bool = True
    is_one_state: bool = False  # one random state for all of a stream's samples
    orders: dict[str, dict[str, list[Indices]]] = field(default_factory=dict)  # by loader and rank
    with_one_worker: list[str] = field(default_factory=list)  # loaders
    kept: list[str] = field(default_factory=list)  # the `value_file` of each piece to keep whole

    def write(self, folder: Path) -> None:
        (folder / PLAN_FILE).write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, folder: Path) -> "Plan":
        return cls(**json.loads((folder / PLAN_FILE).read_text()))


class Piece(NamedTuple):
    """One field of one sample. Where a field cannot be split, `sample` is None."""

    field: str
    sample: int | None
    type: str
    shape: list[int]
    checksum: str | None  # None for an object that cannot be compared
    bytes: int


@dataclass(frozen=True)
class RecordedBatch:
    number: int  # among all of its loader's
    samples: int
    pieces: dict[tuple[str, int | None], Piece]  # by field and sample


@dataclass
class RecordedEpoch:
    batches: list[RecordedBatch] = field(default_factory=list)
    indices: list[Indices | None] = field(default_factory=list)  # None for any other kind
    sampled: list[list[int]] | None = None  # all its sampler's batches, if they are not too many
    has_ended: bool = False
    is_partial: bool = False  # its later batches were not recorded


@dataclass
class RankRecording:
    """The recorded epochs of one loader on one rank."""

    epochs: list[RecordedEpoch] = field(default_factory=list)


def value_file(loader: str, rank: int, batch: int, piece: Piece) -> str:
    place = json.dumps([loader, rank, batch, piece.field, piece.sample])
    return f"{hashlib.sha256(place.encode()).hexdigest()[:24]}.npy"


def read_recordings(folder: Path) -> dict[str, dict[int, RankRecording]]:
    """Read the recordings by loader, in the order of their first batches, and then by rank."""
    recordings: dict[str, dict[int, RankRecording]] = {}
    for rank, file in sorted((int(file.stem), file) for file in folder.glob("*.jsonl")):
        epochs: dict[int, RecordedEpoch] = {}
        for line in map(json.loads, _whole_lines(file)):
            recording = recordings.setdefault(line["loader"], {}).setdefault(rank, RankRecording())
            if line["epoch"] not in epochs:
                recording.epochs.append(epochs.setdefault(line["epoch"], RecordedEpoch()))
            _add(line, epochs[line["epoch"]])
    for recording in (recording for ranks in recordings.values() for recording in ranks.values()):
        recording.epochs = _without_peeks([epoch for epoch in recording.epochs if epoch.batches])
    return {
        name: {rank: recording for rank, recording in ranks.items() if recording.epochs}
        for name, ranks in recordings.items()
        if any(recording.epochs for recording in ranks.values())
    }


def read_draws(folder: Path) -> dict[str, str]:
    """Read, for each aligned batch, a checksum of how far it moved the random generators."""
    lines = (line for file in folder.glob("*.draws") for line in _whole_lines(file))
    return dict(map(json.loads, lines))


def read_starts(folder: Path) -> dict[str, set[int]]:
    """Read, for each worker's epoch, the initial states of the generators that it drew from."""
    starts: dict[str, set[int]] = {}
    for file in sorted(folder.glob("*.starts")):
        for name, state in map(json.loads, _whole_lines(file)):
            starts.setdefault(name, set()).add(state)
    return starts


def _whole_lines(file: Path) -> list[bytes]:
    return file.read_bytes().split(b"\n")[:-1]


def _add(line: dict[str, Any], epoch: RecordedEpoch) -> None:
    if "pieces" in line:
        pieces = (Piece(*values) for values in line["pieces"])
        by_place = {(piece.field, piece.sample): piece for piece in pieces}
        epoch.batches.append(RecordedBatch(line["number"], line["samples"], by_place))
    elif "indices" in line:
        epoch.indices.append(line["indices"])
    elif "sampled" in line:
        epoch.sampled = line["sampled"]
    elif "is_partial" in line:
        epoch.is_partial = True
    else:
        epoch.has_ended = True


def _without_peeks(epochs: list[RecordedEpoch]) -> list[RecordedEpoch]:
    real = (nth for nth, each in enumerate(epochs) if each.has_ended or len(each.batches) > PEEK)
    epochs = epochs[next(real, 0) :]
    for epoch in epochs[:-1]:  # a loop that counts its batches never lets the loader run out
        epoch.has_ended = not epoch.is_partial
    return epochs
