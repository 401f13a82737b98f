"""Reports on a worker's epoch: its first samples, its random generators and its slowest samples."""

import heapq
from typing import Any

from torch import distributed
from torch.utils.data import IterableDataset

from dlprof.instrument.core.guard import quietly
from dlprof.instrument.core.proxies import DatasetProxy
from dlprof.instrument.core.stages import current
from dlprof.instrument.objects.datasets import layers, locator
from dlprof.instrument.objects.digests import LATER_SAMPLES, Fingerprinter
from dlprof.instrument.objects.generators import RandomGenerators
from dlprof.instrument.objects.transforms import TransformIndex
from dlprof.records import schema
from dlprof.wire.journal import Journal
from dlprof.wire.shared import Slot


class WorkerEpoch:
    """A worker's epoch. It alone holds the user's objects, and is freed with its iterator."""

    def __init__(self, dataset: Any, collate: Any) -> None:
        self.dataset, self.collate = dataset, collate
        unproxied = dataset.dataset if type(dataset) is DatasetProxy else dataset
        self.is_stream = isinstance(unproxied, IterableDataset)
        self.locate = None if self.is_stream else locator(dataset)  # which asks for the length
        self.batches = self.streamed = 0
        self.steps: TransformIndex | None = None
        self.fingerprinter: Fingerprinter | None = None
        self.nth = 0
        self.later_room = LATER_SAMPLES
        self.has_first_prints = False

    @property
    def roots(self) -> list[Any]:
        """The objects from which a search of the user's objects starts."""
        return [self.dataset, self.collate]

    @property
    def own_dataset(self) -> Any:
        """The outermost dataset that is not one of torch's wrappers."""
        inner = layers(self.dataset)
        own = (each for each in inner if not type(each).__module__.startswith("torch."))
        return next(own, self.dataset)


# The first samples of this many epochs are fingerprinted.
FINGERPRINTED_EPOCHS = 3


class RepeatProbe:
    """Reports sample checksums and generator states, which show if workers or epochs repeat."""

    def __init__(self, journal: Journal, loader: int, worker: int) -> None:
        self._journal, self._loader, self._worker = journal, loader, worker
        self._epochs = 0
        self.generators: RandomGenerators | None = None  # only for the batch that shows their use

    def begin_epoch(self, epoch: WorkerEpoch) -> None:
        epoch.nth = self._epochs = self._epochs + 1
        if self._epochs <= FINGERPRINTED_EPOCHS:
            epoch.fingerprinter = Fingerprinter(epoch.locate)

    def follow(self, epoch: WorkerEpoch) -> None:
        """Have a batch compared that comes after the first samples. Only many show a partial
        overlap, so call this whenever their cost cannot show in the rate."""
        has_peers = epoch.is_stream or (distributed.is_available() and distributed.is_initialized())
        if has_peers and epoch.has_first_prints and epoch.later_room > 0:
            epoch.fingerprinter = Fingerprinter(epoch.locate, epoch.later_room)

    def _send(self, epoch: WorkerEpoch, checksums: schema.Checksums) -> None:
        if epoch.has_first_prints:
            epoch.later_room -= len(checksums["samples"])
        self._journal.send(
            {
                "event": "fingerprints",
                "loader": self._loader,
                "worker": self._worker,
                "nth": epoch.nth,
                "are_later": epoch.has_first_prints,
                **checksums,
            }
        )

    def find_generators(self, epoch: WorkerEpoch) -> None:
        self.generators = quietly(RandomGenerators, epoch.roots)

    def report(self, epoch: WorkerEpoch, index: Any) -> None:
        """Send a batch's generator states and checksums. Skip those that cannot be read."""
        fingerprinter, generators = epoch.fingerprinter, self.generators
        epoch.fingerprinter = self.generators = None
        loader, worker = self._loader, self._worker
        if generators and (used := quietly(generators.used)) is not None:
            self._journal.send(
                {"event": "generators", "loader": loader, "worker": worker, "used": used}
            )
        if fingerprinter and (checksums := quietly(fingerprinter.checksums, index)):
            self._send(epoch, checksums)
            epoch.has_first_prints |= not fingerprinter.room
            epoch.fingerprinter = None if epoch.has_first_prints else fingerprinter


SLOWEST_KEPT = 5
# The times of this many samples are reported, in groups.
MAX_TIMES_REPORTED, TIMES_PER_REPORT = 1024, 32


class SampleTimer:
    """Reports a worker's slowest samples, and the times of its first samples."""

    def __init__(self, journal: Journal, loader: int, worker: int, slot: Slot) -> None:
        self._journal, self._loader, self._worker, self._slot = journal, loader, worker, slot
        self.slowest = [0] * SLOWEST_KEPT  # a heap
        self.of_batch: list[int] = []
        self._lot: list[int] = []
        self._told = 0

    def report_slow(self, took: int, index: Any, is_first: bool) -> None:
        heapq.heappushpop(self.slowest, took)
        activity = self._slot.read()
        sample = schema.SampleTime(
            worker=self._worker,
            index=index if type(index) is int else activity.index,
            file=current.file or activity.file,
            duration_s=took / 1e9,
            first_in_worker=is_first,
        )
        self._journal.send({"event": "slow_sample", "loader": self._loader, "sample": sample})

    def end_batch(self, is_wanted: bool) -> None:
        times, self.of_batch = self.of_batch, []
        if not is_wanted or self._told >= MAX_TIMES_REPORTED:
            return
        self._lot += times
        if len(self._lot) >= TIMES_PER_REPORT:
            lot, self._lot = self._lot, []
            self._told += len(lot)
            self._journal.send({"event": "sample_times", "loader": self._loader, "took": lot})
