"""A sweep as one table."""

from collections.abc import Iterator

from dlprof import units
from dlprof.records.run import Run
from dlprof.reports import sweep
from dlprof.reports.blocks import (
    Block,
    Table,
    Tone,
)
from dlprof.reports.section import SweepSection


def jobs(runs: list[Run]) -> Iterator[Block]:
    keys, winner = sweep.swept_keys(runs), sweep.best(runs)
    has_step = any(run.result and run.result["step_mean_s"] for run in runs)
    rows = []
    tones: dict[int, Tone] = {}
    for nth, run in enumerate(runs):
        summary = run.summary
        row = [run.directory.name, *(units.setting(run.swept.get(key)) for key in keys)]
        row.append(sweep.rate(run))
        if has_step:
            row.append(units.percent(summary["wait_share"]))
        row += [units.seconds(summary["first_batch_s"]), units.size(summary["peak_memory_bytes"])]
        rows.append([*row, _mark(run, winner)])
        if run is winner or summary["status"] != "ok":
            tones[nth] = "good" if run is winner else "error"
    rates = ["samples/s", "waiting"] if has_step else ["samples/s"]
    headers = ["job", *sweep.short_names(keys), *rates, "first batch", "memory", ""]
    yield Table(headers, rows, left=(*range(len(keys) + 1), len(headers) - 1), tones=tones)


def _mark(run: Run, winner: Run | None) -> str:
    if run.summary["status"] != "ok":
        return run.summary["status"]
    if run is winner:
        return "best"
    return "≈ best" if winner and sweep.overlaps(run, winner) else ""


SECTION = SweepSection("Jobs", 30, jobs, is_wide=True)
