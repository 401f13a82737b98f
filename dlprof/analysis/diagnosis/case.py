"""Defines a diagnosis rule's input, `Case`, and its output, `Finding`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from dlprof import units
from dlprof.analysis.diagnosis.account import Part, account
from dlprof.analysis.diagnosis.spots import ENTRY_METHODS, Paths, Spot, frame_of
from dlprof.analysis.loss import SHORTEST_STEP_S, TimeLost, time_lost
from dlprof.analysis.model.costs import costs_of
from dlprof.analysis.model.predict import LoaderModel
from dlprof.analysis.views import View, spell_setting, with_place
from dlprof.records import Json, measured, schema

# A fix is worth a warning once it can make the training this much faster.
WORTH_A_WARNING = 1.15
# Up to this headroom, waiting beside idle workers is only the usual cost of a hand-over.
HANDOVER_ALONE = 1.35
# Workers that are less busy than this are not what the consumer waits for.
BUSY_WORKERS = 0.65
# Batches are dealt in turn, so one worker that is this busy holds up the rest.
NEVER_IDLE = 0.9
# Samples are uneven once the slowest fifth of them take this share of the time.
UNEVEN = 0.6
LOOP_DATA_WORK = ("data_work", "freeing", "copy")
FAST_PIPELINE = "dataset.pipeline=fast"
DECODING_STAGES = ("decode", "read and decode")


@dataclass(frozen=True)
class Finding:
    """A problem that a rule found, with its evidence and its fix."""

    severity: schema.Severity
    message: str
    fix: str  # empty if none is known to help
    evidence: Json
    speedup: float | None = None  # about what the fix can give
    overrides: dict[str, Any] = field(default_factory=dict)
    explains: tuple[str, ...] = ()  # the codes that are only its symptoms
    ceiling: float | None = None  # the speed-up without all of the cost, if a fix removes only part
    precedes: tuple[str, ...] = ()  # the codes that stay listed, but after this finding
    spot: Spot | None = None  # the line to change
    part: Part | None = None  # of the account, if that is all that it reports


Rule = Callable[["Case"], Finding | list[Finding] | None]


class Case(View):
    """A view with the figures that several rules share. If an essential figure is null, reading it
    raises `Unmeasured`, and the rule abstains."""

    @classmethod
    def of(cls, view: View) -> "Case":
        return cls(view.result, view.records, view.header)

    @cached_property
    def loss(self) -> TimeLost:
        return time_lost(self)

    @property
    def waiting(self) -> float:
        return self.loss.waiting

    @property
    def has_step(self) -> bool:
        return self.loss.is_behind_a_thread or (self.loss.step_s or 0.0) >= SHORTEST_STEP_S

    @property
    def headroom(self) -> float:
        """Return the steady-state speed-up that a loader that is never late would give."""
        return 1 / (1 - self.waiting)

    @property
    def sample_s(self) -> float:
        return sum(stage["mean_s"] for stage in self.select(schema.Stage))

    @property
    def busy_share(self) -> float:
        """Return the workers' mean busy share, or 1 without workers."""
        shares = [worker["busy_share"] for worker in self.select(schema.Worker)]
        return sum(shares) / len(shares) if shares and self.workers else 1.0

    @property
    def are_workers_the_limit(self) -> bool:
        return self.busy_share >= BUSY_WORKERS or self.is_a_worker_never_idle

    @property
    def is_a_worker_never_idle(self) -> bool:
        return any(worker["busy_share"] >= NEVER_IDLE for worker in self.select(schema.Worker))

    @property
    def usual_headroom(self) -> float:
        """Return the headroom that even a healthy pipeline of this kind may leave."""
        return WORTH_A_WARNING if self.are_workers_the_limit else HANDOVER_ALONE

    @property
    def error(self) -> str:
        trial = self.one(schema.Trial)
        return (trial["error"] or "") if trial else ""

    @property
    def status(self) -> schema.Status | None:
        """Return the trial's status, or None while it is still going."""
        trial = self.one(schema.Trial)
        return trial["status"] if trial else None

    @property
    def is_probed(self) -> bool:
        return bool(self.select(schema.Effort))

    @property
    def effort(self) -> schema.Effort:
        return measured(self.one(schema.Effort))

    @property
    def handover(self) -> schema.Handover:
        return measured(self.one(schema.Handover))

    @property
    def cpu_share(self) -> float:
        """Return the CPU time of all a worker's threads, as a share of the time to make a batch."""
        return measured(self.effort["all_threads_cpu_share"])

    @property
    def queued_share(self) -> float:
        """Return the share spent waiting for a core, to correct other figures (0 off Linux)."""
        return self.effort["queued_share"] or 0.0

    @property
    def crew_cores(self) -> float:
        return measured(measured(self.one(schema.Crew))["cores"])

    @property
    def has_worker_processes(self) -> bool:
        return self.workers > 0 and self.loader["start_method"] not in (None, "threads")

    @property
    def receive_s(self) -> float:
        """Return the seconds to receive a batch, which are 0 unless another process sends it."""
        if self.has_worker_processes and self.loader["counted_by"] == "indices":
            return measured(self.handover["receive_s"])
        return self.handover["receive_s"] or 0.0

    @cached_property
    def paths(self) -> Paths:
        return Paths(self)

    @cached_property
    def account(self) -> list[Part]:
        return account(self, self.paths)

    @property
    def loop_data_lines(self) -> list[schema.Frame]:
        """Return the lines of the loop's costliest kind of data work, the costliest first."""
        own = [e for e in self.select(schema.LoopLine) if e["activity"] in LOOP_DATA_WORK]
        return [frame_of(each) for each in own if each["activity"] == own[0]["activity"]]

    @property
    def without_loop_work(self) -> float:
        """Return the speed-up from a step without its data work, which may then wait for data."""
        most = 1 / (1 - min(0.99, self.loss.in_loop))
        if not (model := self.model):
            return most
        step_s = max(0.0, model.measured.step_s - self.loss.in_loop * measured(self.batch_s))
        costs = replace(model.costs, consumer_cpu_s=model.costs.handling_s)
        return max(1.0, min(most, model.gain(costs, replace(model.measured, step_s=step_s))))

    @property
    def returning_line(self) -> Spot | None:
        """Return the line that returns from the user's collate_fn, or else from the dataset."""
        lines = [each for each in self.select(schema.TracedLine) if each["returns"]]
        last = min(
            lines, key=lambda each: each["frames"][0]["function"] in ENTRY_METHODS, default=None
        )
        return Spot(last["frames"][0]) if last else None

    def clues(self, remark: schema.Remark) -> list[schema.Clue]:
        return [each for each in self.select(schema.Clue) if each["remark"] == remark]

    @property
    def unevenness(self) -> str:
        """Return a sentence to follow a mean cost that would mislead, or an empty string."""
        share = self.effort.get("slowest_fifth_share", 0.0)
        if share < UNEVEN + self.queued_share:  # a wait for a core falls on single samples too
            return ""
        return f" That is a mean: a fifth of the samples take {units.percent(share)} of the time."

    def stage_share(self, name: str) -> float:
        return sum(s["inclusive_share"] for s in self.select(schema.Stage) if s["name"] == name)

    @cached_property
    def model(self) -> LoaderModel | None:
        costs = costs_of(self)
        return LoaderModel(costs) if costs else None

    @property
    def make_s(self) -> float:
        """Return the seconds to make a batch."""
        return self.sample_s * self.batch_size

    @property
    def free_cores(self) -> float:
        return max(1.0, self.cores - (self.cores_of_others or 0.0))

    def without(self, share: float) -> float:
        """Return the speed-up if `share` of the time to make a batch were gone."""
        if not self.workers or self.works_in_the_loop:
            return 1 / (1 - min(0.99, share) * self.waiting)
        if not self.are_workers_the_limit:
            return 1.0
        speedup = self.with_cheaper_handover(share)
        if self.is_a_worker_never_idle or not (self.batch_s and self.one(schema.Handover)):
            return speedup
        # Workers with time to spare are waited for partly to hand over, however quick they get.
        # The quickest waits show what that takes when the worker is idle.
        receive_s = self.handover["receive_s"] or 0.0
        receive_s = min(receive_s, self.result["wait_p5_s"] or receive_s)
        unready = max(0.0, self.waiting - receive_s / self.batch_s)
        return min(speedup, 1 / (1 - unready))

    def at_best(self, share: float) -> float:
        """Return `without(share)`, capped by the next limit, such as the hand-over or the cores."""
        speedup = self.without(share)
        if self.workers and (model := self.model):
            speedup = min(speedup, model.gain(model.costs.without(min(0.99, share))))
        return min(speedup, self.headroom)

    def with_cheaper_handover(self, share: float) -> float:
        """Return the speed-up without a cost that the loop feels, however idle the workers are."""
        if not self.workers:
            return self.without(share)
        return min(self.headroom, 1 / (1 - min(0.99, share)))

    @property
    def freeing(self) -> float:
        """Return the share of the time that the loop takes to free its batches."""
        lines = (each for each in self.select(schema.LoopLine) if each["activity"] == "freeing")
        return min(self.loss.in_loop, sum(each["mean_s"] for each in lines) / (self.batch_s or 1))

    def slowdown(
        self,
        speedup: float,
        message: str,
        fix: str,
        evidence: Json,
        shrinks_batches: bool = False,
        **rest: Any,
    ) -> Finding:
        """Build a finding about speed. Without a step nothing is known to wait, so it is `info`."""
        speedup = max(1.0, min(speedup, self.headroom))
        if shrinks_batches and self.freeing:
            speedup = 1 / max(0.01, 1 / speedup - self.freeing)
            if self.freeing > self.loss.in_loop / 2:
                rest["explains"] += ("work_in_loop",)
        is_costly = self.has_step and speedup >= WORTH_A_WARNING
        return Finding("warning" if is_costly else "info", message, fix, evidence, speedup, **rest)

    def is_settable(self, key: str) -> bool:
        section, _, name = key.partition(".")
        return not self.origin.is_real_training and name in self.config(section)

    @property
    def fast_pipeline(self) -> dict[str, Any]:
        """Return the override that turns on the dataset's fast pipeline, if it has one unused."""
        is_offered = self.is_settable("dataset.pipeline")
        is_unused = is_offered and self.config("dataset")["pipeline"] == "standard"
        return {"dataset.pipeline": "fast"} if is_unused else {}

    def typed(self, **arguments: Any) -> str:
        """Spell loader settings as overrides, or as the user writes them if there is no config."""
        settings = (
            f"loader.{name}={units.setting(value)}"
            if self.is_settable(f"loader.{name}")
            else spell_setting(self.loader, name, value)
            for name, value in arguments.items()
        )
        return with_place(self.loader, " ".join(settings))

    def overrides(self, **arguments: Any) -> dict[str, Any]:
        """Return the overrides that `dlprof rerun` takes, which for a watched DataLoader is any."""
        keys = {f"loader.{name}": value for name, value in arguments.items()}
        if self.origin.is_real_training:
            return keys if self.loader.get("is_a_dataloader", True) else {}
        return {key: value for key, value in keys.items() if self.is_settable(key)}


def line_text(line: schema.HotLine) -> str:
    """Return a hot line's function, source and callee as one string, to match patterns against."""
    return f"{line['function']} {line['source']} {line['calls'] or ''}"
