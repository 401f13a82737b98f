"""The panels that compare a sweep's jobs."""

from collections.abc import Iterator
from typing import Any

from dlprof import units
from dlprof.records import group
from dlprof.records.run import Run
from dlprof.reports import sweep, words
from dlprof.reports.page.loader import start_up_parts
from dlprof.reports.page.panels import (
    COLOURS,
    Panel,
    amounts,
    bars,
    errors,
    figure,
    in_mib,
    label,
    named,
)

# With more lines than this, a chart shows its jobs as points.
MAX_LINES = 8
JOBS_IN_BARS = 24


def panels(runs: list[Run]) -> Iterator[Panel]:
    rated = [run for run in runs if run.is_rated]
    keys = [key for key in sweep.swept_keys(runs) if len(_values(runs, key)) > 1]
    if rated:
        yield from (_against(key, rated, runs) for key in keys)
    if rated and len(keys) >= 2:
        across, down, *others = sorted(keys, key=lambda key: -len(_values(runs, key)))
        yield _heat_map(rated, runs, across, down, is_best=bool(others))
    if weighed := [run for run in rated if run.summary["peak_memory_bytes"]]:
        yield _against_memory(weighed)
    if started := [run for run in rated if run.summary["first_batch_s"]]:
        yield _start_up(started)
    headers, rows = sweep.job_rows(runs)
    marks = {
        n: "best" if row[-1] == "best" else "failed"
        for n, row in enumerate(rows)
        if row[-1] not in ("", "≈ best")
    }
    left = (*range(len(sweep.swept_keys(runs)) + 1), len(headers) - 1)
    yield Panel("Jobs", headers=headers, rows=rows, left=left, marks=marks, is_wide=True)


def _value(run: Run, key: str) -> str:
    return units.setting(run.swept.get(key))


def _values(runs: list[Run], key: str) -> list[str]:
    values: list[Any] = [run.swept.get(key) for run in runs]
    is_numeric = all(type(value) in (int, float) for value in values)
    return list(dict.fromkeys(map(units.setting, sorted(values) if is_numeric else values)))


def _hover(run: Run) -> str:
    lines = [label(f"{key}={_value(run, key)}") for key in run.swept]
    return "<br>".join([*lines, f"{words.rate(run.summary)} samples/s"])


def _against(key: str, rated: list[Run], runs: list[Run]) -> Panel:
    values = _values(runs, key)
    jobs = ({"rest": sweep.short_title(run, without=key), "run": run} for run in rated)
    lines = {rest: [job["run"] for job in own] for rest, own in group(jobs, "rest").items()}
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
                    "symbol": ["circle" + "-open" * (not run.summary["steady"]) for run in own],
                },
                "x": [values.index(_value(run, key)) + aside for run in own],
                "y": [run.summary["samples_per_s"] for run in own],
                "error_y": errors([run.summary for run in own]),
                "hovertext": list(map(_hover, own)),
                "hoverinfo": "text",
            }
        )
    has_unsteady = not all(run.summary["steady"] for run in rated)
    caption = "With 95% intervals." + " Open points are not steady rates." * has_unsteady
    x = named(values, key, range=[-0.4, len(values) - 0.6])
    return Panel(f"Throughput against {key}", caption, figure(traces, x, amounts("samples/s")))


def _heat_map(rated: list[Run], runs: list[Run], across: str, down: str, is_best: bool) -> Panel:
    columns, rows = _values(runs, across), _values(runs, down)
    rates: list[list[float | None]] = [[None] * len(columns) for _ in rows]
    for run in sorted(rated, key=lambda run: run.summary["samples_per_s"]):
        row, column = rows.index(_value(run, down)), columns.index(_value(run, across))
        rates[row][column] = run.summary["samples_per_s"]
    trace = {
        "type": "heatmap",
        "z": rates,
        "text": [[units.number(rate) for rate in row] for row in rates],
        "texttemplate": "%{text}" * (len(columns) <= 12),
        "hoverinfo": "text",
        "colorscale": [[0, "#eef3fb"], [1, COLOURS[0]]],
        "colorbar": {"thickness": 10, "outlinewidth": 0},
        "xgap": 2,
        "ygap": 2,
    }
    caption = "Samples/s" + ", the best over the other keys" * is_best + "."
    return Panel(
        "Throughput by both keys",
        caption,
        figure([trace], named(columns, across), named(rows, down)),
    )


def _against_memory(runs: list[Run]) -> Panel:
    winner = sweep.best(runs)
    trace = {
        "mode": "markers+text" if len(runs) <= JOBS_IN_BARS else "markers",
        "x": [in_mib(run.summary["peak_memory_bytes"]) for run in runs],
        "y": [run.summary["samples_per_s"] for run in runs],
        "text": [label(run.directory.name) for run in runs],
        "textposition": "middle right",
        "marker": {"size": 9, "color": [COLOURS[2 * (run is winner)] for run in runs]},
        "hovertext": list(map(_hover, runs)),
        "hoverinfo": "text",
    }
    caption = "By job. Up and to the left is better."
    return Panel(
        "Throughput against memory",
        caption,
        figure([trace], amounts("peak MiB"), amounts("samples/s")),
    )


def _start_up(runs: list[Run]) -> Panel:
    slowest = sorted(runs, key=lambda run: -run.summary["first_batch_s"])[:JOBS_IN_BARS]
    shown = runs if len(runs) <= JOBS_IN_BARS else slowest
    parts = [start_up_parts(run.summary) for run in shown]
    series = {name: [each[name] for each in parts] for name in parts[0]}
    caption = (
        "Up to the first batch" + f", for the {len(shown)} slowest jobs" * (shown is slowest) + "."
    )
    return Panel(
        "Start-up", caption, bars([sweep.short_title(run) for run in shown], series, "seconds")
    )
