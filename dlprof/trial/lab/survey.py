"""Asks each fix whether it has anything to work on, where the loader makes its batches."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from dlprof.errors import first_line
from dlprof.fixes import FIXES, dump_fix, parse_fixes
from dlprof.fixes.apply import ASKS_FOR_TYPES
from dlprof.fixes.base import Candidate, Fix, FixContext, WatchedProfile, has_indices, start_method
from dlprof.fixes.fixed_loader import plain_read, with_settings
from dlprof.fixes.guards import moves
from dlprof.fixes.settings import Workers
from dlprof.fixes.state.checksums import StatePart, parts_of
from dlprof.fixes.state.snapshot import Snapshot
from dlprof.trial.lab import hazards
from dlprof.wire import lab

FEW_SAMPLES = 4


def survey(
    loader: Any, _fixes: list[Fix], beat: Callable[[], None], profile: WatchedProfile
) -> lab.Survey:
    """In a worker if it has any, since its `worker_init_fn` may be what opens the data."""
    twin = with_settings(loader, [])
    batches = list(islice(loader.batch_sampler, 2)) if has_indices(loader) else []
    twin.num_workers = min(1, loader.num_workers)
    if batches:  # or its worker would go on to survey the next
        vars(twin)["batch_sampler"] = batches[:1]
    snapshot = moves.snapshot_of(loader.dataset, loader.collate_fn) if batches else None
    risk = _risk_of_workers(loader)
    twin.collate_fn = _Surveyor(
        loader.dataset,
        loader.collate_fn,
        batches,
        profile,
        bool(loader.num_workers and loader.worker_init_fn),
        snapshot,
        parts_of(loader.dataset) if batches else {},
        beat if start_method(loader) == "fork" else _no_beat,
    )
    found: lab.Survey = next(iter(twin))
    found["risk"] = risk or found["risk"]
    if snapshot and snapshot.asks_for_types:
        for each in found["candidates"]:
            if parse_fixes([each["fix"]])[0].defers_images:
                each["refusal"] = ASKS_FOR_TYPES.format(snapshot.asks_for_types)
    return found


def _risk_of_workers(loader: Any) -> str | None:
    if isinstance(loader.dataset, IterableDataset):
        return None
    more = with_settings(loader, [Workers(loader.num_workers + 1)])
    return moves.why_not_movable(loader, more, moves.snapshot_of(loader.dataset, loader.collate_fn))


@dataclass(frozen=True)
class _Surveyor:
    """It stands in for the collate function."""

    dataset: Any
    collate: Callable[[Any], Any]
    batches: list[Any]
    profile: WatchedProfile
    has_worker_init: bool
    untouched: Snapshot | None  # from before the first sample
    parts: dict[str, StatePart]  # and its state then
    beat: Callable[[], None]

    def __call__(self, samples: Any) -> lab.Survey:
        dataset = getattr(get_worker_info(), "dataset", self.dataset)
        few = list(islice(self.batches[-1], FEW_SAMPLES)) if self.batches else None
        read = (lambda: plain_read(dataset)(few)) if few else None
        batch, size = self.collate(samples), len(list(self.batches[0])) if self.batches else 1
        first_change = self.untouched.change() if self.untouched else None
        parts = dataset, self.collate, read, batch, few or [], size
        context = FixContext(*parts, self.profile, self.parts, first_change, self.beat)
        risk = hazards.changing_state(context, few, self.has_worker_init) if few else None
        if few and not get_worker_info():
            risk = risk or (first_change and f"{first_change} changes as samples are read")
            risk = risk or hazards.reaching_the_loop(context, few)
        found: lab.Survey = {"candidates": [], "failures": {}, "risk": risk}
        # An experiment with a warm-up leaves hooks and counters behind, so those come last.
        for kind in sorted(FIXES.values(), key=lambda kind: kind.warms_up):
            try:
                found["candidates"] += map(_as_sent, kind.candidates(context))
            except Exception as error:
                found["failures"][kind.name] = f"{type(error).__name__}: {first_line(error)}"
        return found


def _as_sent(candidate: Candidate) -> lab.SentCandidate:
    return {**candidate._asdict(), "fix": dump_fix(candidate.fix)}  # type: ignore[typeddict-item]


def _no_beat() -> None:
    """For a spawned worker, which cannot be sent the real one."""
