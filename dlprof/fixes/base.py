"""The base class of fixes. A fix finds its own candidates in a loader, and installs itself."""

import multiprocessing
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

from typing_extensions import TypedDict

from dlprof.records import schema

# Returns the samples at some indices. Each of a stream's indices is None.
Read = Callable[[Any], Any]
# The part of the user's code that a fix is about, whose line the report shows.
About = Literal["loader", "dataset", "collate", "decoding", "resizing", "normalising"]


class Phase(IntEnum):
    """Where a fix takes part in reading. The `read` of a later phase goes around an earlier one."""

    CALL = auto()  # how the dataset is called
    SAMPLE = auto()  # how a sample is made
    BATCH = auto()  # which of a batch's samples have to be made
    SEND = auto()  # the form in which a batch leaves its worker


class WatchedProfile(TypedDict):
    """What profiling the script showed about a loader, and what the user said about the run."""

    findings: list[str]  # the codes of the findings
    epochs: int
    device: str | None  # on which batches may arrive


class FixContext(NamedTuple):
    """A loader's parts, which fixes experiment on in a throwaway process that makes its batches."""

    dataset: Any
    collate: Callable[[Any], Any]  # takes a list of samples, even if the loader does not batch
    read_at: Read  # a stream goes on from where it is, unless it is given the same list again
    few: list[Any]  # the indices of a few samples
    unread: Callable[[], list[Any]]  # returns those of a few more
    batch: Any
    indices: list[
        Any
    ]  # the same as `few`, but empty unless the loader has indices and batches them
    length: int | None  # in samples
    batch_size: int
    profile: WatchedProfile
    checksums: dict[str, Any]  # of the dataset's parts, before any sample was read
    first_change: str | None  # what the first batch has changed in the dataset
    beat: Callable[[], None]  # a heartbeat, which shows that a long experiment has not hung
    results: dict[Any, Any]  # of `once`

    def once(self, experiment: Callable[["FixContext"], Any]) -> Any:
        """Return the result of an experiment that several fixes need."""
        if experiment not in self.results:
            self.results[experiment] = experiment(self)
        return self.results[experiment]

    def read(self) -> Any:
        return self.read_at(list(self.few))

    def collate_if_it_can(self, samples: Any) -> Any:
        """Return a batch, or just the samples if the collate function needs more of them."""
        try:
            return self.collate(samples)
        except Exception:
            return samples


class Candidate(NamedTuple):
    """A fix with its options chosen, and how to tell the user about it."""

    fix: "Fix"
    title: str
    about: About
    by_hand: str | None  # the same change in plain PyTorch
    refusal: str | None = None  # why it is not to be tried
    risk: str | None = None  # why it can only be advice
    size_bytes: int | None = None  # on disk, for all samples, if their number is known
    sample_bytes: int | None = None
    share: float = 1.0  # the fraction of the samples that there is room for
    # What filling a cache adds to a batch of the first epoch, in CPU time, if no block can show it.
    fill_s: float | None = None


class SearchState(Protocol):
    """What a fix may ask the search for fixes, when its turn has come."""

    @property
    def own_workers(self) -> int:
        """The number of workers that the script gives the loader."""

    @property
    def is_stream(self) -> bool: ...

    @property
    def restarts_often(self) -> bool:
        """Whether the loader, with the fixes kept so far, loses time to starting its workers."""

    def tune(self, make: Callable[[int, int | None], "Fix"]) -> "Fix | None":
        """Return the fastest `make(num_workers, prefetch_factor)`, or None if no change helps."""


@dataclass(frozen=True)
class LoaderHooks:
    """The hooks of an installed fix. Spawned workers get them by pickle, so none is a closure."""

    # Gets a worker's dataset, after the user's `worker_init_fn`.
    start_worker: Callable[[Any], object] | None = None
    # Each gets a `Read` and the dataset at the start of an epoch, and returns a `Read`.
    # `read_one` goes inside every fix's `read`, where samples are made one at a time.
    read_one: Callable[[Read, Any], Read] | None = None
    read: Callable[[Read, Any], Read] | None = None
    reads_whole_batches: bool = False
    # Gets the collate function and a batch's samples, and calls it.
    collate: Callable[[Callable[[Any], Any], Any], Any] | None = None
    # Returns what a worker pickles in a batch's place.
    send: Callable[[Any], Any] | None = None


def within(context: Callable[[], AbstractContextManager[Any]]) -> LoaderHooks:
    """Return the hooks that read and collate inside a new `context()` each."""
    return LoaderHooks(read=partial(_read_within, context), collate=partial(_call_within, context))


def _read_within(context: Any, read: Read, _dataset: Any) -> Read:
    return partial(_call_within, context, read)


def _call_within(context: Any, function: Callable[[Any], Any], argument: Any) -> Any:
    with context():
        return function(argument)


class SpoiledBatch(RuntimeError):
    """Raised in a worker whose batch may be wrong. The message is a fix's name, a colon and why."""


class Refusal(NamedTuple):
    reason: str


@dataclass(frozen=True)
class Fix:
    """A way to make a loader faster. A subclass's fields are its options, which a plan stores."""

    name: ClassVar[str]
    phase: ClassVar[Phase] = Phase.SAMPLE
    group: ClassVar[str | None] = None  # fixes of one group exclude each other
    warms_up: ClassVar[bool] = False  # its first epoch is timed apart from later ones
    repeats_draws: ClassVar[bool] = False  # a few samples warm it up only if they draw the same
    sameness: ClassVar[schema.Sameness] = "identical"  # at best; each use is checked
    # The parts of a loader's fingerprint that its proof rests on.
    depends_on: ClassVar[tuple[str, ...]] = ("dataset", "transforms", "collate")
    needs_workers: ClassVar[bool] = True
    waits_for_workers: ClassVar[bool] = False  # it is tried late on a loader that has none yet
    needs_indices: ClassVar[bool] = False  # else it also works on streams
    # It changes which copy of the dataset makes a sample, so the dataset must have no state.
    moves_samples: ClassVar[bool] = False
    # The user's code gets a lazy subclass in place of an image.
    defers_images: ClassVar[Any] = False
    saves_memory: ClassVar[bool] = False  # it is meant to save memory, not time

    @classmethod
    def before_the_survey(cls) -> None:
        """Prepare the worker in which `candidates` will run, before it reads any sample."""

    @classmethod
    def candidates(cls, context: FixContext) -> Iterator[Candidate]:
        """Yield the forms of this fix that have something to work on."""
        yield from ()

    @classmethod
    def choose(cls, found: list[Candidate], search: SearchState) -> Iterable[Candidate]:
        """Return the candidates to try, given the fixes that have been kept so far."""
        return found

    def refusal(self, loader: Any) -> str | None:
        """Return why this fix cannot be applied to the DataLoader, or None."""
        if self.needs_workers and not loader.num_workers:
            return "it needs workers"
        if self.needs_indices and not has_indices(loader):
            return "it needs a map-style dataset and automatic batching"
        return None

    def on_trial(self) -> "Fix":
        """Return the form of this fix that is timed and compared."""
        return self

    def settings(self) -> dict[str, Any]:
        """Return the DataLoader attributes that this fix changes, with their new values."""
        return {}

    def install(self, loader: Any, fixes: Sequence["Fix"]) -> LoaderHooks | Refusal:
        """Prepare an epoch's hooks, in the main process. `fixes` lists all the loader's fixes."""
        return LoaderHooks()

    @property
    def sets_workers(self) -> bool:
        return "num_workers" in self.settings()


class Collated(list[Any]):
    """A batch's indices, given in place of its samples by a `Read` that made the whole batch."""

    batch: Any


def has_indices(loader: Any) -> bool:
    from torch.utils.data import IterableDataset

    return loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset)


def why_not_one_by_one(dataset: Any) -> str | None:
    """Return why this dataset cannot be read one sample at a time, or None."""
    from dlprof.instrument.objects.datasets import reads_batches

    return "the dataset reads a batch at a time" if reads_batches(dataset) else None


def start_method(loader: Any) -> str:
    """Return how the loader's workers would be started, without settling that for the process."""
    method = (loader.multiprocessing_context or multiprocessing).get_start_method(allow_none=True)
    return method or multiprocessing.get_all_start_methods()[0]


def copy_indices(indices: Any) -> list[Any]:
    """Copy a batch's indices without iterating them, which the probes take for a sample's start."""
    return list.copy(indices) if isinstance(indices, list) else list(indices)
