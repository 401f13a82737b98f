"""Measures candidates, within a budget of time."""

import time
from dataclasses import replace
from typing import Any

from dlprof import units
from dlprof.analysis.diagnosis import findings
from dlprof.analysis.diagnosis.case import Case
from dlprof.analysis.diagnosis.data import duplicate_samples
from dlprof.analysis.result import trial_figures
from dlprof.analysis.tuning import Candidate, EpochShape, Observation, epoch_of, observe
from dlprof.analysis.views import View, view_of
from dlprof.config.sections import Measure
from dlprof.errors import ConfigError, first_line
from dlprof.records.run import Run
from dlprof.supervisor.run import Supervisor
from dlprof.supervisor.trial import Outcome
from dlprof.system.machine import default_start_method

# A candidate is measured for at least this long, and for this many of the first trial's batches.
BRIEF_S, ROUNDS = 1.5, 12
# It has hung after this long, or this many times the slowest batch of the first trial.
STALL_S, STALL_BATCHES = 5.0, 10


class Interrupted(Exception):
    pass


class Bench:
    """Runs a trial for each candidate, and keeps the observations in `seen`."""

    def __init__(
        self,
        supervisor: Supervisor,
        step_time: float | list[float],
        budget_s: float,
        max_memory: int | None,
        epochs: int,
    ) -> None:
        self.config, self.environment = supervisor.config, supervisor.header["environment"]
        self.max_memory, self.budget_s = max_memory, budget_s
        self.seen: list[Observation] = []
        self.headline = Outcome()  # of the first trial that ran to its end, or else the first
        self.epoch = EpochShape(0, epochs)
        self.first: View | None = None
        self._supervisor, self._step_time = supervisor, step_time
        self._deadline = time.monotonic() + budget_s
        self.trial_s = 0.0
        loader = self.config["loader"]
        self.start = Candidate(
            workers=loader["num_workers"],
            prefetch=loader.get("prefetch_factor") or 2,
            persistent=loader.get("persistent_workers"),
            pinned=loader.get("pin_memory"),
            method=self.config["mp_context"].get("method") or default_start_method(),
        )

    def has_time_for(self, trials: int) -> bool:
        return time.monotonic() + trials * self.trial_s <= self._deadline

    def try_out(
        self, candidate: Candidate, probes: bool, expected_s: float | None = None
    ) -> tuple[Observation, View | None]:
        """Measure a candidate of the search, and add its observation to `seen`."""
        observation, view = self.measure(
            "candidate" if self.seen else "start", candidate, probes, expected_s=expected_s
        )
        self.seen.append(observation)
        return observation, view

    def measure(
        self,
        label: str,
        candidate: Candidate,
        probes: bool = False,
        repeat: int = 0,
        expected_s: float | None = None,
    ) -> tuple[Observation, View | None]:
        changes, began = candidate.changes(self.start), time.monotonic()
        is_stream = bool(self.first and self.first.loader["is_stream"])  # which may need sharding
        overrides = (
            changes | self._limits() | {"measure.probes": probes or is_stream, "test_datasets": {}}
        )
        task = {"_target_": "dlprof.trial.tasks.fetch", "step_time": self._step(changes)}
        outcome = self._supervisor.trial(label, task, overrides, repeat)
        if outcome.status == "interrupted":
            raise Interrupted
        if outcome.is_config and not self.seen:
            raise ConfigError(outcome.error)
        if outcome.status == "ok":
            self.trial_s = time.monotonic() - began
        observation, view = self._judge(candidate, outcome)
        self._supervisor.write(
            {
                "kind": "candidate",
                "label": label,
                "overrides": as_overrides(changes),
                "epoch_s": observation.epoch_s,
                "expected_epoch_s": expected_s,
                "ruled_out": observation.problem,
                "first_batch_s": outcome.headline["first_batch_s"] if outcome.headline else None,
                **trial_figures(outcome.headline),
            }
        )
        return observation, view

    def _judge(self, candidate: Candidate, outcome: Outcome) -> tuple[Observation, View | None]:
        result = outcome.headline
        is_sound = outcome.status == "ok" and result and result["samples_per_s"]
        if not self.first and (is_sound or not self.seen):
            self.headline = outcome
        if not (is_sound and result):
            problem = first_line(outcome.error) or "it gave no rate"
            return Observation(candidate, problem, has_hung=outcome.status == "hung"), None
        view = view_of(Run(self._supervisor.directory, self._supervisor.records), result)
        if not self.first:
            self.first, self.epoch = view, epoch_of(view, self.epoch.count)
        observation = observe(candidate, view, self.epoch)
        memory = observation.memory_bytes or 0
        if self.max_memory and memory > self.max_memory:
            problem = (
                f"it takes {units.size(memory)}, over workload.max_memory "
                f"({units.size(self.max_memory)})"
            )
            return replace(observation, problem=problem), view
        if findings(Case.of(view), [duplicate_samples]):
            return replace(observation, problem="its workers or ranks yield the same samples"), view
        return observation, view

    def _limits(self) -> dict[str, Any]:
        """Return overrides that cut the time limits to what the first trial showed is enough."""
        if not self.first:
            return {}
        result, measure = self.first.result, Measure(**self.config["measure"])
        making_s = result["make_p99_s"] or result["wait_p99_s"] or 0
        slowest_s = making_s + (result["step_p99_s"] or 0)
        stall_s = max(STALL_S, STALL_BATCHES * slowest_s)
        limits = {
            "measure.stall_seconds": min(measure.stall_seconds, stall_s),
            "measure.startup_seconds": min(measure.startup_limit, max(60.0, 5 * self.trial_s)),
        }
        if (measure.min_seconds, measure.max_seconds) == (Measure.min_seconds, None):
            longest_s = max(2 * BRIEF_S, min(result["measured_s"] or 0, ROUNDS * slowest_s))
            limits |= {"measure.min_seconds": BRIEF_S, "measure.max_seconds": longest_s}
        return limits

    def _step(self, changes: dict[str, Any]) -> float | list[float]:
        """Return the step time for `changes`, assuming that it is proportional to batch size."""
        size = self.config["loader"].get("batch_size")
        scale = (changes.get("loader.batch_size") or size) / size if size else 1
        steps = self._step_time
        return [step * scale for step in steps] if isinstance(steps, list) else steps * scale


def as_overrides(changes: dict[str, Any]) -> list[str]:
    return [
        f"{key.replace('mp_context.method', 'mp_context')}={units.setting(value)}"
        for key, value in changes.items()
    ]
