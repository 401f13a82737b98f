"""Writes a row for each batch of one loader, whoever drives the iteration."""

import functools
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice, repeat
from typing import Any

import torch

from dlprof.instrument.core import ownership
from dlprof.instrument.core.guard import quietly
from dlprof.instrument.core.ownership import ProbeSettings
from dlprof.instrument.core.session import Session
from dlprof.instrument.core.source import frame_at, lines_of, matching, users_stack
from dlprof.instrument.dataloader.hooks import incompatibility
from dlprof.instrument.dataloader.probe import LoaderProbe
from dlprof.instrument.loaders.adapters import adapter_for
from dlprof.instrument.loaders.base import Adapter
from dlprof.instrument.loaders.describe import describe, pipeline_shape, sends_batch_info
from dlprof.instrument.objects.batches import count_samples, leaves
from dlprof.instrument.objects.datasets import find_dataset_hook
from dlprof.instrument.sampling.helper_threads import HelperSampler
from dlprof.instrument.worker.probe import BatchInfo
from dlprof.records import schema
from dlprof.wire import events
from dlprof.wire.journal import FORMAT, NONE


class Rebatcher:
    """Estimates batch info for a loader that regroups an inner DataLoader's samples. Each batch is
    attributed to the worker that has the most time still unaccounted for."""

    def __init__(self) -> None:
        self._owed: dict[int, float] = defaultdict(float)
        self._sample_ns = 0.0
        self._receive_ns = 0.0
        self.latest: BatchInfo | None = None

    def take(self, inner: deque[BatchInfo]) -> None:
        taken = [inner.popleft() for _ in range(len(inner))]
        for each in taken:
            self._owed[each.worker] += each.made - each.making
        if samples := sum(max(1, each.samples) for each in taken):
            self._sample_ns = sum(each.made - each.making for each in taken) / samples
            self._receive_ns = sum(max(0, each.receive) for each in taken) / samples
            self.latest = taken[-1]

    def batch_info(self, samples: int, made: int) -> BatchInfo:
        worker = max(self._owed, key=self._owed.__getitem__)
        self._owed[worker] -= (took := round(self._sample_ns * samples))
        batch_info = BatchInfo(samples, worker, made - took, made)
        batch_info.receive = round(self._receive_ns * samples) or batch_info.receive
        return batch_info


# A batch is marked at this count, and then at each count half as large again.
FIRST = 8
# A queue, or a step of several batches, has let go of one by this many batches later.
PATIENCE = 32
LEAVES = 64
KEEPS_ALL = r"\b(cycle|list|tee)\("
KEEPS_ONE = r"\.(append|extend)\((?!.*\.item\(\))"


class BatchLeakDetector:
    """Detects a loop that keeps its batches alive, through weak references to their storages."""

    def __init__(self) -> None:
        self.countdown = self._batches = FIRST
        self._marked: dict[int, list[tuple[weakref.ref[Any], int]]] = {}

    def look(self, batch: Any) -> schema.Kept | None:
        """Mark the batch at which the countdown ended, and report if older ones are still alive.
        Once a marked batch has been freed, the countdown is not restarted."""
        now = self._batches
        old = [marks for nth, marks in self._marked.items() if nth <= now - PATIENCE]
        alive = [{id(ref()): size for ref, size in marks if ref() is not None} for marks in old]
        # Views of the dataset's own memory are alive too, but are the same in every batch.
        own = [
            [size for key, size in each.items() if sum(key in other for other in alive) == 1]
            for each in alive
        ]
        if not all(own):
            self._marked = {}
            return None
        self._marked[now] = _storage_refs(batch)
        self.countdown = now // 2
        self._batches += self.countdown
        if len(own) < 2:
            return None
        return {
            "kind": "kept",
            "batches": now,
            "batch_bytes": sum(own[-1]),
            "storages": len(own[-1]),
            "frame": _retaining_line(),
        }


def _storage_refs(batch: Any) -> list[tuple[weakref.ref[Any], int]]:
    """Return weak references to the batch's storages, which any view keeps alive, with sizes."""
    marks: list[tuple[weakref.ref[Any], int]] = []
    for leaf in islice(leaves(batch), LEAVES):
        if type(leaf) is torch.Tensor and leaf.is_cpu and leaf.layout is torch.strided:
            storage = leaf.untyped_storage()
            marks.append((weakref.ref(storage), storage.nbytes()))
    return marks


def _retaining_line() -> schema.Frame | None:
    """Find a line that keeps all batches, else the one line below the fetch that adds to a list."""
    stack = users_stack()
    running = [frame_at(code, line) for code, line in stack]
    adding = [
        each
        for code, line in stack[:3]
        for each in matching(KEEPS_ONE, lines_of([code]))
        if each["line"] > line
    ]
    cycling = matching(r"\bcycle\(", lines_of(code for code, _ in stack[:3]))
    found = matching(KEEPS_ALL, running) or cycling or (adding if len(adding) == 1 else running)
    return found[0] if found else None


BatchSummary = tuple[BatchInfo, schema.Views | None]


class Meter:
    """Owns one loader's probes, and writes its rows and events to the journal."""

    def __init__(self, session: Session) -> None:
        self.number = next(session.loader_numbers)
        self._settings = ProbeSettings(session.scratch, self.number, session.measure.probes)
        self.loader_probe = LoaderProbe(self._settings, self._probed)
        self.owner = ownership.OwningLoader(self._settings)
        self.helpers: HelperSampler | None = None  # where the loader probe misses some of the work
        self._journal = session.journal
        self._fixed_count = session.measure.samples_per_batch
        self._adapter, self._rebatcher = Adapter(), Rebatcher()
        self._batch_size: int | None = None
        self._passes_batches_on = False  # each batch that the loader yields is one a worker made
        self._describe: Any = None
        self._kept = BatchLeakDetector()

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Attach the probes for a block, in which no other loader may run in this process."""
        with ExitStack() as undo:
            if not incompatibility():
                undo.enter_context(self.loader_probe.attached())
            ownership.hook_starts(undo)
            undo.callback(setattr, ownership.this_thread, "owner", ownership.this_thread.owner)
            undo.callback(lambda: self.helpers.close() if self.helpers else None)
            ownership.this_thread.owner = self.owner
            yield

    def follow(self, loader: Any) -> None:
        """Get ready to measure `loader`. Call this before each iter()."""
        adapter = self._adapter = adapter_for(loader)
        if sends_batch_info(loader):
            loader.dlprof_probe = self.loader_probe
        self._passes_batches_on = sends_batch_info(loader) or adapter.passes_batches_on(loader)
        self._describe = find_dataset_hook(loader, "describe_batch")
        own, inner = adapter.settings(loader), adapter.data_loader(loader)
        size = own.get("batch_size", getattr(loader, "batch_size", None))
        self._batch_size = size if isinstance(size, int) else None
        if inner is not None:
            self.loader_probe.expect(inner)
        if not self._passes_batches_on:
            helpers = self.helpers = self.helpers or HelperSampler(
                self._settings, adapter.thread_names
            )
            if own.get("workers_are") == "processes" and (workers := own.get("num_workers")):
                self.owner.adopt_process = functools.partial(helpers.adopt_process, workers)

    def facts(self, loader: Any, dataset: Any = None, is_watched: bool = False) -> schema.Followed:
        """Describe the loader that was given to `follow`, and say how its samples are counted."""
        description = describe(loader, dataset, is_watched)
        problem = incompatibility() if description.get("is_a_dataloader", True) else None
        is_unbatched_stream = description["is_stream"] and self._batch_size is None
        counted_by: schema.CountedBy = "structure"
        if self._fixed_count:
            counted_by = "config"
        elif self._passes_batches_on and not (problem or is_unbatched_stream):
            counted_by = "indices"
        elif type(self._adapter).count is not Adapter.count:
            counted_by = "adapter"
        return {**description, "probe_problem": problem, "counted_by": counted_by}

    def batches(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """Return the iterator's batches, fetched through the helper sampler if there is one."""
        return map(self.helpers.fetch, repeat(next), repeat(iterator)) if self.helpers else iterator

    def send(self, event: events.FromLoop | events.FromProbe) -> None:
        event["loader"] = self.number
        self._journal.send(event)

    def batch_info(self, batch: Any) -> BatchInfo:
        """Return what is known of the batch that has just been delivered."""
        batch_infos = self.loader_probe.batch_infos
        if batch_infos and self._passes_batches_on:
            own = batch_infos.popleft()
            if own.samples == NONE:  # its indices have no length
                own.samples = count_samples(batch, self._batch_size)
            return own
        if self.helpers is None:  # a subclass whose iterator the loader probe does not know
            self.helpers = HelperSampler(self._settings)
        self._rebatcher.take(batch_infos)
        inner = self._rebatcher.latest
        samples = self._adapter.count(batch)
        if samples is None:
            samples = count_samples(batch, self._batch_size or (inner.samples if inner else None))
        if not self.helpers.batches:
            self.send({"event": "has_helpers"})
        self.helpers.batches += 1
        self.helpers.samples += self._fixed_count or samples
        if inner is None:
            return BatchInfo(samples, NONE, NONE, NONE)
        return self._rebatcher.batch_info(samples, inner.made)

    def identify(self, batch: Any) -> BatchSummary:
        """Return all that a row needs of the batch, so that the batch itself need not be kept."""
        self._kept.countdown -= 1
        if not self._kept.countdown and (kept := quietly(self._kept.look, batch)):
            self.send({"event": "kept", "record": kept})
        return self.batch_info(batch), self._describe and self._describe(batch)

    def write(
        self,
        identity: BatchSummary,
        asked: int,
        arrived: int,
        done: int,
        transfer: int,
        step: int,
        idle: int = NONE,
        lag: int = NONE,
    ) -> None:
        (r, description), images = identity, 0
        if description:
            self.send({"event": "described", "description": description})
            images = description["images"]
        times = (self.number, asked, arrived, done, transfer, step, self._fixed_count or r.samples)
        self._journal.write(
            FORMAT % (*times, r.worker, r.making, r.made, r.receive, r.pin, images, idle, lag)
        )

    def _probed(self, inner: Any, pickled: schema.Pickled | None) -> None:
        self.send({"event": "pipeline", **pipeline_shape(inner)})
        if pickled:
            self.send({"event": "pickle", "pickled": pickled})
