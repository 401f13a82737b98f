"""Writes a row for each batch of one loader, whoever drives the iteration."""

from typing import Any

from torch.utils.data import DataLoader

from dlprof.probes.maker import Settings
from dlprof.probes.sources import hook
from dlprof.probes.structure import count_samples
from dlprof.probes.torch_internals import Tap
from dlprof.trial.describe import pipeline_shape
from dlprof.trial.session import Session
from dlprof.wire.rows import FORMAT, NONE


class Meter:
    def __init__(self, session: Session) -> None:
        self.number = next(session.loader_numbers)
        self.tap = Tap(Settings(session.scratch, self.number, session.measure.probes), self._tapped)
        self._journal = session.journal
        self._fixed_count = session.measure.samples_per_batch
        self._batch_size: int | None = None
        self._passes_batches_on = False
        self._describe: Any = None

    def follow(self, loader: Any) -> None:
        if hasattr(type(loader), "dlprof_tap"):  # a loader that hands in receipts itself
            loader.dlprof_tap = self.tap
        self._passes_batches_on = passes_batches_on(loader)
        self._describe = hook(loader, "describe_batch")
        size = getattr(loader, "batch_size", None)
        self._batch_size = size if isinstance(size, int) else None

    def send(self, event: str, **values: Any) -> None:
        self._journal.send(event, loader=self.number, **values)

    def record(
        self, batch: Any, asked: int, arrived: int, done: int, transfer: int, step: int
    ) -> None:
        receipts = self.tap.receipts
        if receipts and self._passes_batches_on:
            r = receipts.popleft()
            samples = r.samples
            origin = (r.worker, r.making, r.made, r.receive, r.pin)
        elif receipts:  # a wrapper may split or join its inner loader's batches
            r = receipts.pop()
            receipts.clear()
            samples = count_samples(batch, r.samples)
            origin = (NONE, NONE, r.made, NONE, NONE)
        else:
            samples = count_samples(batch, self._batch_size)
            origin = (NONE, NONE, NONE, NONE, NONE)
        row = (self.number, asked, arrived, done, transfer, step, self._fixed_count or samples)
        images = 0
        if self._describe and (description := self._describe(batch)):
            self.send("described", description=description)
            images = description["images"]
        self._journal.write(FORMAT % (*row, *origin, images))

    def _tapped(self, inner: Any) -> None:
        self.send("pipeline", **pipeline_shape(inner))


def passes_batches_on(loader: Any) -> bool:
    """Whether each batch that the loader yields is one that a worker made."""
    return isinstance(loader, DataLoader) or hasattr(type(loader), "dlprof_tap")
