"""`dlprof prove`: whether one command trains faster than another, and on the same data."""

from dataclasses import dataclass
from typing import NamedTuple

from dlprof import units
from dlprof.analysis import proof
from dlprof.analysis.pairs import SpeedupEstimate
from dlprof.analysis.sameness.recorded import Example, Judgement
from dlprof.records import schema
from dlprof.supervisor.trial import Outcome
from dlprof.wire.recordings import Plan
from dlprof.workloads.prove.commands import Aborted, Commands
from dlprof.workloads.prove.sameness import SIDES, SamenessCheck
from dlprof.workloads.prove.speed import SpeedComparison, measuring_time_s

# Unless a number is asked for, so many samples are compared, or as many as come in this time.
SAMPLES, RECORDING_S, RECORDING_SHARE = 2000, 10.0, 1 / 40  # the last, of the budget
FOR_EVER_S = 1e9
# A first epoch that takes no longer than this is run to its end, so that the second is compared.
SECOND_EPOCH_S, SECOND_EPOCH_SHARE = 20.0, 1 / 20


class ProofResult(NamedTuple):
    outcome: Outcome
    proof: schema.Proof | None = None
    example: Example | None = None


@dataclass(frozen=True)
class Prove:
    """Runs `dlprof prove` with the user's options."""

    stop_after_s: float | None = None
    skip: int = 0
    samples: int | None = None
    loader: str | None = None
    tolerance: float | None = None  # the slowdown at which a gate fails

    def run(self, commands: Commands) -> ProofResult:
        """Compare the data, and then the speed. The untimed runs warm the caches for both."""
        budget = commands.budget
        try:
            commands.tell("Recording batches: A, A again, and B...")
            check = SamenessCheck(commands, self._plan(budget.seconds))
            judgement = check.judgement()
        except Aborted as ended:
            return ProofResult(ended.outcome)
        commands.tell(f"Data: {judgement.sameness}. Timing A and B in turns...")
        training = {side: check.seeded[side].training for side in SIDES}
        start_up_s = max(each.facts["time_s"] for each in training.values())
        comparison = SpeedComparison(
            commands,
            {side: each.name for side, each in training.items()},
            self.stop_after_s or measuring_time_s(start_up_s),
            self.skip,
        )
        answer, outcome = None, Outcome()
        try:
            for answer in comparison.answers(self.tolerance):
                spent = f"{round(budget.spent_s)} of {round(budget.seconds)} s"
                commands.tell(f"  pair {answer.pairs}, {spent}: {_describe_progress(answer)}")
        except Aborted as ended:
            outcome = ended.outcome
        return ProofResult(
            outcome, _record(answer, judgement, check, comparison, commands), judgement.example
        )

    def _plan(self, budget_s: float) -> Plan:
        seconds = FOR_EVER_S if self.samples else max(RECORDING_S, RECORDING_SHARE * budget_s)
        reach_s = max(SECOND_EPOCH_S, SECOND_EPOCH_SHARE * budget_s)
        return Plan(self.samples or SAMPLES, seconds, loader=self.loader, second_epoch_s=reach_s)


def _describe_progress(answer: SpeedupEstimate) -> str:
    bounds = f" ({units.span(answer.interval, units.ratio)})" if answer.interval else ""
    return f"B has {units.ratio(answer.speedup)} times A's speed{bounds}"


def _record(
    answer: SpeedupEstimate | None,
    judgement: Judgement,
    check: SamenessCheck,
    comparison: SpeedComparison,
    commands: Commands,
) -> schema.Proof:
    seen = [name for side in SIDES for name in check.seeded[side].loaders]
    remarks = list(proof.remarks_on_data(check.loaders(), seen))
    if answer is None:
        return proof.proof_record(None, judgement, None) | {"remarks": remarks}
    needed_s = commands.budget.spent_s + (answer.pairs_needed() - answer.pairs) * comparison.pair_s
    record = proof.proof_record(
        answer, judgement, needed_s if answer.outcome == "undecided" else None
    )
    views = [comparison.views[side][: answer.pairs] for side in SIDES]
    return record | {
        "figures": list(proof.figures(answer, *views)),
        "remarks": [*remarks, *proof.remarks_on_speed(answer, *views)],
    }
