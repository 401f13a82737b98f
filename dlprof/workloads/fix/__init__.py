"""`dlprof fix`: watches a script, tries fixes on its loaders, and confirms them."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from dlprof.analysis.derived import derive
from dlprof.analysis.loss import time_lost
from dlprof.analysis.model.costs import costs_of
from dlprof.analysis.pairs import MARGIN
from dlprof.analysis.views import View, views
from dlprof.config.script import borrowed_dataset_config, why_not_borrowed
from dlprof.config.sections import Measure
from dlprof.fixes import plan
from dlprof.fixes.base import WatchedProfile
from dlprof.records import schema, select
from dlprof.supervisor.trial import Outcome, Policy
from dlprof.wire.lab import ListedLoader
from dlprof.wire.recordings import Plan
from dlprof.workloads.fix import remedy
from dlprof.workloads.fix.lab import Lab, LabError
from dlprof.workloads.fix.remedy import UsageCommands
from dlprof.workloads.fix.search import LoaderSearch, allowed_sameness
from dlprof.workloads.fix.trials import LoaderTrials, Step, cache_variables
from dlprof.workloads.prove import ProofResult, ProofSettings, Prove
from dlprof.workloads.prove.commands import (
    PATIENCE_S,
    Aborted,
    Commands,
    no_batches_error,
)

# The script is watched for the first of these, and again for the next while it has no rate.
WATCHING_S = (4.0, 16.0, 64.0)
# With fewer batches than this, the first ones outweigh the rest, so a second watch is needed.
FEWEST_BATCHES = 32
# Shares of the budget for the search on the training loader, and on each other loader.
TRAINING_SHARE, OTHERS_SHARE = 0.4, 0.1
MOST_LOADERS = 3
SAMPLES, RECORDING_S, NARROWING_SHARE = 512, 2.0, 0.3
TIMED_S, TIMED_BATCHES = 5.0, 8  # the most that a run waits for a steady rate
FIRST_EPOCH_PAIRS = 6
STALL_S, STALL_BATCHES = 15.0, 10
MANY_THREADS = 1.1  # cores that a step keeps busy
EVALUATION_STEP = 1 / 3  # of a training step, where none was seen


@dataclass(frozen=True)
class FixWorkload:
    """Runs `dlprof fix` with the user's options."""

    allow: str = "equivalent"
    device: str | None = None
    epochs: int = 10  # how many the real training will have

    def run(
        self, commands: Commands, scratch: Path, usage: UsageCommands
    ) -> tuple[Outcome, str | None]:
        """Find and confirm fixes. Return the outcome, and the plan's text if any fix was kept."""
        attempt, outcome = _Attempt(self, commands, scratch, usage), Outcome()
        found: schema.Remedy | None = None
        try:
            found = attempt.remedy()
        except Aborted as ended:
            outcome = ended.outcome
            if attempt.entries:
                found = remedy.unconfirmed("dlprof ended before it had confirmed them", usage)
        for record in (each for search in attempt.searches for each in search.records):
            commands.supervisor.write(record)
        for conclusion in (attempt.proof, found):
            if conclusion:
                commands.supervisor.write(conclusion)
        if not (found and attempt.entries):
            return outcome, None
        comment = f"Written by dlprof fix. Use: dlprof apply {plan.FILE} SCRIPT\n{found['message']}"
        return outcome, plan.as_text(attempt.entries, comment)


class _Attempt:
    def __init__(
        self, options: FixWorkload, commands: Commands, scratch: Path, usage: UsageCommands
    ) -> None:
        self._options, self._commands, self._scratch, self._usage = (
            options,
            commands,
            scratch,
            usage,
        )
        self._findings: list[schema.Finding] = []
        self.searches: list[LoaderSearch] = []
        self.proof: schema.Proof | None = None

    @property
    def entries(self) -> list[plan.PlanEntry]:
        """Return the plan's entries, if any has a fix.

        A loader without fixes is listed too, so that it is not taken for a changed one.
        """
        entries = [search.entry for search in self.searches]
        return entries if any(each.fixes for each in entries) else []

    def remedy(self) -> schema.Remedy:
        watched, verdict = self._watch()
        self._commands.tell(verdict["message"])
        headroom = verdict["headroom"]
        is_fed = bool(headroom and headroom < 1 + MARGIN)
        training = next((each for each in watched if each.loader["is_training"]), watched[0])
        reason = why_not_borrowed(training.loader) or self._search(training, watched, is_fed)
        if is_fed and not self.entries:
            return remedy.nothing_to_gain(verdict)
        if reason:
            return self._by_hand(f"No fix fits: {reason}")
        if not self.entries:
            tried = [each for search in self.searches for each in search.records]
            kind = "safe " if any("risk" in each for each in tried) else ""
            kind = "allowed " if any(each["is_offered"] for each in tried) else kind
            return self._by_hand(f"No {kind}fix makes it faster.")
        return self._confirm(training)

    def _watch(self) -> tuple[list[View], schema.Verdict]:
        for seconds in WATCHING_S:
            self._commands.tell("Watching the script...")
            policy = Policy(Measure(), ranks=None, drives_loaders=False, stop_after_s=seconds)
            run = self._commands.watch("A", policy)
            if not (watched := list(views(run))):
                raise no_batches_error(run)
            is_cut_short = watched[0].result["stop_reason"] == "stop_after"
            rated = [each for each in watched if each.result["samples_per_s"]]
            fewest = FEWEST_BATCHES if seconds == WATCHING_S[0] else 0
            has_enough = (e.loader["is_training"] and e.result["batches"] >= fewest for e in rated)
            if not is_cut_short or any(has_enough):
                break
        if not rated:
            error = "The script gave too few batches to have a rate. Let it train for longer."
            raise Aborted(Outcome("failed", error, is_config=True))
        derived = derive(run, predicts=False)
        self._findings = select(derived, schema.Finding)
        return rated, select(derived, schema.Verdict)[0]

    def _search(self, training: View, watched: list[View], is_fed: bool) -> str | None:
        """Try fixes on each loader. Return what rules out all fixes, or None.

        If `is_fed`, training does not wait and its loader is skipped, but evaluation may wait.
        """
        commands, facts = self._commands, training.loader
        dataset = borrowed_dataset_config(facts, str(Path.cwd()))
        slowest_s = facts["time_s"] + (training.result["first_batch_s"] or 0)
        commands.patience_s = max(PATIENCE_S, STALL_BATCHES * slowest_s)
        with closing(
            Lab(dataset, training.result["ranks"] > 1, self._scratch / "lab", commands)
        ) as held:
            for nth, loader in enumerate(held.loaders()[:MOST_LOADERS]):
                problem = loader["obstacle"]
                if not problem:
                    self.searches.append(self._search_of(held, loader, training, watched))
                    if is_fed and not nth:
                        continue
                    commands.tell(f"Trying fixes on {loader['name']}...")
                    try:
                        self.searches[-1].run()
                    except LabError as error:
                        problem = f"when {loader['name']} was run apart from the script, {error}"
                if problem and not nth:
                    return f"{problem}."
        return None

    def _search_of(
        self, held: Lab, loader: ListedLoader, training: View, watched: list[View]
    ) -> LoaderSearch:
        commands = self._commands
        own = next((each for each in watched if each.loader["loader"] == loader["name"]), None)
        view = own or training
        step = _step_of(view, 1 if own else EVALUATION_STEP)
        slowest_s = max(view.result["first_batch_s"] or 0, view.result["make_p99_s"] or 0)
        trials = LoaderTrials(
            held, loader, step, max(STALL_S, STALL_BATCHES * slowest_s) + step.seconds
        )
        end_s = commands.spent_s + commands.budget_s * (
            OTHERS_SHARE if self.searches else TRAINING_SHARE
        )
        profile: WatchedProfile = {
            "findings": [each["code"] for each in self._findings],
            "hot_lines": own.select(schema.HotLine) if own else [],
            "traced_lines": own.select(schema.TracedLine) if own else [],
            "epochs": self._options.epochs,
            "device": self._options.device,
        }
        allow, has_time = self._options.allow, lambda: commands.spent_s < end_s
        return LoaderSearch(trials, view, profile, allow, has_time, commands.tell)

    def _confirm(self, training: View) -> schema.Remedy:
        """Prove the kept fixes on the whole script, and drop those that fail there.

        If the data changes, the fixes that move samples to other workers are dropped first.
        """
        proven = self._prove(training)
        if reason := self._heed_the_guards():
            why = f"No fix is kept: {reason}."
            return self._confirm(training) if self.entries else self._by_hand(why)
        if doubt := self._doubt(proven):
            had_suspects = any(fix.moves_samples for e in self.entries for fix in e.fixes)
            for search in self.searches:
                search.drop([f for f in search.kept if f.moves_samples or not had_suspects], doubt)
            if self.entries and (doubt := self._doubt(proven := self._prove(training))):
                self._drop_all(doubt)
            if not self.entries:
                return self._by_hand(f"No fix is kept: {doubt}")
        assert proven.proof
        proof = proven.proof
        if proven.outcome.status != "ok":
            raise Aborted(proven.outcome)
        own = self.searches[0]
        if not own.kept:
            return self._elsewhere()
        gain = own.over_the_run(proof["speedup"]) if proof["speedup"] else 0
        least = own.over_the_run(proof["speedup_ci95"][0]) if proof["speedup_ci95"] else 0
        if own.cache and gain > 1 + MARGIN and least > 1:
            return remedy.with_a_cache(proof, gain, self._options.epochs, self._usage)
        if proof["outcome"] == "faster":
            return remedy.confirmed(proof, self._usage)
        saves_memory = any(fix.saves_memory for fix in own.kept)
        is_likely = (proof["outcome"] == "undecided" or bool(own.cache)) and gain > 1
        if is_likely or (saves_memory and proof["outcome"] != "slower"):
            speed = "too few runs were timed to show a gain" if is_likely else "it is no faster"
            why = f"on the script, the batches are {proof['sameness']}, but {speed}"
            return remedy.unconfirmed(why, self._usage)
        why = "the script itself was no faster with them"
        if proof["outcome"] == "undecided":
            why = "the budget ran out before the script itself showed a gain. Raise --budget"
        if own.caches and own.kept != own.caches:
            own.drop(own.caches, "on the script itself, filling it cost more than it saves")
            return self._confirm(training)
        own.drop(own.kept, why)
        return self._elsewhere() if self.entries else self._by_hand(f"No fix is kept: {why}.")

    def _heed_the_guards(self) -> str | None:
        """Drop the fixes that the guards dropped while the script ran, and return why."""
        why = None
        for name, fixes, reason in plan.take_drops(self._scratch / "drops"):
            for search in (each for each in self.searches if each.entry.name == name):
                if dropped := [fix for fix in search.kept if fix.name in fixes]:
                    search.drop(dropped, why := f"on the script itself, {reason}")
        return why

    def _elsewhere(self) -> schema.Remedy:
        names = " and ".join(each.name for each in self.entries if each.fixes)
        return remedy.other_loaders_only(names, self._usage)

    def _prove(self, training: View) -> ProofResult:
        commands = self._commands
        commands.tell("Confirming on the script: A is as written, and B has the fixes.")
        commands.variables["B"] = plan.as_variables(self.entries)
        commands.variables["B"] |= cache_variables(self._scratch / "cache", refills=True)
        commands.variables["B"][plan.DROPS_VARIABLE] = str(self._scratch / "drops")
        terms = ProofSettings(
            Plan(SAMPLES, RECORDING_S, loader=training.loader["loader"]),
            NARROWING_SHARE * commands.budget_s,
            max(TIMED_S, TIMED_BATCHES * (training.batch_s or 0)),
            allowed_sameness(self._options.allow) if self.searches[0].kept else (),
            FIRST_EPOCH_PAIRS if self.searches[0].cache else None,
        )
        proven = Prove().run(commands, terms)
        self.proof = proven.proof
        if proven.outcome.status == "interrupted" and not proven.proof:
            raise Aborted(proven.outcome)
        return proven

    def _doubt(self, proven: ProofResult) -> str | None:
        if proven.outcome.status in ("failed", "hung") or not proven.proof:
            return f"on the script itself, {proven.outcome.error}"
        proof = proven.proof
        if proof["sameness"] in allowed_sameness(self._options.allow):
            return None
        why = proof["difference"]["message"] if proof["difference"] else proof["reason"]
        return f"on the script itself, the batches were {proof['sameness']}. {why}"

    def _drop_all(self, reason: str) -> None:
        for search in self.searches:
            search.drop(search.kept, reason)

    def _by_hand(self, why: str) -> schema.Remedy:
        return remedy.by_hand(why, self._findings, self._usage)


def _step_of(view: View, share: float) -> Step:
    seconds, costs = time_lost(view).step_s or 0.0, costs_of(view)
    busy_s = max(0.0, costs.consumer_cpu_s - costs.handling_s) if costs else 0.0
    if busy_s > MANY_THREADS * seconds:  # a model on the CPU, which the workers were slowing
        seconds = min(seconds, busy_s / min(view.cores, view.loader["torch_threads"]))
    return Step(share * seconds, share * min(seconds, busy_s))
