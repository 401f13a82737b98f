"""What `dlprof fix` asks the ranks of a running script, and what they answer.

Questions and answers are numbered files in one folder. Two kinds of shared page carry the rest: the
supervisor's orders to all ranks, and the state of each loader in each rank.
"""

import json
import zlib
from pathlib import Path
from typing import Any, Literal

from typing_extensions import NotRequired, TypedDict

from dlprof.records.writer import atomic_path
from dlprof.wire import shared

VARIABLE = "DLPROF_QUESTIONS"  # names the folder
STEP_VARIABLE = "DLPROF_STEP_S"  # if set, a pause of this length replaces the script's loop

# The cells of the orders.
ASKED = 0  # the number of the latest question
PAUSE_IN = 1  # the `key_of` a loader, or ANY_EPOCH for the first batch of any loader's next epoch
PAUSE_AT = 2  # after this many batches of that loader
IS_OVER = 3
ANY_EPOCH = -1

# The cells of a loader's page.
STEPS = 0  # the batches that the script has asked for
BEATS = 1  # grows with every sign of life
STATE = 2
FAILED_AT = 3  # the latest step at which the loader raised an error that it also has without fixes
HAS_OVERRUN = 4  # an epoch may have been given more batches than it has
IN_THE_SCRIPT, IN_DLPROF, PAUSED = range(3)


class Question(TypedDict):
    task: Literal["list", "survey", "record", "time", "resume"]
    loader: str
    fixes: list[Any]
    patience_s: float  # for each batch
    variables: dict[str, str]  # of the environment, meanwhile
    options: dict[str, Any]  # the task's own
    pids: NotRequired[list[int]]  # of the ranks that are to answer


class Answer(TypedDict, total=False):
    """It has a `value`, or else a `problem`, which is a clause such as "it hung"."""

    value: Any
    problem: str
    cause: Literal["fix", "guards", "script", "left"]  # the last: the loop has left the loader


class BlockOptions(TypedDict):
    """A block is a run of batches from one set of fixes, with workers of its own."""

    batches: int
    warm_up: int  # batches, at the start of each epoch
    first_epoch: int | None  # is cut to this many batches, so that a restart is timed
    step_s: float | None  # a pause between batches. None: the script's loop takes them
    is_guarded: bool
    may_overrun: bool  # the script's epoch
    gives_way_to: str | None  # a loader, whose use shows that the loop has left this one
    # For a later epoch, a few batches are served again. This share of each is in the cache.
    cached_share: float | None
    repeated: int  # how many batches those are
    is_cold: bool  # files leave the page cache as soon as they have been read


# A batch's position in its epoch, the wait for it, and the step after it, unless that is unknown.
Row = tuple[int, float, float | None]


class TimedBlock(TypedDict):
    rows: list[Row]
    worker_bytes: int  # that the workers do not share
    busy_cores: float


class ListedLoader(TypedDict):
    name: str
    obstacle: str | None
    fingerprint: dict[str, Any]
    num_workers: int
    prefetch_factor: int | None
    is_persistent: bool
    is_stream: bool
    batches: int | None  # of an epoch
    position: int  # in the script's present epoch
    step_s: float | None  # the script's usual one, if it has taken any
    places: dict[str, str]  # file and line, by what is done there
    is_on_many_nodes: bool


class SentCandidate(TypedDict):
    fix: Any
    title: str
    about: str
    by_hand: str | None
    refusal: str | None
    risk: str | None
    size_bytes: int | None
    sample_bytes: int | None
    share: float


class Survey(TypedDict):
    candidates: list[SentCandidate]
    failures: dict[str, str]  # the errors of fixes whose search for candidates failed, by name
    risk: str | None  # why other workers could change the data
    spoils_forks: NotRequired[bool]  # reading leaves open files or native threads behind
    source_bytes: int  # an estimate, for the files of all samples


def put(file: Path, value: Any) -> None:
    with atomic_path(file) as draft:
        draft.write_text(json.dumps(value))


def get(file: Path) -> Any:
    """Return the file's JSON value, or None if it has not been written yet."""
    return json.loads(file.read_text()) if file.exists() else None


def question_file(folder: Path, number: int) -> Path:
    return folder / f"{number}.question"


def answer_file(folder: Path, number: int, pid: int) -> Path:
    return folder / f"{number}-{pid}.answer"


def key_of(loader: str) -> int:
    return 1 + zlib.crc32(loader.encode(errors="replace"))


def create_page(folder: Path, loader: str, pid: int) -> memoryview:
    (own := folder / f"{key_of(loader)}-{pid}").mkdir()
    return shared.open_board(own, create=True)


def page_folders(folder: Path) -> dict[tuple[int, int], Path]:
    """Return the folders of the loaders' pages, by the loader's key and the rank's process id."""
    found = ((each.parent, each.parent.name.split("-")) for each in folder.glob("*-*/board"))
    return {(int(key), int(pid)): own for own, (key, pid) in found}
