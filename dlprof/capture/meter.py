"""Writes a row for each batch of one loader, whoever drives the iteration."""

from typing import Any

from torch.utils.data import DataLoader

from dlprof.capture.describe import pipeline_shape
from dlprof.capture.session import Session
from dlprof.probes.maker import Receipt, Settings
from dlprof.probes.sources import hook
from dlprof.probes.structure import count_samples
from dlprof.probes.torch_internals import Tap
from dlprof.records import schema
from dlprof.wire import events
from dlprof.wire.rows import FORMAT, NONE

Identity = tuple[Receipt, schema.Views | None]


class Meter:
    def __init__(self, session: Session) -> None:
        self.number = next(session.loader_numbers)
        self.tap = Tap(Settings(session.scratch, self.number, session.measure.probes), self._tapped)
        self._journal = session.journal
        self._fixed_count = session.measure.samples_per_batch
        self._batch_size: int | None = None
        self._passes_batches_on = False  # each batch that the loader yields is one a worker made
        self._describe: Any = None

    def follow(self, loader: Any) -> None:
        if hands_in_receipts := hasattr(type(loader), "dlprof_tap"):
            loader.dlprof_tap = self.tap
        self._passes_batches_on = hands_in_receipts or isinstance(loader, DataLoader)
        self._describe = hook(loader, "describe_batch")
        size = getattr(loader, "batch_size", None)
        self._batch_size = size if isinstance(size, int) else None

    def counted_by(self, facts: schema.Description, is_tapped: bool) -> schema.CountedBy:
        if self._fixed_count:
            return "config"
        is_unbatched_stream = facts["is_stream"] and facts["batch_size"] is None
        is_seen = self._passes_batches_on and is_tapped
        return "indices" if is_seen and not is_unbatched_stream else "structure"

    def send(self, event: events.FromLoop | events.FromProbe) -> None:
        event["loader"] = self.number
        self._journal.send(event)

    def receipt(self, batch: Any) -> Receipt:
        """What is known of the batch that has just been delivered."""
        receipts = self.tap.receipts
        if not receipts:
            return Receipt(count_samples(batch, self._batch_size), NONE, NONE, NONE)
        if self._passes_batches_on:
            own = receipts.popleft()
            if own.samples == NONE:  # its indices have no length
                own.samples = count_samples(batch, self._batch_size)
            return own
        inner = receipts.pop()  # a wrapper may split or join its inner loader's batches
        receipts.clear()
        return Receipt(count_samples(batch, inner.samples), NONE, NONE, inner.made)

    def identify(self, batch: Any) -> Identity:
        """All that a row needs of the batch, so that the batch itself need not be kept."""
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
