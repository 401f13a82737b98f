"""Decides which untimed runs it takes to say whether two commands get the same data.

Under one seed, most changes leave the batches identical. If not, the runs are aligned: B is given
A's order of samples, and each sample a random state of its own. What still differs then is a real
difference. Where the order cannot be chosen, as in a stream, samples are matched in any order.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from dlprof.analysis.sameness import pools, values
from dlprof.analysis.sameness.positions import (
    BatchComparison,
    compare_in_order,
    has_read_samplers,
    overall_difference,
    sampler_difference,
    size_difference,
)
from dlprof.analysis.sameness.recorded import Judgement, LoaderRecording
from dlprof.records import known
from dlprof.wire.recordings import Indices, Plan
from dlprof.workloads.paired import Side
from dlprof.workloads.prove.commands import Commands, Recording

SIDES: tuple[Side, Side] = ("A", "B")
LEVELS = ("identical", "equivalent", "close")
WORST_FIRST = ("different", "unknown", *reversed(LEVELS))
# Later runs must get as far as the first did, and may take this many times as long.
SLACK = 3
REORDERED = "Each sample is the same, and only their order differs."
REDRAWN = "Each sample is the same given the same random state; the order or the draws differ."
NOT_REPEATING = (
    "{side} does not repeat itself: under one seed, {field} of {loader} differs between two of "
    "its own runs. Look for a generator without a seed, such as default_rng(), for the time, or "
    "for threads that share a generator or a file."
)
OPAQUE = "{field} of {loader} is of type {type}, whose contents cannot be compared."
UNMATCHED = (
    "The samples of {loader} come in another order, or from other workers, and {why}. Compare the "
    "two with the same workers and order."
)


class SamenessCheck:
    """Judges whether A and B get the same data, and records more runs as that requires."""

    def __init__(self, commands: Commands, plan: Plan) -> None:
        """Record A, A again, and B."""
        self._commands = commands
        self._told: set[str] = set()
        first = commands.record("A", plan)
        samples = max(_samples(first.training, rank) for rank in first.training.recordings)
        # Ask for one more sample than that, so that later runs still see their epoch end.
        has_a_second_epoch = all(
            len(recording.epochs) > 1 for recording in first.training.recordings.values()
        )
        self.plan = replace(
            plan,
            samples=min(plan.samples, samples + 1),
            seconds=SLACK * plan.seconds,
            second_epoch_s=SLACK * plan.second_epoch_s * has_a_second_epoch,
        )
        self._again = commands.record("A", replace(self.plan, loader=first.training.name))
        self.seeded: dict[Side, Recording] = {"A": first, "B": commands.record("B", self.plan)}
        self._made: dict[tuple[Side, str], Recording] = {}

    def loaders(self) -> list[tuple[LoaderRecording, LoaderRecording]]:
        """Pair A's loaders with B's: the training loaders, then by name, then in order."""
        (a, *ours), (b, *theirs) = (list(self.seeded[side].loaders.values()) for side in SIDES)
        named = [(x, y) for x in ours for y in theirs if x.name == y.name]
        names = {x.name for x, _ in named}
        rest_a, rest_b = ([e for e in side if e.name not in names] for side in (ours, theirs))
        rest = zip(rest_a, rest_b, strict=True) if len(rest_a) == len(rest_b) else ()
        return [(a, b), *named, *rest]

    def judgement(self) -> Judgement:
        """Return the worst loader's judgement, with the samples compared in all loaders."""
        found = list(self._until_different())
        worst = min(found, key=lambda each: WORST_FIRST.index(each.sameness))
        samples = sum(each.samples for each in found)
        return replace(worst, samples=samples, has_a_second_epoch=found[0].has_a_second_epoch)

    def _until_different(self) -> Iterator[Judgement]:
        for a, b in self.loaders():
            try:
                judgement = _LoaderComparison(self, a, b).judge(self._again.loaders.get(a.name))
            except _Unknown as reason:
                judgement = Judgement("unknown", 0, str(reason))
            yield judgement
            if judgement.sameness == "different":
                return

    def record(self, side: Side, plan: Plan, name: str) -> LoaderRecording:
        """Return a recording of loader `name`. Loaders that need the same plan share one run."""
        plan = replace(plan, loader=plan.loader or self.seeded[side].training.name)
        if (key := (side, repr(plan))) not in self._made:
            self._made[key] = self._commands.record(side, plan)
        if name not in self._made[key].loaders:
            raise _Unknown(f"{side} did not reach {name} in each of its runs.")
        return self._made[key].loaders[name]

    def tell(self, line: str) -> None:
        """Show `line` once, however many loaders it applies to."""
        if line not in self._told:
            self._told.add(line)
            self._commands.tell(line)


class _Unknown(Exception):
    """Raised when sameness cannot be decided. The message says why."""


class _LoaderComparison:
    """Compares one loader of A with its counterpart in B."""

    def __init__(self, check: SamenessCheck, a: LoaderRecording, b: LoaderRecording) -> None:
        self._check, self._a, self._b = check, a, b
        self._plan = replace(check.plan, loader=None)
        self._in_one_state = replace(self._plan, is_aligned=True, is_one_state=True)
        facts = a.facts, b.facts
        self._has_same_workers = facts[0]["num_workers"] == facts[1]["num_workers"]
        self._is_torchs = all(each.get("is_a_dataloader", True) for each in facts)
        self._is_stream = any(each["is_stream"] for each in facts)

    def judge(self, again: LoaderRecording | None) -> Judgement:
        a, b = self._a, self._b
        compared = compare_in_order(a, b)
        repeats = again is not None and not compare_in_order(a, again).mismatches
        has_steady_size = again is not None and not size_difference(a, again)
        if has_steady_size and (message := size_difference(a, b)):
            return self._different(message, compared.samples)
        if repeats and not compared.mismatches:
            return self._same(Judgement("identical", compared.samples), compared)
        if again and pools.are_permuted(a, b) and pools.are_permuted(a, again):
            return self._same(Judgement("equivalent", compared.samples, REORDERED), compared)
        self._check.tell("The batches are not identical. Giving both the same order and draws...")
        return self._judge_aligned()

    def _judge_aligned(self) -> Judgement:
        plans = self._aligned_plans()
        a, b = self._record(plans)
        compared = compare_in_order(a, b)
        is_replayed = bool(plans["A"].orders)
        if not compared.mismatches:
            if is_replayed and (message := self._other_choice(a, b)):
                return self._different(message, compared.samples)
            if plans["A"].with_one_worker:  # the code is the same, but do the workers share it out?
                return self._judge_in_any_order(self._in_one_state, compared)
            return self._same(Judgement("equivalent", compared.samples, REDRAWN), compared)
        first = compared.mismatches[0]
        if first.is_of_types:
            return self._look_into(plans, a, b, compared)
        # Even with A's indices, as when the files are listed in another order.
        if not first.spot_a.epoch and pools.is_reordered(a, b):
            return self._judge_in_any_order(self._plan, compared)
        if not (self._is_torchs or self._has_same_workers):  # its workers cannot be reseeded
            fixed = self._fixed_fields(a, plans["A"])
            if not (real := [e for e in compared.mismatches if e.piece.field in fixed]):
                return self._judge_in_any_order(self._plan, compared)
            compared = replace(compared, mismatches=real)
        return self._look_into(plans, a, b, compared)

    def _aligned_plans(self) -> dict[Side, Plan]:
        a, b = self._a, self._b
        reads_batches = a.facts["reads_batches"] or b.facts["reads_batches"]
        plan = replace(self._plan, is_aligned=True, is_by_sample=not reads_batches)
        order = _order_of(a) if _are_indexed_alike(a, b) else None
        needs_one_worker = self._is_torchs and self._is_stream and not self._has_same_workers
        return {
            side: replace(
                plan,
                orders={own.name: order} if order else {},
                with_one_worker=[own.name] if needs_one_worker else [],
            )
            for side, own in zip(SIDES, (a, b), strict=True)
        }

    def _other_choice(self, a: LoaderRecording, b: LoaderRecording) -> str | None:
        if has_read_samplers(a, b):
            return sampler_difference(a, b)
        if _has_same_order(self._a, self._b):
            return None
        why = "its sampler is too long to check that it chooses the same ones"
        raise _Unknown(UNMATCHED.format(loader=a.name, why=why))

    def _look_into(
        self,
        plans: dict[Side, Plan],
        a: LoaderRecording,
        b: LoaderRecording,
        compared: BatchComparison,
    ) -> Judgement:
        """Rerun both sides to keep the differing values, and to check that each repeats itself."""
        self._check.tell("They still differ. Running both once more, to see how...")
        wanted = values.worth_keeping(compared)
        kept_a = [a.value_file(each.spot_a, each.a) for each in wanted if each.a]
        kept_b = [b.value_file(each.spot_b, each.b) for each in wanted if each.b]
        looked = []
        for side, first, kept in zip(SIDES, (a, b), (kept_a, kept_b), strict=True):
            plan = replace(plans[side], kept=kept)
            looked.append(second := self._check.record(side, plan, first.name))
            if unsteady := compare_in_order(first, second).mismatches:
                field = unsteady[0].piece.field
                raise _Unknown(NOT_REPEATING.format(side=side, field=field, loader=first.name))
        judgement = values.judge_values(looked[0], looked[1], compared)
        if judgement.sameness == "different":
            return judgement
        if plans["A"].orders and (message := self._other_choice(a, b)):
            return self._different(message, compared.samples)
        if plans["A"].with_one_worker:
            shared_out = self._record(dict.fromkeys(SIDES, self._in_one_state))
            if message := size_difference(*shared_out) or pools.describe_repeats(*shared_out):
                return self._different(message, compared.samples)
        return self._same(judgement, compared)

    def _judge_in_any_order(self, plan: Plan, compared: BatchComparison) -> Judgement:
        self._check.tell("Matching their samples in any order...")
        reason = REDRAWN if plan.is_aligned else REORDERED
        whole_epoch = replace(plan, samples=math.inf, epochs=1)
        for reach in (plan, whole_epoch):
            plans = {
                side: replace(reach, loader=own.name if reach is whole_epoch else None)
                for side, own in zip(SIDES, (self._a, self._b), strict=True)
            }
            a, b = self._record(plans)
            if message := size_difference(a, b) or pools.describe_repeats(a, b):
                return self._different(message, compare_in_order(a, b).samples)
            if samples := pools.count_matched(a, b):
                is_past = compared.has_a_second_epoch and not compared.mismatches
                is_past |= len(pools.whole_epochs(a, b)) > 1
                compared = replace(compared, has_a_second_epoch=is_past)
                return self._same(Judgement("equivalent", samples, reason), compared)
            if a.has_a_whole_epoch and b.has_a_whole_epoch:
                break
        return self._judge_unmatched(plans, a, b)

    def _judge_unmatched(
        self, plans: dict[Side, Plan], a: LoaderRecording, b: LoaderRecording
    ) -> Judgement:
        """Judge unmatched samples by the fields that no random draw or other sample affects."""
        fixed = self._fixed_fields(a, plans["A"])
        if (compared := pools.compare_paired(a, b, fixed)).mismatches:
            return values.judge_values(a, b, compared)
        if not (a.has_a_whole_epoch and b.has_a_whole_epoch):
            why = "cannot be matched short of a whole epoch, which takes too long"
        elif fixed and not pools.count_matched(a, b, fixed):
            message = f"Over a whole epoch, B has other values of {', '.join(sorted(fixed))}."
            return self._different(message, compare_in_order(a, b).samples)
        else:
            why = "depend on random draws or on their batch, so they cannot be matched"
        raise _Unknown(UNMATCHED.format(loader=a.name, why=why))

    def _fixed_fields(self, a: LoaderRecording, plan: Plan) -> set[str]:
        reseeded = self._check.record("A", replace(plan, seed=plan.seed + 1), a.name)
        return pools.invariant_fields(a, reseeded)

    def _record(self, plans: dict[Side, Plan]) -> tuple[LoaderRecording, LoaderRecording]:
        record = self._check.record
        return record("A", plans["A"], self._a.name), record("B", plans["B"], self._b.name)

    def _same(self, judgement: Judgement, compared: BatchComparison) -> Judgement:
        if piece := compared.opaque:
            raise _Unknown(OPAQUE.format(field=piece.field, loader=self._a.name, type=piece.type))
        if judgement.sameness != "identical" and (message := pools.lost_variety(self._a, self._b)):
            return self._different(message, compared.samples)
        return replace(judgement, has_a_second_epoch=compared.has_a_second_epoch)

    def _different(self, message: str, samples: int) -> Judgement:
        return Judgement("different", samples, difference=overall_difference(self._a.name, message))


def _samples(recorded: LoaderRecording, rank: int) -> int:
    return sum(spot.batch.samples for spot in recorded.spots() if spot.rank == rank)


def _are_indexed_alike(a: LoaderRecording, b: LoaderRecording) -> bool:
    are_maps = not (a.facts["is_stream"] or b.facts["is_stream"])
    same_length = a.facts["dataset_length"] == b.facts["dataset_length"]
    return are_maps and same_length and bool(_order_of(a) and _order_of(b))


def _order_of(recorded: LoaderRecording) -> dict[str, list[Indices]]:
    """Return each rank's recorded indices of the first epoch, or {} unless they are integers."""
    orders = {
        str(rank): recording.epochs[0].indices for rank, recording in recorded.recordings.items()
    }
    if not all(order and None not in order for order in orders.values()):
        return {}
    return {rank: known(order) for rank, order in orders.items()}


def _has_same_order(a: LoaderRecording, b: LoaderRecording) -> bool:
    ours, theirs = _order_of(a), _order_of(b)
    return all(x == y for rank in ours for x, y in zip(ours[rank], theirs[rank], strict=False))
