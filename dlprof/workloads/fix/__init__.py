"""`dlprof fix`: starts a script once, watches it, and tries fixes in its own training loop."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dlprof.analysis import proof
from dlprof.analysis.derived import about_training
from dlprof.analysis.loss import time_lost
from dlprof.analysis.pairs import MARGIN
from dlprof.analysis.views import View, views
from dlprof.config.sections import Measure
from dlprof.fixes import plan
from dlprof.fixes.base import WatchedProfile
from dlprof.records import Record, known, schema
from dlprof.records.run import Run
from dlprof.supervisor.trial import Outcome, Policy
from dlprof.wire.questions import ListedLoader
from dlprof.workloads.fix import remedy
from dlprof.workloads.fix.remedy import UsageCommands
from dlprof.workloads.fix.script import (
    OutOfTime,
    RunningScript,
    Script,
    TrialError,
    listing_question,
)
from dlprof.workloads.fix.search import LoaderSearch
from dlprof.workloads.fix.trials import LoaderTrials
from dlprof.workloads.prove.commands import Aborted, Budget, Commands, no_batches_error

WATCHING_S, WATCHED_BATCHES = 4.0, 32
# Of the budget that is left: for a loader, and for each of its search and its confirmation.
TRAINING_SHARE, OTHERS_SHARE, SEARCH_SHARE = 0.85, 0.6, 0.8
MOST_LOADERS = 3
REACHING_S = 10.0  # the most that the rest of an epoch may take, to reach the next loader
STALL_S, STALL_BATCHES = 15.0, 10
EVALUATION_STEP = 1 / 3  # of a training step, where none was seen
TOO_SHORT = "The script gave too few batches to have a rate. Let it train for longer."
MANY_NODES = (
    "This job runs on several nodes, whose ranks cannot be paused together. Run dlprof fix on one "
    "node. The plan then applies on all."
)


class FixResult(NamedTuple):
    outcome: Outcome
    records: list[Record]
    entries: list[plan.PlanEntry]  # of the plan; none unless a fix was kept


@dataclass(frozen=True)
class FixWorkload:
    """Runs `dlprof fix` with the user's options."""

    allow: str = "equivalent"
    device: str | None = None
    epochs: int = 10  # how many the real training will have
    step_time: float | None = None  # a pause that replaces the script's step

    def run(self, commands: Commands, scratch: Path, usage: UsageCommands) -> FixResult:
        policy = Policy(
            Measure(),
            ranks=None,
            drives_loaders=False,
            stop_after_s=WATCHING_S,
            wanted_batches=WATCHED_BATCHES,
        )
        with closing(RunningScript(commands, scratch, self.step_time)) as script:
            commands.tell("Watching the script...")
            try:
                attempt = Attempt(
                    self, script, script.watch(policy), commands.budget, commands.tell
                )
            except Aborted as ended:
                return FixResult(ended.outcome, [], [])
            return attempt.conclude(lambda: _try_loaders(attempt, script), usage)


def _try_loaders(attempt: "Attempt", script: RunningScript) -> None:
    """Try the training loader, and then others: in their own loops, where those come soon."""
    facts = attempt.training.loader
    if not script.pause(facts["loader"], facts["time_s"], attempt.training.batch_s or 0.0):
        kind = (facts["type"] or facts["loader"]).rpartition(".")[2]
        attempt.obstacle = f"{kind} does not make its batches through torch's DataLoader"
        return
    listed = _listed(script)
    if listed[script.training]["is_on_many_nodes"] and attempt.options.step_time is None:
        raise Aborted(Outcome("failed", MANY_NODES, is_config=True))
    loader = listed[script.training]
    while search := attempt.try_loader(loader):
        if search.is_cut_short or len(attempt.searches) == MOST_LOADERS:
            return
        listed |= _listed(script) if script.is_running else {}
        if attempt.options.step_time is None and _ends_soon(search, listed[loader["name"]]):
            script.reach_another_loader(search.trials.resuming(search.kept))
            listed |= _listed(script) if script.is_running else {}
        tried = {each.entry.name for each in attempt.searches}
        left = [each for name, each in listed.items() if name not in tried and not each["obstacle"]]
        if not left:
            return
        loader = max(left, key=lambda each: script.is_in_the_loop_of(each["name"]))


def _listed(script: Script) -> dict[str, ListedLoader]:
    by_rank: list[list[ListedLoader]] = script.ask(listing_question())
    return {each["name"]: each for listed in reversed(by_rank) for each in listed}


def _ends_soon(search: LoaderSearch, loader: ListedLoader) -> bool:
    """Return whether the script's epoch is nearly over. It is never cut short, since a script that
    took itself for finished might publish its model."""
    if loader["batches"] is None:
        return False
    left = loader["batches"] - loader["position"]
    return left * search.trials.batch_s(search.kept) <= REACHING_S


class Attempt:
    """The searches on the loaders of one watched script, and what they add up to."""

    def __init__(
        self,
        options: FixWorkload,
        script: Script,
        watched: Run,
        budget: Budget,
        tell: Callable[[str], None],
    ) -> None:
        self.options, self._script, self._budget, self._tell = options, script, budget, tell
        if not (seen := list(views(watched))):
            raise no_batches_error(watched)
        self._views = [each for each in seen if each.result["samples_per_s"]]
        if not self._views:
            raise Aborted(Outcome("failed", TOO_SHORT, is_config=True))
        judged = about_training(watched)
        self.training = next(views(judged))
        self._findings = judged.select(schema.Finding)
        self._verdict = judged.select(schema.Verdict)[0]
        tell(self._verdict["message"])
        self.searches: list[LoaderSearch] = []
        self.obstacle: str | None = None  # what rules out every fix

    @property
    def _is_fed(self) -> bool:
        return (self._verdict["headroom"] or 2) < 1 + MARGIN

    def try_loader(self, loader: ListedLoader) -> LoaderSearch | None:
        """Search one loader's fixes, and confirm them. The training loader must come first."""
        is_training, budget = not self.searches, self._budget
        if loader["obstacle"]:
            self.obstacle = loader["obstacle"]
            return None
        self.searches.append(search := self._search_of(loader, is_training))
        if is_training and self._is_fed:
            return search
        if not budget.has_time():
            raise OutOfTime
        self._tell(f"Trying fixes on {loader['name']}...")
        allowed_s = budget.left_s * (TRAINING_SHARE if is_training else OTHERS_SHARE)
        search.has_time = Budget(SEARCH_SHARE * allowed_s).has_time
        confirming = Budget(budget.left_s if is_training else allowed_s)
        try:
            search.run()
        except TrialError as problem:
            self._tell(f"  When {loader['name']} was examined, {problem}.")
            self.obstacle = self.obstacle or (str(problem) if is_training else None)
        if search.kept:
            self._tell("  Timing the kept fixes together, against the loader as written...")
            search.has_time = lambda: confirming.left_s > (1 - TRAINING_SHARE) * allowed_s
            search.confirm()
        return search

    def _search_of(self, loader: ListedLoader, is_training: bool) -> LoaderSearch:
        own = next((e for e in self._views if e.loader["loader"] == loader["name"]), None)
        view: View = own or self.training
        step_s = time_lost(view).step_s or 0.0
        if not own:
            step_s = loader["step_s"] or EVALUATION_STEP * step_s
        slowest_s = max(view.result["first_batch_s"] or 0, view.result["make_p99_s"] or 0)
        profile: WatchedProfile = {
            "findings": [each["code"] for each in self._findings],
            "epochs": self.options.epochs,
            "device": self.options.device,
        }
        patience_s = max(STALL_S, STALL_BATCHES * slowest_s)
        trials = LoaderTrials(
            self._script, loader, profile, step_s, patience_s, own.batch_s if own else None
        )
        advised = " ".join(each for finding in self._findings for each in finding["overrides"])
        wants_prefetch = is_training and "prefetch_factor" in advised
        handover = own.one(schema.Handover) if own else None
        handover_s = sum(known([handover["receive_s"], handover["pin_s"]])) if handover else 0.0
        return LoaderSearch(trials, self.options.allow, self._tell, wants_prefetch, handover_s)

    def conclude(self, try_loaders: Callable[[], object], usage: UsageCommands) -> FixResult:
        """Call `try_loaders`, and sum up what it has shown, however it ends."""
        outcome, is_out_of_time = Outcome(), False
        try:
            try_loaders()
        except Aborted as ended:
            outcome = ended.outcome
        except OutOfTime:
            is_out_of_time = True
        for search in self.searches if outcome.status == "failed" else ():
            if search.kept and not search.confirmation:
                search.drop("the script failed before it was confirmed")
        records: list[Record] = [each for search in self.searches for each in search.records]
        has_fixes = any(each.kept for each in self.searches)
        if outcome.status != "ok" and not has_fixes:
            return FixResult(outcome, records, [])
        facts = remedy.Circumstances(
            self._verdict,
            self._findings,
            self.training.loader["is_training"] and "precedes_training" not in self.training.loader,
            self._is_fed,
            self.obstacle,
            self.options.step_time,
            self._budget.seconds,
            is_out_of_time,
            usage,
        )
        if self.searches and (confirmed := self.searches[0].confirmation):
            records.append(proof.proof_record(confirmed.gain.estimate, confirmed.judgement, None))
        records.append(remedy.remedy_of(self.searches, facts) | {"starts": self._script.starts})
        # A loader without fixes is listed too, so that it is not taken for a changed one.
        return FixResult(outcome, records, [each.entry for each in self.searches if has_fixes])
