"""Runs the two commands of a proof, watched and cut short."""

import itertools
import json
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from dlprof.analysis.sameness.recorded import LoaderRecording
from dlprof.config.trackers import TRACKERS_OFF
from dlprof.records import schema
from dlprof.records.run import Run, summary_of
from dlprof.sandbox import Protection
from dlprof.supervisor.nodes.launched import LaunchedNode
from dlprof.supervisor.processes import interrupts
from dlprof.supervisor.processes.awake import Clock
from dlprof.supervisor.resources.core_speed import CoreSpeed
from dlprof.supervisor.run import Supervisor
from dlprof.supervisor.trial import Outcome, Policy
from dlprof.wire.recordings import FULL_FILE, Plan, read_recordings
from dlprof.workloads.paired import Side

# A command has hung if it is idle for the whole budget, or for this long if that is more.
PATIENCE_S = 120.0
OWN_PYTHONPATH = "If the command sets PYTHONPATH, add to it: PYTHONPATH=$PYTHONPATH:DIR"

Launched = TypeVar("Launched", bound=LaunchedNode)


class Aborted(Exception):
    """Raised when a proof or a search for fixes cannot go on. It carries the outcome."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


@dataclass(frozen=True)
class Recording:
    loaders: dict[str, LoaderRecording]  # the training loader first

    @property
    def training(self) -> LoaderRecording:
        return next(iter(self.loaders.values()))


class Budget:
    """A time that runs from the moment that it is set."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self._began = seconds, time.monotonic()

    @property
    def spent_s(self) -> float:
        return time.monotonic() - self._began

    @property
    def left_s(self) -> float:
        return self.seconds - self.spent_s

    def has_time(self) -> bool:
        return self.left_s > 0


class Commands:
    """Starts, watches, times or records command A or B."""

    def __init__(
        self,
        supervisor: Supervisor,
        lines: dict[Side, str],
        fetch: str | None,
        budget_s: float,
        scratch: Path,
        tell: Callable[[str], None],
    ) -> None:
        self.supervisor, self.tell = supervisor, tell
        self.budget = Budget(budget_s)
        self._lines, self._fetch, self._scratch = lines, fetch, scratch
        self.protection = Protection.of(supervisor.config).also_writable(scratch)
        self.patience_s = max(PATIENCE_S, budget_s)
        self._recordings = itertools.count()

    def start(
        self,
        side: Side,
        variables: dict[str, str],
        kind: type[Launched],
        recording: Path | None = None,
    ) -> Launched:
        if interrupts.is_pending():
            raise Aborted(Outcome("interrupted"))
        line, variables = self._lines[side], TRACKERS_OFF | variables
        return kind(
            line, variables, self.protection, Clock(), self._fetch, self.patience_s, recording
        )

    def watch(self, node: LaunchedNode, policy: Policy) -> Run:
        """Follow a command that has been started, and return its records with a summary added."""
        run, outcome = self._follow(node, "watch", 0, policy)
        if outcome.status != "ok":
            raise Aborted(outcome)
        return Run(run.directory, [*run.records, summary_of(outcome.headline, outcome.status)])

    def time(self, side: Side, pair: int, policy: Policy) -> tuple[Run, CoreSpeed]:
        """Time one side, with a limit since the script may never return to the awaited loader."""
        limit_s = self.patience_s + policy.measure.min_seconds
        return self._run(side, side, pair, replace(policy, stop_after_s=limit_s), {}, None)

    def record(self, side: Side, plan: Plan) -> Recording:
        folder = self._scratch / str(next(self._recordings))
        folder.mkdir()
        replace(plan, patience_s=self.patience_s).write(folder)
        policy = Policy(ranks=None, drives_loaders=False, samples_lines=False)
        variables = {"PYTHONHASHSEED": str(plan.seed)}
        run, _ = self._run(side, f"{side}, recorded", 0, policy, variables, folder)
        facts = {each["loader"]: each for each in reversed(run.select(schema.Loader))}
        loaders = {
            name: LoaderRecording(name, facts[name], recordings, folder)
            for name, recordings in read_recordings(folder).items()
            if name in facts
        }
        training = self._training_loader(side, plan, loaders, run)
        return Recording({training: loaders[training]} | loaders)

    def _training_loader(
        self, side: Side, plan: Plan, loaders: dict[str, LoaderRecording], run: Run
    ) -> str:
        if not loaders:
            raise no_batches_error(run, f"{side}: ")
        if plan.loader and plan.loader not in loaders:
            error = f"--loader: {side} iterated no {plan.loader}, but only {', '.join(loaders)}."
            raise Aborted(Outcome("failed", error, is_config=True))
        full = next(iter(loaders.values())).folder / FULL_FILE
        if full.exists() and (name := json.loads(full.read_text() or "null")) in loaders:
            return str(name)

        def importance(name: str) -> tuple[bool, int]:
            return loaders[name].facts["is_training"], len(list(loaders[name].spots()))

        return plan.loader or max(loaders, key=importance)

    def _run(
        self,
        side: Side,
        label: str,
        pair: int,
        policy: Policy,
        variables: dict[str, str],
        recording: Path | None,
    ) -> tuple[Run, CoreSpeed]:
        node = self.start(side, variables, LaunchedNode, recording)
        run, outcome = self._follow(node, label, pair, policy)
        if outcome.status != "ok":
            line = self._lines[side]
            error = outcome.error and f"{side} ({line}) did not run through. {outcome.error}"
            raise Aborted(Outcome(outcome.status, error))
        return run, node.core_speed

    def _follow(
        self, node: LaunchedNode, label: str, pair: int, policy: Policy
    ) -> tuple[Run, Outcome]:
        """The returned `Run` has only the header and this command's own records."""
        supervisor, earlier = self.supervisor, len(self.supervisor.records)
        outcome = supervisor.follow(label, [node], policy, node.clock, pair)
        own = supervisor.records[earlier:]
        return Run(supervisor.directory, [supervisor.header, *own]), outcome


def no_batches_error(run: Run, prefix: str = "") -> Aborted:
    notes = " ".join(note["message"] for note in run.select(schema.Note, loader=None))
    error = f"{prefix}{notes or 'No batch was seen.'} {OWN_PYTHONPATH}."
    return Aborted(Outcome("failed", error, is_config=True))
