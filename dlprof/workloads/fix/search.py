"""Tries fixes on one loader, each on top of those that were kept before it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from dlprof import units
from dlprof.analysis.pairs import MARGIN
from dlprof.analysis.sameness.recorded import Judgement
from dlprof.analysis.views import View
from dlprof.fixes import FIXES, options_of, parsed
from dlprof.fixes.base import Fix, Suggestion
from dlprof.fixes.cache import Cache
from dlprof.fixes.keep_workers import KeepWorkers
from dlprof.fixes.overlap import Overlap
from dlprof.fixes.plan import Entry
from dlprof.fixes.uint8_images import Uint8Images
from dlprof.fixes.workers import TO_THE_MAIN_PROCESS, Workers
from dlprof.records import schema
from dlprof.workloads.fix.lab import Problem
from dlprof.workloads.fix.trials import Gain, Trials
from dlprof.workloads.fix.tuning import best_workers, cores_of_a_rank
from dlprof.workloads.prove.sameness import LEVELS

# A fix for memory is kept if the workers hold this much less, and it costs under MARGIN.
SAVED_SHARE, SAVED_BYTES = 0.2, 16 << 20


def allowed(allow: str) -> tuple[str, ...]:
    return LEVELS[: LEVELS.index(allow) + 1]


def over_epochs(first: float, later: float, epochs: int) -> float:
    """The gain of a whole run, from that of its first epoch and that of the later ones."""
    return epochs / (1 / first + (epochs - 1) / later)


@dataclass
class LoaderSearch:
    trials: Trials
    view: View  # as watched: of this loader, or else of the training's
    codes: set[str]  # of the findings
    allow: str
    device: str | None
    epochs: int
    has_time: Callable[[], bool]
    tell: Callable[[str], None]
    kept: list[Fix] = field(default_factory=list)
    records: list[schema.Fix] = field(default_factory=list)
    risk: str | None = None  # for which other workers are only advice

    @property
    def entry(self) -> Entry:
        loader = self.trials.loader
        proven_on = loader["fingerprint"] | {"cores": cores_of_a_rank(self.view)}
        return Entry(loader["name"], self.kept, proven_on)

    def run(self) -> None:
        """What has been kept stands, however this ends."""
        survey = self.trials.survey()
        self.risk = survey["risk"]
        self.trials.timing([], whole_epochs=False)  # which tells how long an epoch is
        suggested = {
            fix.name: Suggestion(**{**each, "fix": fix})  # type: ignore[arg-type]
            for each in survey["suggestions"]
            for fix in parsed([each["fix"]])
        }
        self.trials.cached_shares = {name: each.share for name, each in suggested.items()}
        for suggestion in self._in_turn(suggested):
            self._try(suggestion)
        if self.cache and (objection := self._time_epochs(self.cache)):
            self.drop(self.caches, objection)

    @property
    def caches(self) -> list[Fix]:
        return [fix for fix in self.kept if isinstance(fix, Cache)]

    @property
    def cache(self) -> schema.Fix | None:
        """The record of the cache that is kept."""
        return next((each for each in self.records if each["kept"] and "cache" in each), None)

    def _time_epochs(self, record: schema.Fix) -> str | None:
        """With all the fixes, against the loader as written. Returns why the cache should go."""
        try:
            first = self.trials.gain([], self.kept, is_first=True).speedup
            later = self.trials.gain([], self.kept).speedup
        except Problem as problem:
            return str(problem)
        overall = over_epochs(first, later, self.epochs)
        record["cache"] |= {"first_speedup": first, "later_speedup": later, "run_speedup": overall}
        return self._does_not_pay if overall < 1 + MARGIN else None

    @property
    def _does_not_pay(self) -> str:
        return f"filling it does not pay within {units.count(self.epochs, 'epoch')}"

    def over_the_run(self, first: float) -> float:
        """The gain of all epochs, given that of the first."""
        if not self.cache:
            return first
        later = self.cache["cache"]["later_speedup"] or self.cache["speedup"] or 1.0
        return over_epochs(first, later, self.epochs)

    def drop(self, fixes: list[Fix], reason: str) -> None:
        """Those that need workers go with the workers."""
        before, self.kept = self.kept, [fix for fix in self.kept if fix not in fixes]
        self.kept = [fix for fix in self.kept if self._workers() or not fix.needs_workers]
        self._mark_as_dropped([fix for fix in before if fix not in self.kept], reason)
        if self.kept != before and (cache := self.cache):  # its epochs were timed with those
            cache["cache"] |= {"first_speedup": None, "later_speedup": None, "run_speedup": None}

    def _mark_as_dropped(self, fixes: list[Fix], reason: str) -> None:
        names = {fix.name for fix in fixes}
        for record in self.records:
            if record["kept"] and record["name"] in names:
                record.update({"kept": False, "reason": reason})

    def _in_turn(self, suggested: dict[str, Suggestion]) -> Iterator[Suggestion]:
        waiting: list[Suggestion] = []  # for workers
        for name, kind in FIXES.items():
            if kind is Workers:
                yield from self._tuned()
                yield from waiting
            elif name in suggested and self._is_worth_trying(kind):
                comes_after_workers = list(FIXES).index(name) > list(FIXES).index(Workers.name)
                may_wait = kind is not Overlap and not comes_after_workers
                if kind.needs_workers and not self._workers() and may_wait:
                    waiting.append(suggested[name])
                else:
                    yield suggested[name]

    def _is_worth_trying(self, kind: type[Fix]) -> bool:
        if kind is KeepWorkers:
            return (
                self.trials.has_short_epochs(self.kept) and not self.trials.loader["is_persistent"]
            )
        if issubclass(kind, Cache):
            return self.epochs > 1
        return not kind.findings or bool(self.codes & set(kind.findings))

    def _tuned(self) -> Iterator[Suggestion]:
        loader = self.trials.loader
        if loader["batches"] is None:
            reason = "a stream's samples depend on its workers"
            untried = Suggestion(Workers(loader["num_workers"]), "other workers", "loader", None)
            self._note(self._record(untried) | {"reason": f"not tried: {reason}"})
        elif self.has_time():
            is_its_own = self.view.loader["loader"] == loader["name"]
            if best := best_workers(self.trials, self.kept, self.view, is_its_own, self.has_time):
                yield best.suggestion(loader["num_workers"])

    def _workers(self) -> int:
        chosen = (fix.num_workers for fix in self.kept if isinstance(fix, Workers))
        return next(chosen, self.trials.loader["num_workers"])

    def _try(self, suggestion: Suggestion) -> None:
        fix, record = suggestion.fix, self._record(suggestion)
        if suggestion.refusal:
            return self._note(record | {"reason": f"not tried: {suggestion.refusal}"})
        if isinstance(fix, Uint8Images):
            fix = replace(fix, device=self.device)
        added = [fix]
        if fix.needs_workers and not self._workers():  # it may be what makes them pay
            if self.risk or fix.moves_samples or self.trials.loader["batches"] is None:
                return
            added.insert(0, Workers(cores_of_a_rank(self.view)))
        replaced = {each.name for each in added}
        if isinstance(fix, Cache):  # a loader has only one
            replaced.add(Cache.name)
        fixes = [each for each in self.kept if each.name not in replaced] + added
        if isinstance(fix, Workers) and not fix.num_workers:
            fixes = [each for each in fixes if not each.needs_workers]
        risk = TO_THE_MAIN_PROCESS if fix == Workers(0) else fix.moves_samples and self.risk
        if risk and not isinstance(fix, Workers):
            return self._note(record | {"reason": f"not tried: {risk}"})
        if not self.has_time():
            return self._note(record | {"reason": "not tried: the budget ran out"})
        try:
            record = (
                self._advice(record, fixes, risk) if risk else self._measured(record, fix, fixes)
            )
        except Problem as problem:
            record["reason"] = str(problem)
        if record["kept"]:
            gone = [each for each in self.kept if each not in fixes]
            self._mark_as_dropped(gone, f"{record['title']} replaced it")
            self.kept = sorted(fixes, key=lambda each: list(FIXES).index(each.name))
            for workers in added[:-1]:
                assert isinstance(workers, Workers)
                own = self._record(workers.suggestion(self.trials.loader["num_workers"]))
                self._note(own | {"kept": True, "sameness": record["sameness"]})
        self._note(record | {"options": options_of(fix)})

    def _advice(self, record: schema.Fix, fixes: list[Fix], risk: str) -> schema.Fix:
        """It is timed, and left to the user."""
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
        if isinstance(fix, Cache):  # against what is kept, whose gains would hide its cost
            first = self.trials.gain(self.kept, fixes, is_first=True).speedup
            if over_epochs(first, gain.speedup, self.epochs) < 1 + MARGIN:
                return record | {"reason": self._does_not_pay}
        # With no other fix but the workers, so that the verdict is its own.
        before: list[Fix] = (
            [] if isinstance(fix, Workers) else [e for e in self.kept if isinstance(e, Workers)]
        )
        after = [each for each in fixes if each is fix or isinstance(each, Workers)]
        return _judged(record, self.trials.sameness(before, after), self.allow)

    def _record(self, suggestion: Suggestion) -> schema.Fix:
        loader = self.trials.loader
        record: schema.Fix = {
            "kind": "fix",
            "loader": loader["name"],
            "name": suggestion.fix.name,
            "title": suggestion.title,
            "options": options_of(suggestion.fix),
            "sameness": None,
            "samples_compared": 0,
            "mean_error": None,
            "largest_error": None,
            "speedup": None,
            "saved_bytes": None,
            "kept": False,
            "is_offered": False,
            "reason": None,
            "location": loader["places"].get(suggestion.about),
            "by_hand": suggestion.by_hand,
        }
        if suggestion.size_bytes:
            record["cache"] = {
                "size_bytes": suggestion.size_bytes,
                "share": suggestion.share,
                "epochs": self.epochs,
                "first_speedup": None,
                "later_speedup": None,
                "run_speedup": None,
            }
        return record

    def _note(self, record: schema.Fix) -> None:
        self.records.append(record)
        gain = f"{units.times(record['speedup'])}, " if record["speedup"] else ""
        self.tell(f"  {record['title']}: {gain}{'kept' if record['kept'] else record['reason']}")


def _pays(fix: Fix, gain: Gain) -> bool:
    is_smaller = gain.saved_bytes >= max(SAVED_BYTES, SAVED_SHARE * gain.worker_bytes)
    is_no_slower = gain.speedup > 1 / (1 + MARGIN)
    return gain.speedup > 1 + MARGIN or (fix.saves_memory and is_smaller and is_no_slower)


def _judged(record: schema.Fix, judgement: Judgement, allow: str) -> schema.Fix:
    sameness, difference = judgement.sameness, judgement.difference
    record = record | {"sameness": sameness, "samples_compared": judgement.samples}
    if difference and sameness == "close":
        record["mean_error"] = difference["mean_error"]
        record["largest_error"] = difference["largest_error"]
    if sameness in allowed(allow):
        return record | {"kept": True}
    if sameness in LEVELS:
        return record | {"is_offered": True, "reason": f"it needs --allow {sameness}"}
    why = f"it changes {difference['message']}" if difference else judgement.reason
    return record | {"reason": why}
