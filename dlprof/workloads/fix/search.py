"""Tries fixes on one loader, each on top of those kept before it. No fix is named here."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from dlprof import units
from dlprof.analysis.pairs import MARGIN
from dlprof.analysis.sameness.recorded import Judgement
from dlprof.analysis.views import View
from dlprof.fixes import FIXES, options_of, parse_fixes, prerequisite
from dlprof.fixes.base import Candidate, Fix, WatchedProfile
from dlprof.fixes.plan import PlanEntry
from dlprof.records import schema
from dlprof.workloads.fix.lab import LabError
from dlprof.workloads.fix.trials import FixGain, LoaderTrials
from dlprof.workloads.fix.tuning import MakeFix, best_workers, cores_of_a_rank
from dlprof.workloads.prove.sameness import LEVELS

# A fix for memory is kept if the workers hold this much less, and it costs under MARGIN.
SAVED_SHARE, SAVED_BYTES = 0.2, 16 << 20


def allowed_sameness(allow: str) -> tuple[str, ...]:
    return LEVELS[: LEVELS.index(allow) + 1]


def whole_run_speedup(first: float, later: float, epochs: int) -> float:
    """Return a whole run's speedup, given that of its first epoch and that of later ones."""
    return epochs / (1 / first + (epochs - 1) / later)


@dataclass
class LoaderSearch:
    """Tries each candidate on one loader, and keeps those that pay and preserve its data."""

    trials: LoaderTrials
    view: View  # the watched run of this loader, or else of the training loader
    profile: WatchedProfile
    allow: str
    has_time: Callable[[], bool]
    tell: Callable[[str], None]
    kept: list[Fix] = field(default_factory=list)
    records: list[schema.Fix] = field(default_factory=list)
    risk: str | None = None  # why changing the workers can only be advice

    @property
    def entry(self) -> PlanEntry:
        loader = self.trials.loader
        proven_on = loader["fingerprint"] | {"cores": cores_of_a_rank(self.view)}
        return PlanEntry(loader["name"], self.kept, proven_on)

    @property
    def own_workers(self) -> int:
        return self.trials.loader["num_workers"]

    @property
    def is_stream(self) -> bool:
        return self.trials.loader["batches"] is None

    @property
    def restarts_often(self) -> bool:
        return self.trials.has_short_epochs(self.kept) and not self.trials.loader["is_persistent"]

    def tune(self, make: MakeFix) -> Fix | None:
        if not self.has_time():
            return None
        is_its_own = self.view.loader["loader"] == self.trials.loader["name"]
        return best_workers(self.trials, self.kept, self.view, is_its_own, self.has_time, make)

    def run(self) -> None:
        """Try every candidate. Fixes that were kept stay in `kept`, even if this raises."""
        survey = self.trials.survey(self.profile)
        self.risk = survey["risk"]
        for name, error in survey["failures"].items():
            reason = f"not tried: looking for it failed ({error}). Please report this"
            self._note(self._blank_record(name, name) | {"reason": reason})
        self.trials.timing([], whole_epochs=False)  # to learn how long an epoch takes
        found = [
            Candidate(**{**each, "fix": parse_fixes([each["fix"]])[0]})  # type: ignore[arg-type]
            for each in survey["candidates"]
        ]
        self.trials.cached_shares = {each.fix.name: each.share for each in found}
        for candidate in self._in_turn(found):
            self._try(candidate)
        if self.cache and (objection := self._time_epochs(self.cache)):
            self.drop(self.caches, objection)

    @property
    def caches(self) -> list[Fix]:
        return [fix for fix in self.kept if fix.warms_up]

    @property
    def cache(self) -> schema.Fix | None:
        """Return the record of the kept cache fix, or None."""
        return next((each for each in self.records if each["kept"] and "cache" in each), None)

    def _time_epochs(self, record: schema.Fix) -> str | None:
        """Time first and later epochs with all fixes and none. Return why to drop the cache."""
        try:
            first = self.trials.gain([], self.kept, is_first=True).speedup
            later = self.trials.gain([], self.kept).speedup
        except LabError as problem:
            return str(problem)
        overall = whole_run_speedup(first, later, self.profile["epochs"])
        record["cache"] |= {"first_speedup": first, "later_speedup": later, "run_speedup": overall}
        return self._does_not_pay if overall < 1 + MARGIN else None

    @property
    def _does_not_pay(self) -> str:
        return f"filling it does not pay within {units.count(self.profile['epochs'], 'epoch')}"

    def over_the_run(self, first: float) -> float:
        """Return the speedup over all epochs, given that of the first."""
        if not self.cache:
            return first
        later = self.cache["cache"]["later_speedup"] or self.cache["speedup"] or 1.0
        return whole_run_speedup(first, later, self.profile["epochs"])

    def drop(self, fixes: list[Fix], reason: str) -> None:
        """Drop `fixes`, and also those that need workers if no workers are left."""
        before, self.kept = self.kept, [fix for fix in self.kept if fix not in fixes]
        self.kept = [fix for fix in self.kept if self._workers or not fix.needs_workers]
        self._mark_as_dropped([fix for fix in before if fix not in self.kept], reason)
        if self.kept != before and (cache := self.cache):  # it was timed with the dropped fixes
            cache["cache"] |= {"first_speedup": None, "later_speedup": None, "run_speedup": None}

    def _mark_as_dropped(self, fixes: list[Fix], reason: str) -> None:
        names = {fix.name for fix in fixes}
        for record in self.records:
            if record["kept"] and record["name"] in names:
                record.update({"kept": False, "reason": reason})

    def _in_turn(self, found: list[Candidate]) -> Iterator[Candidate]:
        """Yield each kind's chosen candidates in registry order. Some wait for workers."""
        waiting: list[Candidate] = []
        for kind in FIXES.values():
            chosen = kind.choose([each for each in found if type(each.fix) is kind], self)
            if kind.waits_for_workers:
                waiting += chosen
            else:
                yield from chosen
            while waiting and self._workers:
                yield waiting.pop(0)
        yield from waiting

    @property
    def _workers(self) -> int:
        """Return the number of workers with the kept fixes applied."""
        chosen = (fix.settings()["num_workers"] for fix in self.kept if fix.sets_workers)
        return int(next(chosen, self.own_workers))

    def _try(self, candidate: Candidate) -> None:
        fix, record = candidate.fix, self._record(candidate)
        if candidate.refusal:
            return self._note(record | {"reason": f"not tried: {candidate.refusal}"})
        # A fix that needs workers may be what makes them pay.
        needed = prerequisite(fix, self._workers, cores_of_a_rank(self.view))
        if needed and (self.risk or fix.moves_samples or self.is_stream):
            return
        fixes = _combined(self.kept, [needed.fix, fix] if needed else [fix])
        risk = candidate.risk or (self.risk if fix.moves_samples else None)
        if risk and not fix.sets_workers:
            return self._note(record | {"reason": f"not tried: {risk}"})
        if not self.has_time():
            return self._note(record | {"reason": "not tried: the budget ran out"})
        try:
            record = (
                self._advice(record, fixes, risk) if risk else self._measured(record, fix, fixes)
            )
        except LabError as problem:
            record["reason"] = str(problem)
        if record["kept"]:
            gone = [each for each in self.kept if each not in fixes]
            self._mark_as_dropped(gone, f"{record['title']} replaced it")
            self.kept = sorted(fixes, key=lambda each: list(FIXES).index(each.name))
            if needed:
                self._note(self._record(needed) | {"kept": True, "sameness": record["sameness"]})
        self._note(record)

    def _advice(self, record: schema.Fix, fixes: list[Fix], risk: str) -> schema.Fix:
        """Time a risky fix and return its record. It is never kept, only suggested."""
        speedup = self.trials.gain(self.kept, fixes).speedup
        if speedup <= 1 + MARGIN:
            return record | {"speedup": speedup, "reason": "no gain"}
        return record | {"speedup": speedup, "reason": f"only advice: {risk}", "risk": risk}

    def _measured(self, record: schema.Fix, fix: Fix, fixes: list[Fix]) -> schema.Fix:
        gain = self.trials.gain(self.kept, fixes)
        record = record | {"speedup": gain.speedup}
        if fix.saves_memory:
            record["saved_bytes"] = gain.saved_bytes
        if not _pays(fix, gain):
            return record | {"reason": "it saves too little" if fix.saves_memory else "no gain"}
        if fix.warms_up:  # against what is kept, whose gains would hide its cost
            first = self.trials.gain(self.kept, fixes, is_first=True).speedup
            if whole_run_speedup(first, gain.speedup, self.profile["epochs"]) < 1 + MARGIN:
                return record | {"reason": self._does_not_pay}
        # Compare with no other fix but the workers, so that any difference is due to this one.
        before = [each for each in self.kept if each.sets_workers and not fix.sets_workers]
        after = [each for each in fixes if each is fix or each.sets_workers]
        return _apply_judgement(record, self.trials.sameness(before, after), self.allow)

    def _record(self, candidate: Candidate) -> schema.Fix:
        record = self._blank_record(candidate.fix.name, candidate.title)
        record["options"], record["by_hand"] = options_of(candidate.fix), candidate.by_hand
        record["location"] = self.trials.loader["places"].get(candidate.about)
        if candidate.size_bytes:
            record["cache"] = {
                "size_bytes": candidate.size_bytes,
                "share": candidate.share,
                "epochs": self.profile["epochs"],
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
    return [each for each in fixes if not (has_no_workers and each.needs_workers)]


def _pays(fix: Fix, gain: FixGain) -> bool:
    is_smaller = gain.saved_bytes >= max(SAVED_BYTES, SAVED_SHARE * gain.worker_bytes)
    is_no_slower = gain.speedup > 1 / (1 + MARGIN)
    return gain.speedup > 1 + MARGIN or (fix.saves_memory and is_smaller and is_no_slower)


def _apply_judgement(record: schema.Fix, judgement: Judgement, allow: str) -> schema.Fix:
    sameness, difference = judgement.sameness, judgement.difference
    record = record | {"sameness": sameness, "samples_compared": judgement.samples}
    if difference and sameness == "close":
        record["mean_error"] = difference["mean_error"]
        record["largest_error"] = difference["largest_error"]
    if sameness in allowed_sameness(allow):
        return record | {"kept": True}
    if sameness in LEVELS:
        return record | {"is_offered": True, "reason": f"it needs --allow {sameness}"}
    why = f"it changes {difference['message']}" if difference else judgement.reason
    return record | {"reason": why}
