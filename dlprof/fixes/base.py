"""What a fix is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from dlprof.records import schema

# Gives the samples at some indices.
Read = Callable[[Any], Any]
# Whose line the user would change.
About = Literal["loader", "dataset", "collate", "decoding", "resizing", "normalising"]


class Specimen(NamedTuple):
    """A loader's parts, in the process that makes its batches."""

    dataset: Any
    collate: Callable[[Any], Any]
    # The same few samples at each call. It is None for a stream, and without automatic batching.
    read: Callable[[], Any] | None
    batch: Any
    indices: list[Any]  # of those samples
    batch_size: int
    untouched: dict[str, Any]  # the dataset's state, before any sample was read
    beat: Callable[[], None]  # tells that a long look has not hung


class Suggestion(NamedTuple):
    fix: "Fix"
    title: str
    about: About
    by_hand: str | None  # the same change in plain PyTorch
    refusal: str | None = None  # why it is not to be tried
    size_bytes: int | None = None  # on disk, for all samples
    share: float = 1.0  # of those, that there is room for


@dataclass(frozen=True)
class Fix:
    """A subclass's fields are its options. It overrides the steps that it takes part in."""

    name: ClassVar[str]
    sameness: ClassVar[schema.Sameness] = "identical"  # at best; each use is checked
    # The parts of a pipeline's fingerprint that its proof rests on.
    depends_on: ClassVar[tuple[str, ...]] = ("dataset", "transforms", "collate")
    # It is tried only after one of these findings, if there are any.
    findings: ClassVar[tuple[str, ...]] = ()
    needs_workers: ClassVar[bool] = True
    needs_indices: ClassVar[bool] = False
    # It changes which copy of the dataset makes a sample, so that must have no state.
    moves_samples: ClassVar[bool] = False
    defers_images: ClassVar[bool] = (
        False  # the user's code meanwhile gets a subclass in their place
    )
    saves_memory: ClassVar[bool] = False  # and not time
    # The `reading` of a fix with a greater depth goes around that of the others.
    depth: ClassVar[int] = 0

    @classmethod
    def suggest(cls, specimen: Specimen) -> Suggestion | None:
        """None where it has nothing to work on."""
        return None

    def refusal(self, loader: Any) -> str | None:
        """Why it cannot be applied to this DataLoader."""
        if self.needs_workers and not loader.num_workers:
            return "it needs workers"
        if self.needs_indices and not has_indices(loader):
            return "it needs a map-style dataset and automatic batching"
        return None

    def settings(self) -> dict[str, Any]:
        """DataLoader's attributes that it changes."""
        return {}

    def for_epoch(self, loader: Any) -> "Fix":
        """In the main process, before the workers start. The result is what they are given."""
        return self

    def start_worker(self, dataset: Any) -> None:
        """After the user's `worker_init_fn`."""

    def reading_one(self, read: Read, dataset: Any) -> Read:
        """It goes inside every `reading`."""
        return read

    def reading(self, read: Read, dataset: Any) -> Read:
        """At the start of each epoch, also in a worker that is kept."""
        return read

    def sending(self, batch: Any) -> Any:
        """What a worker pickles in the batch's place."""
        return batch


class Collated(list[Any]):
    """A batch's indices, given in place of its samples by a `Read` that made the whole batch."""

    batch: Any


def has_indices(loader: Any) -> bool:
    from torch.utils.data import IterableDataset

    return loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset)


def reads_in_batches(dataset: Any) -> str | None:
    """As a reason against taking its samples one at a time."""
    from dlprof.probes.sources import reads_batches

    return "the dataset reads a batch at a time" if reads_batches(dataset) else None


def start_method(loader: Any) -> str:
    """Of its workers. Asking does not settle it."""
    import multiprocessing

    method = (loader.multiprocessing_context or multiprocessing).get_start_method(allow_none=True)
    return method or multiprocessing.get_all_start_methods()[0]


def listed(indices: Any) -> list[Any]:
    """Without iterating them, which tells the probes and a proof that a sample begins."""
    return list.copy(indices) if isinstance(indices, list) else list(indices)
