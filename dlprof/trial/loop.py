"""The timing loop. It only reads the clock and writes rows: the supervisor does the rest."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import perf_counter_ns
from typing import Any

from torch.utils.data import DataLoader

from dlprof.config.sections import EPOCHS_WITH_MEMORY
from dlprof.errors import ConfigError
from dlprof.instrument.core.collector import postpone_full_collection
from dlprof.instrument.core.session import Session
from dlprof.instrument.loaders.describe import length as size_of
from dlprof.instrument.loaders.describe import pipeline_shape
from dlprof.instrument.loaders.devices import Consume
from dlprof.instrument.loaders.meter import Meter
from dlprof.instrument.objects.datasets import layers
from dlprof.records import schema
from dlprof.trial.cache import prepare_cache
from dlprof.trial.pace import EpochOver, Lockstep, Pace, barrier
from dlprof.wire.shared import STOPPED


@dataclass(frozen=True)
class Consumer:
    """What the timing loop does with each batch, and after the last."""

    consume: Consume
    device: str | None = None
    warmup: int = 0  # batches that are too slow to be steady, whatever the loader does
    in_lockstep: bool = False
    afterwards: Callable[[Iterator[Any]], None] | None = None  # gets more batches, untimed


def measure(
    session: Session,
    name: str,
    build: Callable[[], Any],
    consumer: Consumer,
    *,
    dataset: Any = None,
    dataset_build_s: float | None = None,
    is_training: bool = True,
) -> None:
    """Build a loader, and iterate it for the configured epochs or until told to stop. Pass
    `dataset` if the loader does not expose its own."""
    meter = Meter(session)
    barrier(session)
    session.read_memory(name, "before_loader")
    barrier(session)
    session.announce("building the loader")
    with meter.attached():
        began = perf_counter_ns()
        loader = build()
        loader_build_s = (perf_counter_ns() - began) / 1e9
        dataset = getattr(loader, "dataset", dataset)
        meter.follow(loader)
        description = meter.facts(loader, dataset)
        facts: schema.LoaderFacts = {
            **description,
            "is_training": is_training and description["is_training"],
            "dataset_build_s": dataset_build_s,
            "loader_build_s": loader_build_s,
            "warmup": consumer.warmup,
            "probes": session.measure.probes,
        }
        if consumer.device:
            facts["device"] = consumer.device
        meter.send({"event": "loader", "name": name, "facts": facts, **pipeline_shape(loader)})
        postpone_full_collection()
        try:
            _Epochs(session, meter, name, loader, dataset, facts["length"], consumer).run()
        except BaseException as error:
            # Reported here, while the iterator still holds its workers as the error left them.
            session.report(error, exits=meter.loader_probe.exits(error))
            raise


def time_batches(batches: Iterator[Any], consume: Consume, meter: Meter, board: memoryview) -> int:
    """Consume the batches, write a row for each, and return their number. Each batch's time starts
    where the last one's ended, so no instant goes uncounted."""
    count, number, identify, write = 0, meter.number, meter.identify, meter.write
    asked = perf_counter_ns()
    for batch in batches:
        arrived = perf_counter_ns()
        try:
            transfer, step = consume(batch)
        except EpochOver:
            break
        done = perf_counter_ns()
        write(identify(batch), asked, arrived, done, transfer, step)
        asked = done
        count += 1
        if board[STOPPED] > number:
            break
    return count


@dataclass
class _Epochs:
    session: Session
    meter: Meter
    name: str
    loader: Any
    dataset: Any
    length: int | None
    consumer: Consumer

    def __post_init__(self) -> None:
        pace = Lockstep if self.consumer.in_lockstep else Pace
        self._pace = pace(self.session, self.meter.number)
        self._consume = self._pace.paced(self.consumer.consume)
        self._iterator: Iterator[Any] = iter(())
        options = self.session.measure
        # An endless loader can say how many batches make an epoch.
        endless = getattr(self.loader, "dlprof_epoch_batches", None) if options.epochs else None
        self._cut: int | None = options.max_batches or endless

    def run(self) -> None:
        epochs = self.session.measure.epochs
        for epoch in range(epochs) if epochs else itertools.count():
            if not self._pace.may_begin_epoch():
                break
            if not self._run_epoch(epoch):  # such as a generator, which can be read only once
                if epoch == 0 and self.session.ranks == 1 and not self._pace.is_stopped:
                    raise ConfigError(_why_empty(self.loader))
                break
        self.session.read_memory(self.name, "end")
        self.meter.send({"event": "finished"})
        if self.consumer.afterwards:
            self.consumer.afterwards(itertools.chain(self._iterator, self.loader))
        self.session.announce("stopping the workers")

    def _run_epoch(self, epoch: int) -> int:
        session, meter, pace = self.session, self.meter, self._pace
        self._iterator = iter(())  # an epoch that was cut short still has its workers
        meter.loader_probe.batch_infos.clear()
        prepare_cache(session, meter, self.dataset, epoch)
        _set_epoch(self.loader, self.dataset, epoch)
        length = size_of(self.loader) if self.length is not None else None
        meter.send({"event": "epoch", "epoch": epoch, "cut": self._cut})
        self._iterator = iter(self.loader)
        meter.send({"event": "iterating"})
        batches = itertools.islice(meter.batches(self._iterator), self._cut)
        count = time_batches(itertools.islice(batches, length), self._consume, meter, session.board)
        # Workers end when a batch is asked for after the last, so their memory is read first.
        paused = perf_counter_ns()
        if epoch < (EPOCHS_WITH_MEMORY if session.measure.epochs else 1) and not pace.is_stopped:
            session.read_memory(self.name, "epoch")
        paused = perf_counter_ns() - paused
        if count == length and not pace.is_stopped:
            count += time_batches(batches, self._consume, meter, session.board)
        pace.end_epoch()
        is_uneven = pace.was_cut and not pace.is_stopped
        has_reached_cut = count == self._cut and self._cut != length
        meter.send(
            {
                "event": "epoch_end",
                "is_cut": has_reached_cut or is_uneven,
                "is_stopped": pace.is_stopped,
                "paused": paused,
                "has_more": is_uneven,
            }
        )
        return count


def _set_epoch(loader: Any, dataset: Any, epoch: int) -> None:
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = [
        getattr(loader, "sampler", None),
        batch_sampler,
        getattr(batch_sampler, "sampler", None),
    ]
    # A dataset that has set_epoch passes it to those inside it; torch's wrappers do not.
    datasets = [dataset] if hasattr(dataset, "set_epoch") else layers(dataset)
    for part in {id(part): part for part in (loader, *datasets, *samplers)}.values():
        if callable(set_epoch := getattr(part, "set_epoch", None)):
            set_epoch(epoch)


def _why_empty(loader: Any) -> str:
    if isinstance(loader, DataLoader) and loader.drop_last:
        return (
            f"The loader gave no batches: loader.drop_last=true drops a dataset with fewer than "
            f"loader.batch_size={loader.batch_size} samples. Lower the batch size."
        )
    return "The loader gave no batches. Check that the dataset and its sampler are not empty."
