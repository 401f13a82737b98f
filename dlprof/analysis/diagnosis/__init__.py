"""Runs the diagnosis rules on a run's records, and ranks their findings by importance."""

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import get_args

from dlprof import units
from dlprof.analysis.diagnosis import (
    capacity,
    costs,
    data,
    handover,
    main_process,
    ranks,
    resources,
    startup,
    waste,
    work,
)
from dlprof.analysis.diagnosis.case import WORTH_A_WARNING, Case, Finding, Rule
from dlprof.analysis.diagnosis.spots import where_built
from dlprof.analysis.diagnosis.verdict import gain_of, unchecked, verdict
from dlprof.analysis.views import View
from dlprof.analysis.wall_time import busy_s, runs_within_steps
from dlprof.records import Record, Unmeasured, highest, schema
from dlprof.records.run import Run

SEVERITIES = get_args(schema.Severity)
ONE_OFF = startup.slow_start.__name__  # whose gain is of the whole run, not only of its training
Coded = tuple[str, Finding]

FORECASTS: tuple[Rule, ...] = (
    main_process.worker_hang,
    resources.shm_shortage,
    resources.kept_batches,
    resources.descriptor_growth,
    resources.memory_growth,
)
# These look at processes, which a watched script's loaders share.
PER_COMMAND: tuple[Rule, ...] = (
    resources.descriptor_growth,
    resources.memory_growth,
    resources.copy_on_access,
)
# Of two findings that cost the same, the earlier comes first.
RULES: tuple[Rule, ...] = (
    *FORECASTS,
    data.shared_offset,
    data.stale_epoch,
    data.mutated_samples,
    data.duplicate_samples,
    data.repeated_randomness,
    data.same_order,
    ranks.uneven_ranks,
    resources.copy_on_access,
    main_process.slow_sampler,
    startup.large_pickle,
    startup.slow_start,
    startup.worker_restart,
    ranks.rank_straggler,
    main_process.work_in_loop,
    capacity.idle_workers,
    capacity.gil_bound,
    capacity.narrow_affinity,
    waste.repeated_work,
    work.gc_pauses,
    handover.view_handover,
    handover.many_tensors,
    handover.slow_pinning,
    capacity.thread_oversubscription,
    capacity.head_of_line,
    costs.slow_collate,
    work.tiny_samples,
    work.sparse_keyframes,
    work.oversized_source,
    waste.wasted_reads,
    handover.wide_dtype,
    capacity.io_bound,
    capacity.too_few_workers,
    capacity.cpu_saturated,
    costs.hot_spot,
)


def diagnose(run: Run, views: list[View]) -> list[Record]:
    """Return the verdict, findings, costs and unchecked rules. The first view is the headline."""
    first, *others = map(Case.of, views)
    gain = gain_of(first, others, next(iter(run.select(schema.Ceiling)), None))
    found = _cap_speedups(gain.whole_run, findings(first, RULES))
    for case in others:
        if run.origin.is_real_training:
            found += _cap_speedups(gain.whole_run, _minor_findings(case, first))
        else:
            found += _cap_speedups(gain_of(case, [], None).whole_run, findings(case, RULES))
    found.sort(key=lambda each: SEVERITIES.index(each["severity"]))
    abstained = [rule.__name__ for rule in RULES if _abstains(rule, first)]
    gaps = [] if first.error else list(unchecked(first, abstained))
    parts: list[schema.Cost] = []
    with suppress(Unmeasured):
        parts += costs.cost_records(first, found)
    return [verdict(first, found, gain), *found, *parts, *gaps]


def forecasts(view: View) -> list[schema.Finding]:
    found = findings(Case.of(view), FORECASTS)
    return [each for each in found if each["severity"] == "critical"]


def findings(case: Case, rules: Iterable[Rule]) -> list[schema.Finding]:
    found: list[Coded] = []
    for rule in rules:
        with suppress(Unmeasured):
            own = rule(case) or []
            found += ((rule.__name__, each) for each in (own if isinstance(own, list) else [own]))
    for cause in list(found):  # in order, so that of two that explain each other the first stays
        if cause in found:
            found = [each for each in found if not _hides(cause, each)]
    return [_record(case, *each) for each in sorted(found, key=lambda each: _rank(each, found))]


def _cap_speedups(ceiling: float | None, found: list[schema.Finding]) -> list[schema.Finding]:
    """Cap the findings' speed-ups at `ceiling`, as no fix can give more than perfect data would."""
    for each in found:
        if ceiling and (each["speedup"] or 0) > ceiling and each["code"] != ONE_OFF:
            each["speedup"] = ceiling
            if each["severity"] == "warning" and ceiling < WORTH_A_WARNING:
                each["severity"] = "info"
    return found


def _abstains(rule: Rule, case: Case) -> bool:
    try:
        rule(case)
    except Unmeasured:
        return True
    return False


def _hides(coded_cause: Coded, coded_symptom: Coded) -> bool:
    """Return whether one finding is a symptom of another. A cheap cause hides no costly symptom,
    and a cause on one line hides no part of the account on another."""
    (own, cause), (code, symptom) = coded_cause, coded_symptom
    if code == own or code not in cause.explains:
        return False
    if cause.severity == "info" and symptom.severity != "info" and symptom.speedup:
        return False
    if symptom.part is None:
        return True
    if cause.spot and cause.spot.path:
        return symptom.part.runs_through(cause.spot.line)
    return (symptom.speedup or 1) <= WORTH_A_WARNING * (cause.speedup or math.inf)


def _rank(coded: Coded, found: list[Coded]) -> tuple[int, float, bool]:
    finding = coded[1]
    alike = [e for e in found if e[0] in finding.precedes and e[1].severity == finding.severity]
    return *min(map(_importance, (coded, *alike))), not alike


def _importance(coded: Coded) -> tuple[int, float]:
    """Return a sort key: severity, then findings not about speed, then the time that a fix saves,
    in twentieths of the training's."""
    code, finding = coded
    saved = math.inf
    if finding.speedup:
        saved = round(20 * (finding.speedup - 1 if code == ONE_OFF else 1 - 1 / finding.speedup))
    return SEVERITIES.index(finding.severity), -saved


def _minor_findings(case: Case, first: Case) -> list[schema.Finding]:
    """Return the findings on a script's secondary loader, scaled to its share of the time."""
    found = findings(case, (rule for rule in RULES if rule not in PER_COMMAND))
    own, whole = busy_s(case), busy_s(first)
    if not runs_within_steps(case, first):
        whole += own
    for each in found:
        if each["speedup"]:
            each["speedup"] = 1 / (1 - (1 - 1 / each["speedup"]) * min(1.0, own / (whole or 1)))
    return [each for each in found if (each["speedup"] or WORTH_A_WARNING) >= WORTH_A_WARNING]


def _record(case: Case, code: str, finding: Finding) -> schema.Finding:
    spot = finding.spot or (where_built(case) if finding.overrides else None)
    message = finding.message
    if spot and spot.location not in message:
        message += f" See {spot.place}."
    record: schema.Finding = {
        "kind": "finding",
        "loader": case.loader["loader"],
        "code": code,
        "severity": finding.severity,
        "message": message,
        "fix": finding.fix,
        "overrides": [f"{key}={units.setting(value)}" for key, value in finding.overrides.items()],
        "speedup": highest([finding.speedup, finding.ceiling]),
        "evidence": finding.evidence,
        "location": spot.location if spot else None,
    }
    if spot:
        record["file"], record["line"] = spot.line["file"], spot.line["line"]
    if spot and len(spot.path) > 1:
        record["path"] = list(spot.path)
    return record
