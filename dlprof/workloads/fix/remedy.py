"""Builds the `remedy` record: the result of `dlprof fix`, and what to do next."""

import math
from typing import NamedTuple

from dlprof import units
from dlprof.analysis.proof import gain_with_bounds
from dlprof.records import schema
from dlprof.workloads.fix.search import LoaderSearch, is_faster


class UsageCommands(NamedTuple):
    """What the user would type next, by its labels."""

    with_fixes: dict[str, str]
    after_a_change: dict[str, str]  # by hand


class Circumstances(NamedTuple):
    verdict: schema.Verdict
    findings: list[schema.Finding]
    is_training: bool  # the first loader, or else none for training was seen
    is_fed: bool  # training does not wait for its loader
    obstacle: str | None
    step_time: float | None
    budget_s: float
    is_out_of_time: bool
    usage: UsageCommands


def remedy_of(searches: list[LoaderSearch], facts: Circumstances) -> schema.Remedy:
    """`searches` begins with that of the training loader."""
    remedy: schema.Remedy = {
        "kind": "remedy",
        "message": "",
        "speedup": None,
        "speedup_ci95": None,
        "confirmed": False,
        "next_steps": {},
        "warnings": [
            f"{each['message']} Fix: {each['fix']}"
            for each in facts.findings
            if each["severity"] == "critical"
        ],
    }
    fixed = [each for each in searches if each.kept]
    is_training_fixed = bool(fixed) and fixed[0] is searches[0]
    sentences = [] if is_training_fixed else [_without_a_fix(searches[:1], facts)]
    sentences += (_with_fixes(each, each is searches[0], facts) for each in fixed)
    if facts.is_out_of_time or any(each.is_cut_short for each in searches):
        minutes = max(2, math.ceil(2 * facts.budget_s / 60))
        sentences.append(f"The budget ran out. Run it again with --budget {minutes}m.")
    if fixed:
        remedy["next_steps"] = facts.usage.with_fixes
    elif not facts.is_fed:
        remedy["next_steps"] = _by_hand(facts.findings) | facts.usage.after_a_change
    if is_training_fixed and (confirmed := searches[0].confirmation):
        estimate = confirmed.gain.estimate
        remedy |= {"speedup": estimate.speedup, "speedup_ci95": estimate.interval}
        remedy["confirmed"] = True
    return remedy | {"message": " ".join(sentences)}


def _without_a_fix(training: list[LoaderSearch], facts: Circumstances) -> str:
    lost = units.percent(facts.verdict["wait_share"])
    if facts.is_fed:
        return f"Nothing to gain in training, which loses only {lost} of its time to data."
    records = [each for search in training for each in search.records]
    tried = [each for each in records if not (each["reason"] or "").startswith("not tried")]
    if facts.obstacle:
        why = f"No fix could be tried: {facts.obstacle}."
    elif offered := [each for each in records if each["is_offered"]]:
        best = max(offered, key=lambda each: each["speedup"] or 1)
        gain = units.times(best["speedup"] or 1)
        why = f"A fix makes it {gain} faster, but needs --allow {best['sameness']}."
    elif advised := [each for each in records if "risk" in each]:
        gain = units.times(advised[0]["speedup"] or 1)
        why = f"Other workers make it {gain} faster, but could change the data."
    elif tried:
        why = f"dlprof tried {units.count(len(tried), 'fix', 'fixes')}, and kept none."
    else:
        why = "No fix was tried." if facts.is_out_of_time else "dlprof has no fix to try on it."
    return f"Training loses {lost} of its time to data. {why}"


def _with_fixes(search: LoaderSearch, is_training: bool, facts: Circumstances) -> str:
    trials = search.trials
    subject = "Training" if is_training and facts.is_training else search.entry.name
    where = "in your own loop"
    if trials.has_paused or facts.step_time is not None:
        step_s = facts.step_time if is_training and facts.step_time else trials.step_s
        where = f"with a pause of {units.seconds(step_s)} for a step"
    if search.confirmation is None:
        gains = (each["speedup"] or 1 for each in search.records if each["kept"])
        about = units.times(search.tentative.speedup if search.tentative else math.prod(gains))
        return f"{subject} is about {about} faster {where}. Not confirmed: it was cut short."
    gain, judgement = search.confirmation
    assert gain.estimate.interval
    compared = units.count(judgement.samples, "sample")
    data = f"Its batches are {judgement.sameness} ({compared} compared)."
    if not is_faster(gain.estimate):
        return (
            f"{subject} is no faster, but takes {units.size(gain.saved_bytes)} less memory. {data}"
        )
    speed = gain_with_bounds(gain.estimate.speedup, gain.estimate.interval, " faster")
    run = f", over {units.count(trials.profile['epochs'], 'epoch')}" * ("later" in gain.by_epoch)
    return f"{subject} is {speed} {where}{run}. {data}"


def _by_hand(findings: list[schema.Finding]) -> dict[str, str]:
    """Return the costliest finding to fix by hand, if there is one."""
    costly = [each for each in findings if each["speedup"]]
    finding = next((each for each in costly if each["location"]), next(iter(costly), None))
    if finding is None:
        return {}
    return {"Cause": finding["message"]} | ({"Change": finding["fix"]} if finding["fix"] else {})
