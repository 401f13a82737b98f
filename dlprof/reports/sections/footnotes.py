"""What to know about a sweep's table, and about single jobs in it."""

from collections.abc import Iterator
from datetime import datetime

from dlprof.analysis.views import views
from dlprof.errors import first_line
from dlprof.records import schema
from dlprof.records.run import Run
from dlprof.reports import sweep
from dlprof.reports.blocks import (
    Block,
    Cell,
    Facts,
    Span,
    Tone,
)
from dlprof.reports.section import SweepSection

JOBS_NAMED = 12


def footnotes(runs: list[Run]) -> Iterator[Block]:
    winner = sweep.best(runs)
    rows = [*_legend(runs, winner), *_notes(runs, winner)]
    for run in runs:
        if error := run.summary["error"]:
            rows.append((f"Job {run.directory.name}", Span(first_line(error), "error")))
    if rows:
        yield Facts(rows)


def _legend(runs: list[Run], winner: Run | None) -> Iterator[tuple[str, Cell]]:
    if any(loader["sample_data"] for run in runs for loader in run.select(schema.Loader)):
        yield "Data", "Generated sample data. Measure your own with dataset.root=DIR."
    if winner and winner.result:
        single = " of one process; measure.repeats=3 adds run-to-run noise"
        yield "±", f"95% interval{single if winner.result.get('repeats', 1) == 1 else ''}."
    if winner and any(sweep.overlaps(run, winner) for run in runs if run is not winner):
        yield "≈ best", "Its interval overlaps that of the best."
    if any(run.summary["samples_per_s"] and not run.summary["steady"] for run in runs):
        yield "~", "Not a steady-state rate."
    if together := _simultaneous(runs):
        warning = (
            f"Jobs {', '.join(together[:JOBS_NAMED])} ran at the same time on one machine, so they "
            "measured each other. Run one at a time, or give each a machine of its own."
        )
        yield "Warning", Span(warning, "alarm")


def _notes(runs: list[Run], winner: Run | None) -> Iterator[tuple[str, Cell]]:
    """Each kind once, with the other jobs that have it."""
    by_code: dict[str, dict[str, schema.Finding | schema.Note]] = {}
    for run in runs:
        found = [] if run is winner else run.select(schema.Finding)
        remarks: list[schema.Finding | schema.Note] = []
        remarks += [each for each in found if each["severity"] == "critical"]
        remarks += [note for view in views(run) for note in view.select(schema.Note)]
        remarks += run.select(schema.Note, loader=None)
        for remark in remarks:
            by_code.setdefault(remark["code"], {})[run.directory.name] = remark
    for by_job in by_code.values():
        job, *others = by_job
        listed = others if len(others) <= JOBS_NAMED else [*others[:JOBS_NAMED], "..."]
        also = f" (Similar: {', '.join(listed)}.)" if others else ""
        tone: Tone = "error" if by_job[job]["kind"] == "finding" else "caution"
        yield f"Job {job}", Span(by_job[job]["message"] + also, tone)


def _simultaneous(runs: list[Run]) -> list[str]:
    spans = sorted(
        (
            run.header["environment"]["host"],
            datetime.fromisoformat(run.header["started"]),
            datetime.fromisoformat(ending),
            nth,
        )
        for nth, run in enumerate(runs)
        if (ending := run.summary["ended"])
    )
    together: set[int] = set()
    latest: dict[str, tuple[datetime, int]] = {}  # by host: the end that reaches furthest
    for host, started, ended, nth in spans:
        if host in latest and started < latest[host][0]:
            together |= {nth, latest[host][1]}
        latest[host] = max(latest.get(host, (ended, nth)), (ended, nth))
    return [runs[nth].directory.name for nth in sorted(together)]


SECTION = SweepSection("Notes", 40, footnotes, is_conclusion=True)
