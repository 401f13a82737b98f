"""`dlprof.fix(loader)`: tries fixes on a loader in the calling process."""

import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dlprof.errors import ConfigError
from dlprof.fixes import notices, plan
from dlprof.fixes.fixed_loader import why_not_fixable
from dlprof.instrument.core.hooks import patched
from dlprof.instrument.loaders.adapters import adapter_for
from dlprof.notebook.profiling import PrintsAsReport, ProfileError, profile
from dlprof.records import schema
from dlprof.records.run import Run
from dlprof.records.writer import atomic_path
from dlprof.supervisor.trial import Outcome
from dlprof.trial.switching import tasks
from dlprof.trial.switching.loaders import ScriptLoader
from dlprof.wire.questions import Question
from dlprof.workloads.fix import WATCHING_S, Attempt, FixWorkload
from dlprof.workloads.fix.remedy import UsageCommands
from dlprof.workloads.fix.script import OutOfTime, values_of
from dlprof.workloads.prove.commands import Aborted, Budget
from dlprof.workloads.prove.sameness import LEVELS

USAGE = UsageCommands({"Train with": "loader = dlprof.apply(loader, fixes)"}, {})


@dataclass(frozen=True, repr=False)
class Fixes(PrintsAsReport, plan.Plan):
    """What `fix` has found, which `dlprof.apply` takes. It prints as a report."""

    speedup: float | None  # of the kept fixes together, if that was confirmed
    _run: Run

    def save(self, file: str | os.PathLike[str]) -> None:
        """Write the plan, for `dlprof.apply` in another process."""
        if not self.entries:
            raise ValueError("no fix was kept, so there is no plan to save")
        with atomic_path(Path(file).expanduser()) as draft:
            draft.write_text(plan.as_text(self.entries, "Written by dlprof.fix."), encoding="utf-8")


def fix(
    loader: Any,
    *,
    step_time: float = 0.0,
    allow: str = "equivalent",
    epochs: int = 10,
    budget: float = 600.0,
) -> Fixes:
    """Try fixes on a DataLoader, with a pause of `step_time` seconds for each step.

    `allow` and `epochs` are as for `dlprof fix`, and `budget` is in seconds. The loader is left as
    it is. After a KeyboardInterrupt, the fixes that were kept until then are returned.
    """
    inner = adapter_for(loader).data_loader(loader)
    if reason := why_not_fixable(loader if inner is None else inner):
        raise ConfigError(f"dlprof.fix cannot fix this loader: {reason}.")
    if allow not in LEVELS:
        raise ConfigError(f"allow: got {allow!r}, expected one of {', '.join(LEVELS)}.")
    if not (epochs >= 1 and budget > 0):
        raise ConfigError("epochs and budget must be above 0.")
    time = Budget(budget)
    own = ScriptLoader("loader", inner)
    watched = profile(inner, step_time=step_time, max_seconds=WATCHING_S)._run
    own.note_first_batch()
    options = FixWorkload(allow, None, epochs, step_time)
    with (
        patched(notices.ledger, "is_silent", True),
        tempfile.TemporaryDirectory(prefix="dlprof-") as folder,
    ):
        try:
            attempt = Attempt(options, _InThisProcess(own, Path(folder), time), watched, time, _say)
        except Aborted as ended:
            raise ProfileError(ended.outcome.error) from None
        result = attempt.conclude(lambda: attempt.try_loader(own.described()), USAGE)
    own.rewind_sampler()
    if result.outcome.status == "failed":
        raise ProfileError(result.outcome.error)
    _, *body, summary = watched.records
    run = Run(watched.directory, [watched.header | {"fixed": []}, *body, *result.records, summary])
    speedup = next((each["speedup"] for each in run.select(schema.Remedy)), None)
    return Fixes(result.entries, speedup, run)


@dataclass
class _InThisProcess:
    """Answers the search's questions directly, with no script and so no loop."""

    own: ScriptLoader
    folder: Path
    budget: Budget
    starts: int = 1
    is_protected: bool = False
    may_overrun: bool = True
    training: str = "loader"

    def is_in_the_loop_of(self, loader: str) -> bool:
        return False

    def ask(self, question: Question) -> list[Any]:
        if self.budget.left_s <= 0:
            raise OutOfTime
        if question["task"] == "list":
            return [[self.own.described()]]
        try:
            return values_of([tasks.answer(self.own, question)], self.own.name, self.training)
        except KeyboardInterrupt:
            raise Aborted(Outcome("interrupted")) from None


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
