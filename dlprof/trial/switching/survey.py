"""Asks each fix whether it has anything to work on, where the loader makes its batches."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle, islice, repeat
from typing import Any

import psutil
from torch.utils.data import IterableDataset, get_worker_info

from dlprof.errors import first_line
from dlprof.fixes import FIXES, dump_fix, parse_fixes
from dlprof.fixes.apply import ASKS_FOR_TYPES
from dlprof.fixes.base import Candidate, FixContext, WatchedProfile, start_method
from dlprof.fixes.fixed_loader import plain_read, with_settings
from dlprof.fixes.guards import moves
from dlprof.fixes.settings import Workers
from dlprof.fixes.state import files
from dlprof.fixes.state.checksums import StatePart, parts_of
from dlprof.fixes.state.snapshot import Snapshot
from dlprof.instrument.dataloader import internals
from dlprof.instrument.loaders.describe import harmless_length
from dlprof.instrument.objects.batches import count_samples
from dlprof.instrument.objects.walk import fields
from dlprof.trial.switching import hazards
from dlprof.trial.switching.blocks import describe_failure
from dlprof.trial.switching.loaders import FirstBatch
from dlprof.wire import questions

FEW_SAMPLES, UNREAD_SAMPLES = 4, 64
FEWER_SAMPLES, SLOW_S = 2, 0.2  # for samples that take longer than this
PATIENCE_FACTOR = 4  # the experiments read those many times


def survey(
    loader: Any,
    profile: WatchedProfile,
    first_batch: FirstBatch | None = None,
    beat: Callable[[], None] | None = None,
    patience_s: float = 0.0,
) -> questions.Survey:
    """Look for candidates in a worker, since their experiments leave hooks behind.

    The worker is like the loader's own, whose `worker_init_fn` may be what opens the data.
    """
    is_stream, is_batched = (
        isinstance(loader.dataset, IterableDataset),
        internals.is_batched(loader),
    )
    drawn = [] if is_stream else _first_indices(internals.index_sampler(loader), is_batched)
    batches = drawn[:2] if is_batched else []
    snapshot = moves.snapshot_of(loader.dataset, loader.collate_fn)
    risk = _risk_of_workers(loader)
    is_forked = not loader.num_workers or start_method(loader) == "fork"
    surveyor = _Surveyor(
        loader.dataset,
        loader.collate_fn,
        batches,
        profile,
        order=[index for each in drawn[2:] + drawn[:2] for index in each] if is_batched else drawn,
        is_stream=is_stream,
        is_batched=is_batched,
        length=_length_of(loader),
        has_workers=bool(loader.num_workers),
        has_worker_init=bool(loader.num_workers and loader.worker_init_fn),
        untouched=snapshot if batches else None,
        first_change=first_batch.change if first_batch else None,
        parts=first_batch.parts if first_batch else parts_of(loader.dataset) if batches else {},
        beat=beat if beat and is_forked else _no_beat,
    )
    try:
        found = _run(loader, surveyor, workers=1, timeout=PATIENCE_FACTOR * patience_s)
    except Exception as error:
        if loader.num_workers:
            raise
        found = _run(loader, surveyor, workers=0, timeout=0)  # as for a dataset that uses CUDA
        risk = risk or f"in a worker, {describe_failure(error)}"
    found["risk"] = risk or found["risk"]
    if snapshot.asks_for_types:
        for each in found["candidates"]:
            if parse_fixes([each["fix"]])[0].defers_images:
                each["refusal"] = ASKS_FOR_TYPES.format(snapshot.asks_for_types)
    return found


def _first_indices(sampler: Any, is_batched: bool) -> list[Any]:
    order = iter(sampler)
    drawn = list(islice(order, 2))
    size = len(list(drawn[0])) if is_batched and drawn else 1
    return drawn + list(islice(order, -(-UNREAD_SAMPLES // size)))


def _length_of(loader: Any) -> int | None:
    """Return the number of samples. A stream may state it, or its loader, as WebDataset's does."""
    stated = (fields(each).get("num_samples") for each in (loader.dataset, loader))
    return harmless_length(loader.dataset) or next((e for e in stated if type(e) is int), None)


class _StreamSamples:
    """Reads on in a stream. Given the latest list again, it starts the stream anew."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._samples, self._latest = stream, iter(()), list[Any]()

    def __call__(self, indices: list[Any]) -> list[Any]:
        samples = [] if indices is self._latest else list(islice(self._samples, len(indices)))
        if not samples:
            self._samples = iter(self._stream)
            samples = list(islice(self._samples, len(indices)))
        self._latest = indices
        return samples


def _run(loader: Any, surveyor: "_Surveyor", workers: int, timeout: float) -> questions.Survey:
    copy = with_settings(loader, [Workers(workers, 1)])
    vars(copy).update(collate_fn=surveyor, pin_memory=False, timeout=timeout)
    if workers and not loader.num_workers:
        copy.worker_init_fn, copy.multiprocessing_context = None, "fork"
    copy.worker_init_fn = partial(_start_worker, copy.worker_init_fn)
    if not surveyor.is_stream:  # or its worker would go on to survey the next
        internals.set_index_sampler(copy, (surveyor.batches or surveyor.order)[:1])
    iterator = iter(copy)
    try:
        found: questions.Survey = next(iterator)
    finally:
        internals.stop_workers(iterator)
    return found


_held_at_start: set[object] = set()


def _held() -> set[object]:
    """Return this process's open files and native threads, with which a fork may hang."""
    process, own = psutil.Process(), {each.native_id for each in threading.enumerate()}
    paths = {each.path for each in process.open_files() if "/shm/" not in each.path}
    return {*paths, *(each.id for each in process.threads() if each.id not in own)}


def _start_worker(users: Callable[[int], None] | None, worker: int) -> None:
    _held_at_start.update(_held())
    files.install_hooks()
    for kind in FIXES.values():
        kind.before_the_survey()
    if users:
        users(worker)


def _risk_of_workers(loader: Any) -> str | None:
    if isinstance(loader.dataset, IterableDataset):
        return None
    more = with_settings(loader, [Workers(loader.num_workers + 1)])
    return moves.why_not_movable(loader, more, moves.snapshot_of(loader.dataset, loader.collate_fn))


@dataclass(frozen=True)
class _Surveyor:
    """Stands in for the collate function, and so runs where batches are made."""

    dataset: Any
    collate: Callable[[Any], Any]
    batches: list[Any]
    profile: WatchedProfile
    order: list[Any]  # indices for experiments, those that have not been read first
    is_stream: bool
    is_batched: bool
    length: int | None
    has_workers: bool
    has_worker_init: bool
    untouched: Snapshot | None  # from before the first sample
    first_change: str | None  # what the script's own first batch has changed, if it is known
    parts: dict[str, StatePart]  # the dataset's state before that
    beat: Callable[[], None]
    began: float = field(default_factory=time.monotonic)

    def __call__(self, samples: Any) -> questions.Survey:
        dataset = getattr(get_worker_info(), "dataset", self.dataset)
        samples_of = (
            _StreamSamples(dataset) if self.is_stream else plain_read(dataset, self.is_batched)
        )
        order = cycle(self.order) if self.order else repeat(None)

        size = len(list(self.batches[0])) if self.batches else 1
        count = FEWER_SAMPLES if time.monotonic() - self.began > SLOW_S * size else FEW_SAMPLES

        def unread() -> list[Any]:
            is_a_batch = self.is_stream and (count_samples(samples, None) or 1) > 1
            return list(islice(order, 1 if is_a_batch and not self.is_batched else count))

        few = list(islice(self.batches[-1], count)) if self.batches else []
        context = FixContext(
            dataset=dataset,
            collate=self.collate if self.is_batched else lambda own: list(map(self.collate, own)),
            read_at=samples_of,
            few=few or unread(),
            unread=unread,
            batch=self.collate(samples),
            indices=few,
            length=self.length,
            batch_size=size,
            profile=self.profile,
            checksums=self.parts,
            first_change=self.first_change or (self.untouched.change() if self.untouched else None),
            beat=self.beat,
            results={},
        )
        found = questions.Survey(candidates=[], failures={}, risk=None, source_bytes=0)
        found["spoils_forks"] = bool(get_worker_info() and _held() - _held_at_start)
        kinds = [kind for kind in FIXES.values() if get_worker_info() or not kind.needs_workers]
        kinds = [kind for kind in kinds if few or not kind.needs_indices]
        if few and get_worker_info():
            try:
                found["risk"] = self._risk(context, few)
            except Exception:  # its collate function may need a whole batch
                found["risk"] = self._risk(context, list(self.batches[-1]))
            found["source_bytes"] = _source_bytes(context, few)
        # An experiment with a warm-up leaves hooks and counters behind, so those come last.
        for kind in sorted(kinds, key=lambda kind: kind.warms_up):
            try:
                found["candidates"] += map(_as_sent, kind.candidates(context))
            except Exception as error:
                found["failures"][kind.name] = f"{type(error).__name__}: {first_line(error)}"
        return found

    def _risk(self, context: FixContext, indices: list[Any]) -> str | None:
        risk = hazards.changing_state(context, indices, self.has_worker_init)
        if risk or self.has_workers:
            return risk
        if context.first_change:
            return f"{context.first_change} changes as samples are read"
        return hazards.reaching_the_loop(context, indices)


def _source_bytes(context: FixContext, indices: list[Any]) -> int:
    """Estimate the size of the files that all samples read, from those of a few."""
    with files.noting() as sources:
        plain_read(context.dataset)(indices)
    sizes = (stamp[2] for (_, is_read), stamp in sources.files.items() if is_read and stamp)
    return sum(sizes) * (harmless_length(context.dataset) or 0) // len(indices)


def _as_sent(candidate: Candidate) -> questions.SentCandidate:
    return {**candidate._asdict(), "fix": dump_fix(candidate.fix)}  # type: ignore[typeddict-item]


def _no_beat() -> None:
    """For a spawned worker, which cannot be sent the real one."""
