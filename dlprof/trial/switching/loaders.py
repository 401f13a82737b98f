"""What is known of each of a script's loaders, and the lines that its user would change."""

import os
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from dlprof.fixes.base import has_indices
from dlprof.fixes.fixed_loader import why_not_fixable
from dlprof.fixes.guards import moves
from dlprof.fixes.guards.iterator import History
from dlprof.fixes.state.checksums import StatePart, parts_of
from dlprof.fixes.state.fingerprint import PipelineWalker
from dlprof.fixes.state.snapshot import Snapshot
from dlprof.instrument.core.guard import quietly
from dlprof.instrument.core.hooks import Call
from dlprof.instrument.core.side_table import SideTable
from dlprof.instrument.dataloader import internals
from dlprof.instrument.loaders.adapters import adapter_for
from dlprof.instrument.loaders.describe import dataset_entry_point
from dlprof.instrument.objects.walk import fields, reachable
from dlprof.instrument.script import naming, origins
from dlprof.system.code_owners import is_library
from dlprof.wire import questions

STEPS_KEPT = 64
NODE_COUNTS = ("GROUP_WORLD_SIZE", "SLURM_STEP_NUM_NODES")  # torchrun's, and srun's


_iterated: SideTable[Any] = SideTable()  # by iterator, which may be all that the script holds


class FirstBatch(NamedTuple):
    """What a loader without workers changed in its dataset as it made its first batch."""

    change: str
    parts: dict[str, StatePart]  # of the dataset, before that


class ScriptLoader:
    """One of the script's loaders. A loader that the script builds anew takes its place."""

    def __init__(self, name: str, loader: Any) -> None:
        """Call this before the first batch, since `apply` will see the loader in that state."""
        self.name = name
        self._hold(loader)
        self.page: Any = Counter()  # until a supervisor shares one
        self.key = questions.key_of(name)
        self.fingerprint = PipelineWalker(loader).fingerprint()
        self.position = 0  # in the script's present epoch
        self.is_taken_over = False  # the script's own iterator no longer makes its batches
        self.first_batch: FirstBatch | None = None
        # These last from one question to the next.
        self.history = History()
        self.drawn = 0  # the batches of an epoch's order that have been read
        self.compared: list[Any] | None = None  # the indices of the batches that are compared
        self.repeated: list[Any] = []  # and of those that stand for a later epoch
        self.filled: set[str] = set()  # the caches that hold these
        self._iterator: Callable[[], Any] = lambda: None  # the script may drop it, until taken over
        self._steps_s: deque[float] = deque(maxlen=STEPS_KEPT)
        self._step_began: float | None = None
        self._samplers = [(fields(each), dict(fields(each))) for each in _own_samplers(loader)]
        self._untouched: tuple[Snapshot, dict[str, StatePart]] | None = None
        if has_indices(loader) and not loader.num_workers:
            snapshot = moves.snapshot_of(loader.dataset, loader.collate_fn)
            self._untouched = snapshot, parts_of(loader.dataset)

    def _hold(self, loader: Any) -> None:
        """Let the script drop a loader, such as one shard's, unless it is for evaluation."""
        is_kept = naming.NOT_TRAINING.search(self.name)
        self._loader: Callable[[], Any] = (lambda: loader) if is_kept else weakref.ref(loader)

    @property
    def loader(self) -> Any:
        """The DataLoader, or None if the script has dropped it."""
        return self._loader()

    def rewind_sampler(self) -> None:
        """Put a sampler that keeps a position back to where it began, so that it has batches."""
        for attributes, then in self._samplers:
            attributes.update(then)

    @property
    def is_stream(self) -> bool:
        return isinstance(self.loader.dataset, IterableDataset)

    @property
    def length(self) -> int | None:
        """The batches of an epoch, if they are known."""
        return None if self.is_stream else quietly(len, internals.index_sampler(self.loader))

    def beat(self) -> None:
        self.page[questions.BEATS] += 1

    def begin_epoch(self, loader: Any, iterate: Call) -> Any:
        """Return the script's iterator. Once it is taken over, no workers are started for it."""
        self.position, self._step_began = 0, None
        if self.is_taken_over:
            self._loader = lambda: loader
            return self._iterator()
        self._hold(loader)
        self._iterator = weakref.ref(iterator := iterate(loader))
        _iterated.put(iterator, loader)
        return iterator

    def take_over(self) -> None:
        """Stop the script's own workers, which would take cores and memory from a block's."""
        loader = self.loader
        self._loader = lambda: loader
        if not self.is_taken_over and (iterator := self._iterator()) is not None:
            self.is_taken_over, self.drawn, self._iterator = True, self.position, lambda: iterator
            internals.stop_workers(iterator)
            internals.set_persistent_iterator(self.loader, None)

    def begin_step(self) -> None:
        self.beat()
        self.position += 1
        self.note_first_batch()
        self._step_began = time.perf_counter()

    def note_first_batch(self) -> None:
        if self._untouched:
            (snapshot, parts), self._untouched = self._untouched, None
            self.first_batch = FirstBatch(change, parts) if (change := snapshot.change()) else None

    def end_step(self) -> None:
        if self._step_began is not None:
            self._steps_s.append(time.perf_counter() - self._step_began)
            self._step_began = None

    def described(self) -> questions.ListedLoader:
        loader = self.loader
        return {
            "name": self.name,
            "obstacle": why_not_fixable(loader),
            "fingerprint": self.fingerprint,
            "num_workers": loader.num_workers,
            "prefetch_factor": loader.prefetch_factor,
            "is_persistent": loader.persistent_workers,
            "is_stream": self.is_stream,
            "batches": self.length,
            "position": self.position,
            "step_s": median(self._steps_s) if self._steps_s else None,
            "places": quietly(_places, loader) or {},
            "is_on_many_nodes": any(os.environ.get(name, "1") != "1" for name in NODE_COUNTS),
        }


def _own_samplers(loader: Any) -> list[Any]:
    samplers = loader.batch_sampler, fields(loader.batch_sampler).get("sampler"), loader.sampler
    return [each for each in samplers if each is not None and moves.unknown_sampler(each)]


def evaluation_loaders(known: list[Any]) -> Iterator[tuple[str, Any]]:
    """Yield, by name, the evaluation loaders that are built, and share no dataset with `known`."""
    datasets = {id(each.dataset) for each in known}
    for built in reversed(origins.live_dataloaders()):  # a framework's copy comes later
        inner = adapter_for(built).data_loader(built)
        inner = built if inner is None else inner  # `or` would ask a stream for its length
        name = naming.suggested_name(built)
        if naming.NOT_TRAINING.search(name) and id(inner.dataset) not in datasets:
            datasets.add(id(inner.dataset))
            yield name, inner


def _places(loader: Any) -> dict[str, str]:
    built, entry = origins.place_of(loader), dataset_entry_point(loader.dataset)
    dataset = f"{entry['file']}:{entry['line']}" if entry else None
    steps = [
        (type(each).__name__, origin.place)
        for each, _ in reachable([loader.dataset, loader.collate_fn])
        if (origin := origins.origin_of(each))
    ]
    resizing = next((place for name, place in steps if "Resize" in name), None)
    normalising = next((place for name, place in steps if name in ("Normalize", "ToDtype")), None)
    code = getattr(loader.collate_fn, "__code__", None)
    is_users = code and not is_library(code.co_filename)
    places = {
        "loader": built,
        "dataset": dataset or built,
        "collate": f"{code.co_filename}:{code.co_firstlineno}" if code and is_users else built,
        "decoding": dataset or resizing or built,
        "resizing": resizing or dataset or built,
        "normalising": normalising or dataset or built,
    }
    return {about: place for about, place in places.items() if not place.startswith(":")}
