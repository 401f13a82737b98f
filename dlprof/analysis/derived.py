"""Derives a run's verdict, findings and predictions from its other records, at any later time."""

import math
from dataclasses import replace

from dlprof.analysis.conclusion import complete_run
from dlprof.analysis.diagnosis import ONE_OFF, diagnose
from dlprof.analysis.diagnosis.case import HANDOVER_ALONE
from dlprof.analysis.diagnosis.verdict import verdict_from_outside
from dlprof.analysis.model.records import predictions
from dlprof.analysis.tuning import KEYS, SHORTFALL
from dlprof.analysis.views import view_of, views
from dlprof.analysis.wall_time import wall_time
from dlprof.config.sections import WhatIf
from dlprof.records import Record, schema, select
from dlprof.records.run import Run, summary_of

KINDS = ("verdict", "wall_time", "finding", "cost", "unchecked", "prediction", "what_if")


def derive(run: Run, what_if: WhatIf | None = None, predicts: bool = True) -> list[Record]:
    if outside := run.select(schema.Outside):
        return [verdict_from_outside(outside[0])]
    seen = list(views(run))
    if not seen or run.select(schema.Latency):  # workload=sample has no loader to judge
        return []
    what_if = what_if or WhatIf(**seen[0].config("what_if"))
    found = diagnose(run, seen)
    if not run.select(schema.Rung) and (whole := wall_time(seen[0], seen[1:])):
        found.append(whole)
    if run.select(schema.Candidate):
        gain = max(
            (each["speedup"] or 1.0 for each in run.select(schema.Recommendation)), default=1.0
        )
        left = (select(found, schema.Verdict)[0]["headroom"] or math.inf) / gain
        found = [
            *(each for each in select(found, schema.Finding) if _outlasts_tuning(each, left)),
            *(each | {"speedup": None} for each in select(found, schema.Cost)),
        ]
    has_limit = any(
        each["epoch_s"] and each["epoch_s"] * SHORTFALL > (each["expected_epoch_s"] or math.inf)
        for each in run.select(schema.Candidate)
    )
    return [*found, *(predictions(seen[0], what_if, has_limit) if predicts else ())]


def about_training(run: Run) -> Run:
    """Return a run whose headline is its training loader, judged, if any loader has a rate."""
    seen = [*views(run)] or [view_of(run, each) for each in run.select(schema.Result)]
    rated = [each for each in seen if each.result["samples_per_s"]]
    if not rated:
        return run
    training = max(
        rated, key=lambda e: (e.loader["is_training"], "precedes_training" not in e.loader)
    )
    body = [each for each in run.records if each["kind"] not in (*KINDS, "summary")]
    headed = replace(run, records=[*body, summary_of(training.result, "ok")])
    return replace(run, records=[*body, *derive(headed, predicts=False), headed.summary])


def _outlasts_tuning(finding: schema.Finding, headroom: float) -> bool:
    """Return whether a finding still applies after tuning, which left only `headroom`. Tuning has
    measured the settings whose effect a finding only estimates."""
    is_tuned = any(each.partition("=")[0] in KEYS.values() for each in finding["overrides"])
    is_steady = finding["speedup"] and finding["code"] != ONE_OFF
    return not is_steady or (not is_tuned and headroom >= HANDOVER_ALONE)


def rederive(run: Run, what_if: WhatIf | None = None, predicts: bool = True) -> Run:
    """Return a stored run, finished or not, with its derived records computed by current rules."""
    run = complete_run(run)
    body = [record for record in run.records if record["kind"] not in (*KINDS, "summary")]
    return replace(run, records=[*body, *derive(run, what_if, predicts), run.summary])
