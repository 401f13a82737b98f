"""The timing loop. It only reads the clock and writes rows: the supervisor does the rest."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from time import perf_counter_ns
from typing import Any

from torch.utils.data import DataLoader

from dlprof.errors import ConfigError
from dlprof.probes import torch_internals
from dlprof.probes.sources import layers
from dlprof.trial.cache import prepare_cache
from dlprof.trial.describe import describe, pipeline_shape
from dlprof.trial.meter import Meter, passes_batches_on
from dlprof.trial.session import Session
from dlprof.wire.shared import STOPPED

# Takes a batch, and returns the nanoseconds of its transfer and of its step.
Consume = Callable[[Any], tuple[int, int]]


def measure(
    session: Session, name: str, build: Callable[[], Any], consume: Consume, **facts: Any
) -> None:
    """Build a loader, and iterate it for the configured epochs or until told to stop."""
    meter = Meter(session)
    misfit = torch_internals.misfit()
    session.read_memory(name, "before_loader")
    session.announce("building the loader")
    with nullcontext() if misfit else meter.tap.attached():
        began = perf_counter_ns()
        loader = build()
        facts["loader_build_s"] = (perf_counter_ns() - began) / 1e9
        dataset = getattr(loader, "dataset", facts.pop("dataset", None))
        meter.follow(loader)
        facts |= describe(loader, dataset) | {"probe_problem": misfit}
        facts["counted_by"] = _counted_by(session, loader, facts)
        meter.send("loader", name=name, facts=facts, **pipeline_shape(loader))
        try:
            _run_epochs(session, meter, name, loader, dataset, consume, facts["length"])
        except BaseException as error:
            # Reported here, while the iterator still holds its workers as the error left them.
            session.report(error, exits=meter.tap.exits())
            raise


def _run_epochs(
    session: Session,
    meter: Meter,
    name: str,
    loader: Any,
    dataset: Any,
    consume: Consume,
    length: int | None,
) -> None:
    options = session.measure
    iterator = None
    for epoch in range(options.epochs) if options.epochs else itertools.count():
        if session.board[STOPPED] > meter.number:
            break
        iterator = None  # an epoch that was cut short still has its workers
        meter.tap.receipts.clear()
        prepare_cache(session, meter, dataset, epoch)
        _set_epoch(loader, dataset, epoch)
        meter.send("epoch", epoch=epoch)
        iterator = iter(loader)
        meter.send("iterating")
        batches = itertools.islice(iterator, options.max_batches)
        count = time_batches(itertools.islice(batches, length), consume, meter, session.board)
        paused = perf_counter_ns()
        if epoch == 0 and count == length:  # the workers end when the next batch is asked for
            session.read_memory(name, "running")
        paused = perf_counter_ns() - paused
        if count == length:
            count += time_batches(batches, consume, meter, session.board)
        del batches
        is_stopped = session.board[STOPPED] > meter.number
        if count == 0 and epoch == 0 and not is_stopped:
            raise ConfigError(_why_empty(loader))
        is_cut = count == options.max_batches != length
        meter.send("epoch_end", is_cut=is_cut, is_stopped=is_stopped, paused=paused)
        if count == 0:  # a generator, which can be read only once
            break
    session.read_memory(name, "end")
    meter.send("finished")
    session.announce("stopping the workers")


def time_batches(batches: Iterator[Any], consume: Consume, meter: Meter, board: memoryview) -> int:
    """Each batch's time starts where the last one's ended, so no instant goes uncounted."""
    count, number, record = 0, meter.number, meter.record
    asked = perf_counter_ns()
    for batch in batches:
        arrived = perf_counter_ns()
        transfer, step = consume(batch)
        done = perf_counter_ns()
        record(batch, asked, arrived, done, transfer, step)
        asked = done
        count += 1
        if board[STOPPED] > number:
            break
    return count


def _set_epoch(loader: Any, dataset: Any, epoch: int) -> None:
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = [
        getattr(loader, "sampler", None),
        batch_sampler,
        getattr(batch_sampler, "sampler", None),
    ]
    # A dataset that has set_epoch tells those inside it; torch's wrappers do not.
    datasets = [dataset] if hasattr(dataset, "set_epoch") else layers(dataset)
    for part in {id(part): part for part in (loader, *datasets, *samplers)}.values():
        if callable(set_epoch := getattr(part, "set_epoch", None)):
            set_epoch(epoch)


def _counted_by(session: Session, loader: Any, facts: dict[str, Any]) -> str:
    if session.measure.samples_per_batch:
        return "config"
    is_unbatched_stream = facts["is_stream"] and facts["batch_size"] is None
    is_seen = passes_batches_on(loader) and not facts["probe_problem"]
    return "indices" if is_seen and not is_unbatched_stream else "structure"


def _why_empty(loader: Any) -> str:
    if isinstance(loader, DataLoader) and loader.drop_last:
        return (
            f"The loader gave no batches: loader.drop_last=true drops a dataset with fewer than "
            f"loader.batch_size={loader.batch_size} samples. Lower the batch size."
        )
    return "The loader gave no batches. Check that the dataset and its sampler are not empty."
