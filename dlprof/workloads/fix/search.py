"""Tries fixes on one loader, each on top of those kept before it. No fix is named here."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from dlprof import units
from dlprof.analysis.pairs import MARGIN, SpeedupEstimate
from dlprof.analysis.sameness.recorded import Judgement
from dlprof.fixes import FIXES, options_of, parse_fixes, prerequisite
from dlprof.fixes.base import Candidate, Fix, Phase
from dlprof.fixes.plan import PlanEntry
from dlprof.records import schema
from dlprof.workloads.fix.script import DroppedByGuards, OutOfTime, TrialError
from dlprof.workloads.fix.trials import Epoch, Gain, LoaderTrials, Timing
from dlprof.workloads.fix.tuning import DEEPER, WorkerSetting, best_workers
from dlprof.workloads.prove.commands import Aborted
from dlprof.workloads.prove.sameness import LEVELS

# A fix for memory is kept if the workers hold this much less, and it costs under MARGIN.
SAVED_SHARE, SAVED_BYTES = 0.2, 16 << 20
# A fix is not timed in the loop if, even without a step, a batch takes this many times as long.
HOPELESS, SCREENINGS = 1.2, 2
MOST_PAIRS, CLEAR_GAIN, CLEAR_LOSS = 10, 1.1, 1.5
# The kept fixes are timed together until their gain is this exact. After CONFIRMING_S, ever
# less will do.
CONFIRMING_PAIRS, EXACT_ENOUGH, CONFIRMING_S = range(4, 17), 0.04, 12.0
# With many workers, the one thread that receives and pins their batches can be the limit.
HANDING_OVER = 0.2  # of a batch's time
NO_TIME = "not tried: the budget ran out"


def allowed_sameness(allow: str) -> tuple[str, ...]:
    return LEVELS[: LEVELS.index(allow) + 1]


def is_faster(estimate: SpeedupEstimate) -> bool:
    return bool(estimate.interval and estimate.interval[0] > 1 and estimate.speedup > 1 + MARGIN)


def is_open(estimate: SpeedupEstimate) -> bool:
    """Return whether more pairs could change the answer on one fix."""
    if estimate.interval is None or estimate.standard_error is None:
        return estimate.speedup > 1 / CLEAR_LOSS
    if is_faster(estimate):
        return estimate.pairs == 2 and estimate.interval[0] < CLEAR_GAIN
    hoped = estimate.speedup * math.exp(estimate.standard_error)
    return estimate.pairs < MOST_PAIRS and hoped > 1 + MARGIN


class Confirmation(NamedTuple):
    """How a loader with all its kept fixes does against the loader as written."""

    gain: Gain
    judgement: Judgement


@dataclass
class LoaderSearch:
    """Tries each candidate on one loader, and keeps those that pay and preserve its data."""

    trials: LoaderTrials
    allow: str
    tell: Callable[[str], None]
    wants_prefetch: bool = False  # watching has found its queue too short
    handover_s: float = 0.0  # that the main process takes to receive and pin a batch
    has_time: Callable[[], bool] = lambda: True
    kept: list[Fix] = field(default_factory=list)
    records: list[schema.Fix] = field(default_factory=list)
    risk: str | None = None  # why changing the workers can only be advice
    tentative: SpeedupEstimate | None = None  # of the kept fixes together, so far
    confirmation: Confirmation | None = None
    _spoils_forks: bool = False

    @property
    def entry(self) -> PlanEntry:
        return PlanEntry(self.trials.loader["name"], self.kept, self.trials.loader["fingerprint"])

    @property
    def own_workers(self) -> int:
        return self.trials.loader["num_workers"]

    @property
    def is_stream(self) -> bool:
        return self.trials.loader["is_stream"]

    @property
    def restarts_often(self) -> bool:
        if self.trials.is_persistent(self.kept) or not (self._workers and self.has_time()):
            return False
        latest = self.trials.latest(self.kept, self._last_epoch(self.kept))
        return latest.start_s > MARGIN * latest.batch_s

    @property
    def is_cut_short(self) -> bool:
        return any(each["reason"] == NO_TIME for each in self.records)

    @property
    def _workers(self) -> int:
        return self.trials.workers(self.kept)

    @property
    def _cores(self) -> int:
        return int(self.trials.loader["fingerprint"]["cores"])

    @staticmethod
    def _last_epoch(fixes: list[Fix]) -> Epoch:
        return "later" if any(fix.warms_up for fix in fixes) else "first"

    def tune(self, make: Callable[[int, int | None], Fix]) -> Fix | None:
        def timing(setting: WorkerSetting) -> Timing | None:
            is_as_kept = setting == WorkerSetting(self._workers)
            fixes = self.kept if is_as_kept else _combined(self.kept, [make(*setting)])
            is_risky = not is_as_kept and bool(self.risk or not setting.workers)
            if not self.has_time() or (is_risky and not self.trials.script.is_protected):
                return None
            if (self.risk or self._spoils_forks) and self.own_workers and not setting.workers:
                return None  # all later workers would inherit what reading leaves in the script
            try:
                return self.trials.timing(fixes, is_guarded=not is_risky)
            except DroppedByGuards as reason:
                self.risk = str(reason)
                return None if is_risky or is_as_kept else timing(setting)
            except TrialError:
                return None

        prefetch = self.trials.loader["prefetch_factor"] or 2
        deeper = DEEPER * prefetch if self.wants_prefetch else None
        best = best_workers(
            timing, self._workers, self._cores, deeper, self.trials.loader["batches"]
        )
        return make(*best) if best else None

    def run(self) -> None:
        """Try every candidate. Fixes that were kept stay in `kept`, even if this raises."""
        survey = self.trials.survey()
        self.risk, self._spoils_forks = survey["risk"], survey.get("spoils_forks", False)
        for name, error in survey["failures"].items():
            reason = f"not tried: looking for it failed ({error}). Please report this"
            self._note(self._blank_record(name, name) | {"reason": reason})
        found = [
            Candidate(**{**each, "fix": parse_fixes([each["fix"]])[0]})  # type: ignore[arg-type]
            for each in survey["candidates"]
        ]
        self.trials.caches = [each for each in found if each.fix.warms_up]
        if not self.trials.watched_s:  # a short block shows how long the others have to be
            self.trials.timing([])
        for candidate in self._in_turn(found):
            self._try(candidate)

    def confirm(self) -> None:
        """Time and compare the kept fixes together, in new pairs, and drop them if they fail.

        The pairs that chose a fix cannot also vouch for it, since luck may have chosen it.
        """
        began = time.monotonic()

        def is_vague(estimate: SpeedupEstimate) -> bool:
            self.tentative = estimate
            if estimate.pairs < CONFIRMING_PAIRS.start:
                return estimate.pairs < 2 or self.has_time()
            if estimate.pairs >= CONFIRMING_PAIRS[-1] or not self.has_time():
                return False
            if not is_faster(estimate):
                return estimate.speedup > 1 + MARGIN / 2
            overtime = max(1, (time.monotonic() - began) / CONFIRMING_S)
            return (estimate.smallest_change or 0) > EXACT_ENOUGH * overtime

        try:
            judgement = self.trials.sameness([], self.kept)
            if judgement.sameness not in allowed_sameness(self.allow):
                return self.drop(f"with the other fixes, {_why_not_the_same(judgement)}")
            gain = self.trials.gain([], self.kept, is_vague, is_confirming=True)
        except TrialError as problem:
            return self.drop(f"with the other fixes, {problem}")
        except (OutOfTime, Aborted):
            if self.tentative and self.tentative.speedup <= 1 + MARGIN:
                self._drop_as_no_faster(self.tentative)
            raise
        if not any(_pays(fix, gain) for fix in self.kept):
            if gain.estimate.speedup > 1 + MARGIN and not self.has_time():
                raise OutOfTime
            return self._drop_as_no_faster(gain.estimate)
        self.confirmation = Confirmation(gain, judgement)
        for record in (each for each in self.records if each["kept"] and "cache" in each):
            record["cache"]["first_speedup"] = gain.by_epoch["first"]
            record["cache"]["later_speedup"] = gain.by_epoch["later"]
            record["cache"]["run_speedup"] = gain.estimate.speedup
            if any(map(self.trials.fill_s, self.kept)):
                record["cache"]["is_first_foreseen"] = True

    def _drop_as_no_faster(self, estimate: SpeedupEstimate) -> None:
        self.drop(f"timed again, it showed no gain ({units.times(estimate.speedup)})")

    def drop(self, reason: str) -> None:
        self._mark_as_dropped(self.kept, reason)
        self.kept = []

    def _mark_as_dropped(self, fixes: list[Fix], reason: str) -> None:
        names = {fix.name for fix in fixes}
        for record in self.records:
            if record["kept"] and record["name"] in names:
                record.update({"kept": False, "reason": reason})

    def _in_turn(self, found: list[Candidate]) -> Iterator[Candidate]:
        """Yield each kind's chosen candidates. Some wait for workers."""
        waiting: list[Candidate] = []
        for kind in self._kinds():
            chosen = kind.choose([each for each in found if type(each.fix) is kind], self)
            if kind.waits_for_workers:
                waiting += chosen
            else:
                yield from chosen
            while waiting and self._workers:
                yield waiting.pop(0)
        yield from waiting

    def _kinds(self) -> Iterator[type[Fix]]:
        """Yield the kinds in registry order. But a costly hand-over is mended before any cache,
        whose gain it would hide."""
        left = list(FIXES.values())
        while left:
            if left[0].warms_up and self.handover_s and self.has_time():
                is_costly = self.handover_s > HANDING_OVER * self.trials.batch_s(self.kept)
                left.sort(key=lambda kind: not (is_costly and kind.phase is Phase.SEND))
            yield left.pop(0)

    def _try(self, candidate: Candidate) -> None:
        fix, record = candidate.fix, self._record(candidate)
        if candidate.refusal:
            return self._note(record | {"reason": f"not tried: {candidate.refusal}"})
        # A fix that needs workers may be what makes them pay.
        needed = prerequisite(fix, self._workers, self._cores)
        if needed and (self.risk or fix.moves_samples or self.is_stream):
            return
        fixes = _combined(self.kept, [needed.fix, fix] if needed else [fix])
        risk = candidate.risk or (self.risk if fix.moves_samples else None)
        if risk and not (fix.sets_workers and self.trials.script.is_protected):
            return self._note(record | {"reason": f"not tried: {risk}"})
        if not self.has_time():
            return self._note(record | {"reason": NO_TIME})
        try:
            record = (
                self._advice(record, fixes, risk) if risk else self._measured(record, fix, fixes)
            )
        except TrialError as problem:
            record["reason"] = str(problem)
        if record["kept"]:
            gone = [each for each in self.kept if each not in fixes]
            self._mark_as_dropped(gone, f"{record['title']} replaced it")
            self.kept = fixes
            if needed:
                self._note(self._record(needed) | {"kept": True, "sameness": record["sameness"]})
        self._note(record)

    def _gain(self, fixes: list[Fix], is_guarded: bool = True) -> Gain:
        def may_go_on(estimate: SpeedupEstimate) -> bool:
            return is_open(estimate) and (estimate.pairs < 2 or self.has_time())

        return self.trials.gain(self.kept, fixes, may_go_on, is_guarded)

    def _advice(self, record: schema.Fix, fixes: list[Fix], risk: str) -> schema.Fix:
        """Time a risky fix and return its record. It is never kept, only suggested."""
        estimate = self._gain(fixes, is_guarded=False).estimate
        if not is_faster(estimate):
            return record | {"speedup": estimate.speedup, "reason": "no gain"}
        return record | {
            "speedup": estimate.speedup,
            "reason": f"only advice: {risk}",
            "risk": risk,
        }

    def _measured(self, record: schema.Fix, fix: Fix, fixes: list[Fix]) -> schema.Fix:
        """Screen a fix, compare its batches, and only then give it the loop's time."""
        trials, epoch = self.trials, self._last_epoch(fixes)
        waiting = max(trials.latest(self.kept, each).waiting for each in {"first", epoch})
        if waiting < MARGIN / 2 and not fix.saves_memory:
            return record | {"reason": "not tried: the loop no longer waits for data"}
        limit_s = HOPELESS * trials.latest(self.kept, epoch).batch_s
        if all(trials.alone_s(fixes, self.kept, epoch) > limit_s for _ in range(SCREENINGS)):
            return record | {"reason": "it makes the loader slower"}
        # Compare with no other fix but the workers, so that any difference is due to this one.
        before = [each for each in self.kept if each.sets_workers and not fix.sets_workers]
        after = [each for each in fixes if each is fix or each.sets_workers]
        record = _with_judgement(record, judgement := trials.sameness(before, after))
        if judgement.sameness not in LEVELS:
            return record | {"reason": _why_not_the_same(judgement)}
        gain = self._gain(fixes)
        record["speedup"] = gain.estimate.speedup
        if fix.saves_memory:
            record["saved_bytes"] = gain.saved_bytes
        if not _pays(fix, gain):
            return record | {"reason": self._why_not_worth_it(fix, gain)}
        if judgement.sameness not in allowed_sameness(self.allow):
            return record | {"is_offered": True, "reason": f"it needs --allow {judgement.sameness}"}
        return record | {"kept": True}

    def _why_not_worth_it(self, fix: Fix, gain: Gain) -> str:
        if fix.saves_memory:
            return "it saves too little"
        if gain.estimate.speedup > 1 + MARGIN:
            return "no clear gain"
        if fix.warms_up and gain.by_epoch["later"] > 1 + MARGIN:
            epochs = units.count(self.trials.profile["epochs"], "epoch")
            return f"filling it does not pay within {epochs}"
        return "no gain"

    def _record(self, candidate: Candidate) -> schema.Fix:
        record = self._blank_record(candidate.fix.name, candidate.title)
        record["options"], record["by_hand"] = options_of(candidate.fix), candidate.by_hand
        record["location"] = self.trials.loader["places"].get(candidate.about)
        if candidate.sample_bytes is not None:
            record["cache"] = {
                "size_bytes": candidate.size_bytes,
                "sample_bytes": candidate.sample_bytes,
                "share": candidate.share,
                "epochs": self.trials.profile["epochs"],
                "first_speedup": None,
                "later_speedup": None,
                "run_speedup": None,
            }
        return record

    def _blank_record(self, name: str, title: str) -> schema.Fix:
        return {
            "kind": "fix",
            "loader": self.trials.loader["name"],
            "name": name,
            "title": title,
            "options": {},
            "sameness": None,
            "samples_compared": 0,
            "mean_error": None,
            "largest_error": None,
            "speedup": None,
            "saved_bytes": None,
            "kept": False,
            "is_offered": False,
            "reason": None,
            "location": None,
            "by_hand": None,
        }

    def _note(self, record: schema.Fix) -> None:
        self.records.append(record)
        gain = f"{units.times(record['speedup'])}, " if record["speedup"] else ""
        self.tell(f"  {record['title']}: {gain}{'kept' if record['kept'] else record['reason']}")


def _combined(kept: list[Fix], added: list[Fix]) -> list[Fix]:
    """Return the added fixes, after those of the kept ones that can go with them."""
    taken = {each.group or each.name for each in added}
    fixes = [each for each in kept if (each.group or each.name) not in taken] + added
    has_no_workers = any(each.settings().get("num_workers") == 0 for each in added)
    fixes = [each for each in fixes if not (has_no_workers and each.needs_workers)]
    return sorted(fixes, key=lambda each: list(FIXES).index(each.name))


def _pays(fix: Fix, gain: Gain) -> bool:
    is_smaller = gain.saved_bytes >= max(SAVED_BYTES, SAVED_SHARE * gain.worker_bytes)
    is_no_slower = gain.estimate.speedup > 1 / (1 + MARGIN)
    return is_faster(gain.estimate) or (fix.saves_memory and is_smaller and is_no_slower)


def _with_judgement(record: schema.Fix, judgement: Judgement) -> schema.Fix:
    record = record | {"sameness": judgement.sameness, "samples_compared": judgement.samples}
    if judgement.difference and judgement.sameness == "close":
        record["mean_error"] = judgement.difference["mean_error"]
        record["largest_error"] = judgement.difference["largest_error"]
    return record


def _why_not_the_same(judgement: Judgement) -> str:
    if judgement.difference:
        return f"it changes {judgement.difference['message']}"
    return judgement.reason or f"its batches are only {judgement.sameness}"
