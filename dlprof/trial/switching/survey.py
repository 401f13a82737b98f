"""Asks each fix whether it has anything to work on, where the loader makes its batches."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from dlprof.errors import first_line
from dlprof.fixes import FIXES, dump_fix, parse_fixes
from dlprof.fixes.apply import ASKS_FOR_TYPES
from dlprof.fixes.base import Candidate, FixContext, WatchedProfile, has_indices, start_method
from dlprof.fixes.fixed_loader import plain_read, with_settings
from dlprof.fixes.guards import moves
from dlprof.fixes.settings import Workers
from dlprof.fixes.state import files
from dlprof.fixes.state.checksums import StatePart, parts_of
from dlprof.fixes.state.snapshot import Snapshot
from dlprof.instrument.dataloader import internals
from dlprof.instrument.loaders.describe import harmless_length
from dlprof.trial.switching import hazards
from dlprof.trial.switching.blocks import describe_failure
from dlprof.trial.switching.loaders import FirstBatch
from dlprof.wire import questions

FEW_SAMPLES = 4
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
    batches = list(islice(loader.batch_sampler, 2)) if has_indices(loader) else []
    snapshot = moves.snapshot_of(loader.dataset, loader.collate_fn) if batches else None
    risk = _risk_of_workers(loader)
    is_forked = not loader.num_workers or start_method(loader) == "fork"
    surveyor = _Surveyor(
        loader.dataset,
        loader.collate_fn,
        batches,
        profile,
        has_workers=bool(loader.num_workers),
        has_worker_init=bool(loader.num_workers and loader.worker_init_fn),
        untouched=snapshot,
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
    if snapshot and snapshot.asks_for_types:
        for each in found["candidates"]:
            if parse_fixes([each["fix"]])[0].defers_images:
                each["refusal"] = ASKS_FOR_TYPES.format(snapshot.asks_for_types)
    return found


def _run(loader: Any, surveyor: "_Surveyor", workers: int, timeout: float) -> questions.Survey:
    copy = with_settings(loader, [Workers(workers, 1)])
    vars(copy).update(collate_fn=surveyor, pin_memory=False, timeout=timeout)
    if workers and not loader.num_workers:
        copy.worker_init_fn, copy.multiprocessing_context = None, "fork"
    if surveyor.batches:  # or its worker would go on to survey the next
        internals.set_index_sampler(copy, surveyor.batches[:1])
    iterator = iter(copy)
    try:
        found: questions.Survey = next(iterator)
    finally:
        internals.stop_workers(iterator)
    return found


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
    has_workers: bool
    has_worker_init: bool
    untouched: Snapshot | None  # from before the first sample
    first_change: str | None  # what the script's own first batch has changed, if it is known
    parts: dict[str, StatePart]  # the dataset's state before that
    beat: Callable[[], None]

    def __call__(self, samples: Any) -> questions.Survey:
        dataset = getattr(get_worker_info(), "dataset", self.dataset)
        few = list(islice(self.batches[-1], FEW_SAMPLES)) if self.batches else None
        read = (lambda: plain_read(dataset)(few)) if few else None
        batch, size = self.collate(samples), len(list(self.batches[0])) if self.batches else 1
        first_change = self.first_change or (self.untouched.change() if self.untouched else None)
        parts = dataset, self.collate, read, batch, few or [], size
        context = FixContext(*parts, self.profile, self.parts, first_change, self.beat)
        found = questions.Survey(candidates=[], failures={}, risk=None, source_bytes=0)
        kinds = [kind for kind in FIXES.values() if get_worker_info() or not kind.needs_workers]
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
