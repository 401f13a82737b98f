"""The sections that set a sweep's jobs side by side."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from dlprof import units
from dlprof.analysis.views import views
from dlprof.errors import first_line
from dlprof.records import group, schema
from dlprof.records.run import Run
from dlprof.reports import sweep, words
from dlprof.reports.blocks import (
    Block,
    Cell,
    Chart,
    Facts,
    Lead,
    Span,
    SweepSection,
    Table,
    Tone,
)
from dlprof.reports.charts import (
    COLOURS,
    bars,
    category_axis,
    error_bars,
    figure,
    in_mib,
    label,
    zero_based_axis,
)


def best_job(runs: list[Run]) -> Iterator[Block]:
    if winner := sweep.best(runs):
        which = words.settings(winner.swept) or f"job {winner.directory.name}"
        jobs = units.count(len(runs), "job")
        yield Lead(f"The best of {jobs} is {which}, at {sweep.rate(winner)} samples/s.")


BEST_JOB = SweepSection("The best job", 50, best_job)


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


JOBS = SweepSection("Jobs", 30, jobs, is_wide=True)


# With more lines than this, a chart shows its jobs as points.
MAX_LINES = 8
JOBS_IN_BARS = 24


def job_charts(runs: list[Run]) -> Iterator[Block]:
    rated = [run for run in runs if run.rate]
    if not rated:
        return
    keys = [key for key in sweep.swept_keys(runs) if len(_values(runs, key)) > 1]
    yield from (_rate_chart(key, rated, runs) for key in keys)
    if len(keys) >= 2:
        across, down, *others = sorted(keys, key=lambda key: -len(_values(runs, key)))
        yield _heat_map(rated, runs, across, down, is_best=bool(others))
    if weighed := [run for run in rated if run.summary["peak_memory_bytes"]]:
        yield _against_memory(weighed)
    if started := [run for run in rated if run.summary["first_batch_s"]]:
        yield _start_up(started)


def _value(run: Run, key: str) -> str:
    return units.setting(run.swept.get(key))


def _values(runs: list[Run], key: str) -> list[str]:
    values: list[Any] = [run.swept.get(key) for run in runs]
    is_numeric = all(type(value) in (int, float) for value in values)
    return list(dict.fromkeys(map(units.setting, sorted(values) if is_numeric else values)))


def _hover(run: Run) -> str:
    lines = [label(f"{key}={_value(run, key)}") for key in run.swept]
    return "<br>".join([*lines, f"{sweep.rate(run)} samples/s"])


def _rate_chart(key: str, rated: list[Run], runs: list[Run]) -> Chart:
    values = _values(runs, key)
    lines = group(rated, lambda run: sweep.short_title(run, without=key))
    is_ordered = len(lines) <= MAX_LINES and type(rated[0].swept.get(key)) in (int, float)
    lines = lines if len(lines) <= MAX_LINES else {"": rated}
    traces = []
    for nth, (name, own) in enumerate(lines.items()):
        own = sorted(own, key=lambda run: values.index(_value(run, key)))
        aside = 0.04 * (nth - (len(lines) - 1) / 2)  # so that intervals do not cover each other
        traces.append(
            {
                "name": label(name),
                "mode": "lines+markers" if is_ordered else "markers",
                "marker": {
                    "size": 8,
                    "symbol": ["circle" if run.summary["steady"] else "circle-open" for run in own],
                },
                "x": [values.index(_value(run, key)) + aside for run in own],
                "y": [run.summary["samples_per_s"] for run in own],
                "error_y": error_bars([run.summary for run in own]),
                "hovertext": list(map(_hover, own)),
                "hoverinfo": "text",
            }
        )
    caption = "With 95% intervals."
    if not all(run.summary["steady"] for run in rated):
        caption += " Open points are not steady rates."
    x = category_axis(values, key, range=[-0.4, len(values) - 0.6])
    return Chart(
        figure(traces, x, zero_based_axis("samples/s")), caption, title=f"Throughput against {key}"
    )


def _heat_map(rated: list[Run], runs: list[Run], across: str, down: str, is_best: bool) -> Chart:
    columns, rows = _values(runs, across), _values(runs, down)
    rates: list[list[float | None]] = [[None] * len(columns) for _ in rows]
    for run in sorted(rated, key=lambda run: run.rate or 0.0):
        row, column = rows.index(_value(run, down)), columns.index(_value(run, across))
        rates[row][column] = run.summary["samples_per_s"]
    trace = {
        "type": "heatmap",
        "z": rates,
        "text": [[units.number(rate) for rate in row] for row in rates],
        "texttemplate": "%{text}" if len(columns) <= 12 else "",
        "hoverinfo": "text",
        "colorscale": [[0, "#eef3fb"], [1, COLOURS[0]]],
        "colorbar": {"thickness": 10, "outlinewidth": 0},
        "xgap": 2,
        "ygap": 2,
    }
    caption = "Samples/s, the best over the other keys." if is_best else "Samples/s."
    chart = figure([trace], category_axis(columns, across), category_axis(rows, down))
    return Chart(chart, caption, title="Throughput by both keys")


def _against_memory(runs: list[Run]) -> Chart:
    winner = sweep.best(runs)
    trace = {
        "mode": "markers+text" if len(runs) <= JOBS_IN_BARS else "markers",
        "x": [in_mib(run.summary["peak_memory_bytes"]) for run in runs],
        "y": [run.summary["samples_per_s"] for run in runs],
        "text": [label(run.directory.name) for run in runs],
        "textposition": "middle right",
        "marker": {"size": 9, "color": [COLOURS[2 if run is winner else 0] for run in runs]},
        "hovertext": list(map(_hover, runs)),
        "hoverinfo": "text",
    }
    caption = "By job. Up and to the left is better."
    chart = figure([trace], zero_based_axis("peak MiB"), zero_based_axis("samples/s"))
    return Chart(chart, caption, title="Throughput against memory")


def _start_up(runs: list[Run]) -> Chart:
    caption = "Up to the first batch."
    if len(runs) > JOBS_IN_BARS:
        runs = sorted(runs, key=lambda run: -(run.summary["first_batch_s"] or 0.0))[:JOBS_IN_BARS]
        caption = f"Up to the first batch, for the {len(runs)} slowest jobs."
    parts = [words.start_up_parts(run.result) for run in runs if run.result]
    series = {name: [each[name] for each in parts] for name in parts[0]}
    names = [sweep.short_title(run) for run in runs]
    return Chart(bars(names, series, "seconds"), caption, title="Start-up")


JOB_CHARTS = SweepSection("Charts", 20, job_charts)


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
    """Yield each kind of note or critical finding once, and list the other jobs that have it."""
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


FOOTNOTES = SweepSection("Notes", 40, footnotes, is_conclusion=True)
