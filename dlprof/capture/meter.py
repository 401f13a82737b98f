"""Writes a row for each batch of one loader, whoever drives the iteration."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import repeat
from typing import Any

from dlprof.capture.adapters import Adapter, adapter_for
from dlprof.capture.describe import describe, hands_in_receipts, pipeline_shape
from dlprof.capture.rebatching import Rebatcher
from dlprof.capture.session import Session
from dlprof.probes import ownership
from dlprof.probes.counting import count_samples
from dlprof.probes.crew import Crew
from dlprof.probes.guard import quietly
from dlprof.probes.kept import KeptBatches
from dlprof.probes.maker import Receipt
from dlprof.probes.settings import Settings
from dlprof.probes.sources import hook
from dlprof.probes.torch_internals.hooks import incompatibility
from dlprof.probes.torch_internals.tap import Tap
from dlprof.records import schema
from dlprof.wire import events
from dlprof.wire.rows import FORMAT, NONE

Identity = tuple[Receipt, schema.Views | None]


class Meter:
    def __init__(self, session: Session) -> None:
        self.number = next(session.loader_numbers)
        self._settings = Settings(session.scratch, self.number, session.measure.probes)
        self.tap = Tap(self._settings, self._tapped)
        self.owner = ownership.Owner(self._settings)
        self.crew: Crew | None = None  # where the tap does not see all the work
        self._journal = session.journal
        self._fixed_count = session.measure.samples_per_batch
        self._adapter, self._rebatcher = Adapter(), Rebatcher()
        self._batch_size: int | None = None
        self._passes_batches_on = False  # each batch that the loader yields is one a worker made
        self._describe: Any = None
        self._kept = KeptBatches()

    @contextmanager
    def attached(self) -> Iterator[None]:
        """For a process in which only this loader runs meanwhile."""
        with ExitStack() as undo:
            if not incompatibility():
                undo.enter_context(self.tap.attached())
            ownership.hook_starts(undo)
            undo.callback(setattr, ownership.this_thread, "owner", ownership.this_thread.owner)
            undo.callback(lambda: self.crew.close() if self.crew else None)
            ownership.this_thread.owner = self.owner
            yield

    def follow(self, loader: Any) -> None:
        """Before each iter()."""
        adapter = self._adapter = adapter_for(loader)
        if hands_in_receipts(loader):
            loader.dlprof_tap = self.tap
        self._passes_batches_on = hands_in_receipts(loader) or adapter.passes_batches_on(loader)
        self._describe = hook(loader, "describe_batch")
        own, inner = adapter.settings(loader), adapter.data_loader(loader)
        size = own.get("batch_size", getattr(loader, "batch_size", None))
        self._batch_size = size if isinstance(size, int) else None
        if inner is not None:
            self.tap.expect(inner)
        if not self._passes_batches_on:
            crew = self.crew = self.crew or Crew(self._settings, adapter.thread_names)
            if own.get("workers_are") == "processes" and (workers := own.get("num_workers")):
                self.owner.adopt_process = functools.partial(crew.adopt_process, workers)

    def facts(self, loader: Any, dataset: Any = None, is_watched: bool = False) -> schema.Followed:
        """Of the loader that is being followed."""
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
        """The same, as a crew must see them fetched."""
        return map(self.crew.fetch, repeat(next), repeat(iterator)) if self.crew else iterator

    def send(self, event: events.FromLoop | events.FromProbe) -> None:
        event["loader"] = self.number
        self._journal.send(event)

    def receipt(self, batch: Any) -> Receipt:
        """What is known of the batch that has just been delivered."""
        receipts = self.tap.receipts
        if receipts and self._passes_batches_on:
            own = receipts.popleft()
            if own.samples == NONE:  # its indices have no length
                own.samples = count_samples(batch, self._batch_size)
            return own
        if self.crew is None:  # a subclass whose iterator the tap does not understand
            self.crew = Crew(self._settings)
        self._rebatcher.take(receipts)
        inner = self._rebatcher.latest
        samples = self._adapter.count(batch)
        if samples is None:
            samples = count_samples(batch, self._batch_size or (inner.samples if inner else None))
        if not self.crew.batches:
            self.send({"event": "has_crew"})
        self.crew.batches += 1
        self.crew.samples += self._fixed_count or samples
        if inner is None:
            return Receipt(samples, NONE, NONE, NONE)
        return self._rebatcher.receipt(samples, inner.made)

    def identify(self, batch: Any) -> Identity:
        """All that a row needs of the batch, so that the batch itself need not be kept."""
        self._kept.countdown -= 1
        if not self._kept.countdown and (kept := quietly(self._kept.look, batch)):
            self.send({"event": "kept", "record": kept})
        return self.receipt(batch), self._describe and self._describe(batch)

    def write(
        self,
        identity: Identity,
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

    def _tapped(self, inner: Any, pickled: schema.Pickled | None) -> None:
        self.send({"event": "pipeline", **pipeline_shape(inner)})
        if pickled:
            self.send({"event": "pickle", "pickled": pickled})
