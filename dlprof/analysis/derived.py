"""The records that follow from a run's others, and so can be worked out again at any time."""

from dataclasses import replace

from dlprof.analysis.conclusion import completed
from dlprof.analysis.diagnosis import diagnose
from dlprof.analysis.model.records import predictions
from dlprof.analysis.views import views
from dlprof.records import Record
from dlprof.records.run import Run
from dlprof.what_if import WhatIf

KINDS = ("verdict", "finding", "unchecked", "prediction", "what_if")


def derive(run: Run, what_if: WhatIf | None = None, predicts: bool = True) -> list[Record]:
    seen = list(views(run))
    if not seen or run.select("latency"):  # workload=sample has no loader to judge
        return []
    what_if = what_if or WhatIf(**seen[0].config("what_if"))
    return [*diagnose(run, seen), *(predictions(seen[0], what_if) if predicts else ())]


def refreshed(run: Run, what_if: WhatIf | None = None, predicts: bool = True) -> Run:
    """A stored run, however it ended, under today's rules."""
    run = completed(run)
    body = [record for record in run.records if record["kind"] not in (*KINDS, "summary")]
    return replace(run, records=[*body, *derive(run, what_if, predicts), run.summary])
