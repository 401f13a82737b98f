"""The questions that `dlprof fix` puts to a script's loaders, and their answers. Each is a file."""

import json
from pathlib import Path
from typing import Any, Literal

from typing_extensions import TypedDict

from dlprof.records.writer import atomic_path


class Question(TypedDict):
    task: Literal["survey", "record", "time"]
    loader: str
    fixes: list[Any]
    patience_s: float  # for each batch
    variables: dict[str, str]  # of its environment
    options: dict[str, Any]  # the task's own


class ListedLoader(TypedDict):
    """One of the script's loaders, as the first answer lists it."""

    name: str
    obstacle: str | None
    fingerprint: dict[str, Any]
    num_workers: int
    prefetch_factor: int | None
    is_persistent: bool
    batches: int | None
    places: dict[str, str]  # file and line, by what is done there


class SentCandidate(TypedDict):
    fix: Any
    title: str
    about: str
    by_hand: str | None
    refusal: str | None
    risk: str | None
    size_bytes: int | None
    share: float


class Survey(TypedDict):
    candidates: list[SentCandidate]
    failures: dict[str, str]  # the errors of fixes whose search for candidates failed, by name
    risk: str | None  # why other workers could change the data


class Timing(TypedDict):
    batches_per_s: float
    busy_cores: float
    worker_bytes: int  # that the workers do not share


def put(file: Path, value: Any) -> None:
    with atomic_path(file) as draft:
        draft.write_text(json.dumps(value))


def get(file: Path) -> Any:
    """Return the file's JSON value, or None if it has not been written yet."""
    return json.loads(file.read_text()) if file.exists() else None


def question_file(folder: Path, number: int) -> Path:
    return folder / f"{number}.question"


def answer_file(folder: Path, number: int) -> Path:
    """Return the file of an answer, which has a `value` or a `problem`. Answer 0 lists the loaders,
    and needs no question."""
    return folder / f"{number}.answer"
