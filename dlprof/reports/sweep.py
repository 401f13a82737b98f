"""A sweep, as one table for the terminal and as results.csv."""

import csv
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from rich.console import RenderableType

from dlprof import units
from dlprof.analysis.views import views
from dlprof.errors import first_line
from dlprof.records import Record
from dlprof.records.files import drafted
from dlprof.records.run import Run
from dlprof.reports import dataset, words
from dlprof.reports.console import console, labelled, spaced, table, text
from dlprof.reports.findings import diagnosis
from dlprof.reports.loads import loads

SIDE_BY_SIDE = 6
CSV_MARK = "samples_per_s_ci95_low"  # a column by which the file is known again
CSV_KEYS = (
    "images_per_s",
    *("steady", "stop_reason", "samples", "batches", "wait_share", "dataset_build_s", "iter_s"),
    *("first_batch_s", "peak_pss_bytes", "peak_shm_bytes", "peak_memory_bytes"),
    *("memory_increase_bytes", "error"),
)


def job_title(number: int, jobs: int | None, swept: dict[str, Any]) -> str:
    return f"[{number + 1}/{jobs or '?'}] {words.settings(swept)}".strip()


def announce(title: str, run: Run) -> None:
    """One line as a job ends, and its whole error if it has one."""
    summary, screen = run.summary, console(sys.stderr)
    ending = f"{words.rate(summary)} samples/s" if run.is_rated else summary["status"]
    with suppress(OSError):
        screen.print(text(f"{title}: {ending}"), soft_wrap=True)
        if summary["error"]:
            screen.print(text(summary["error"], "red"), soft_wrap=True)


def best(runs: list[Run]) -> Run | None:
    """A rate that is not steady competes only where none is."""
    rated = [run for run in runs if run.is_rated]
    return max(
        rated, key=lambda run: (run.summary["steady"], run.summary["samples_per_s"]), default=None
    )


def lead(runs: list[Run]) -> str:
    if (winner := best(runs)) is None:
        return f"A sweep of {units.count(len(runs), 'job')}."
    which = words.settings(winner.swept) or f"job {winner.directory.name}"
    rate = words.rate(winner.summary)
    return f"The best of {units.count(len(runs), 'job')} is {which}, at {rate} samples/s."


def short_title(run: Run, without: str = "") -> str:
    names = dict(zip(run.swept, _short_names(list(run.swept)), strict=True))
    return ",".join(
        f"{names[key]}={units.setting(v)}" for key, v in run.swept.items() if key != without
    )


def job_rows(runs: list[Run]) -> tuple[list[str], list[list[str]]]:
    keys, winner = swept_keys(runs), best(runs)
    has_step = any(run.summary.get("step_mean_s") for run in runs)
    rows = []
    for run in runs:
        summary = run.summary
        mark = "best" if run is winner else "≈ best" if winner and _overlap(run, winner) else ""
        rows.append(
            [
                run.directory.name,
                *(units.setting(run.swept.get(key)) for key in keys),
                words.rate(summary),
                *[units.percent(summary.get("wait_share"))] * has_step,
                units.seconds(summary.get("first_batch_s")),
                units.size(summary.get("peak_memory_bytes")),
                mark if summary["status"] == "ok" else summary["status"],
            ]
        )
    figures = ["samples/s", *["waiting"] * has_step, "first batch", "memory"]
    return ["job", *_short_names(keys), *figures, ""], rows


def sweep_report(runs: list[Run]) -> RenderableType:
    headers, plain = job_rows(runs)
    styles = {"best": "bold green", "≈ best": "", "": ""}
    rows = [[text(cell, styles.get(row[-1], "red")) for cell in row] for row in plain]
    left = (*range(len(swept_keys(runs)) + 1), len(headers) - 1)
    titled = {" ".join(map(units.setting, run.swept.values())): run for run in runs}
    overviews = [part for run in runs for part in (*dataset.overview(run), *loads(run))]
    latencies = (
        dataset.latency(titled)
        if sum(bool(r.select("latency")) for r in runs) <= SIDE_BY_SIDE
        else ()
    )
    notes = labelled((name, text(line, style)) for name, line, style in footnotes(runs))
    ending = [text(lead(runs), "bold"), *diagnosis(winner)] if (winner := best(runs)) else []
    return spaced([*overviews, *latencies, table(headers, rows, left), notes, *ending])


def footnotes(runs: list[Run]) -> Iterator[tuple[str, str, str]]:
    """A label, a remark and its style."""
    winner = best(runs)
    if any(loader["sample_data"] for run in runs for loader in run.select("loader")):
        yield "Data", "Generated sample data. Measure your own with dataset.root=DIR.", ""
    if winner:
        single = " of one process; measure.repeats=3 adds run-to-run noise"
        yield "±", f"95% interval{single * (winner.summary.get('repeats', 1) == 1)}.", ""
    if winner and any(_overlap(run, winner) for run in runs if run is not winner):
        yield "≈ best", "Its interval overlaps that of the best.", ""
    if any(run.summary.get("samples_per_s") and not run.summary["steady"] for run in runs):
        yield "~", "Not a steady-state rate.", ""
    if together := _overlapping(runs):
        warning = (
            f"Jobs {', '.join(together[:12])} ran at the same time on one machine, so they "
            "measured each other. Run one at a time, or give each a machine of its own."
        )
        yield "Warning", warning, "bold red"
    by_code: dict[str, dict[str, Record]] = {}
    for run in runs:
        grave = run.select("finding", severity="critical") if run is not winner else []
        for note in (*grave, *(note for view in views(run) for note in view.select("note"))):
            by_code.setdefault(note["code"], {})[run.directory.name] = note
    for notes in by_code.values():
        job, *others = notes
        listed = ", ".join(others[:12] + ["..."] * (len(others) > 12))
        also = f" (Similar: {listed}.)" if others else ""
        yield (
            f"Job {job}",
            notes[job]["message"] + also,
            "red" if "severity" in notes[job] else "yellow",
        )
    for run in (run for run in runs if run.summary["error"]):
        yield f"Job {run.directory.name}", first_line(run.summary["error"]), "red"


def write_csv(path: Path, runs: list[Run]) -> None:
    keys, winner = swept_keys(runs), best(runs)
    rates = ("samples_per_s", "samples_per_s_ci95_low", "samples_per_s_ci95_high")
    with (
        drafted(path) as draft,
        draft.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(
            map(_cell, ["job", *keys, "status", "best", *rates, *CSV_KEYS, "sample_data"])
        )
        for run in runs:
            summary = run.summary | {"error": first_line(run.summary["error"])}
            row = [run.directory.name, *(run.swept.get(key, "") for key in keys)]
            row += [summary["status"], run is winner, summary.get("samples_per_s")]
            row += summary.get("samples_per_s_ci95") or [None, None]
            row += [summary.get(key) for key in CSV_KEYS]
            row.append(any(loader["sample_data"] for loader in run.select("loader")))
            writer.writerow(map(_cell, row))


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r\n"))
    return f"'{value}" if is_formula else value


def _overlapping(runs: list[Run]) -> list[str]:
    spans: list[Any] = sorted(
        (
            run.header["environment"]["host"],
            *map(datetime.fromisoformat, (run.header["started"], ended)),
            nth,
        )
        for nth, run in enumerate(runs)
        if (ended := run.summary.get("ended"))
    )
    together: set[int] = set()
    latest: dict[str, tuple[datetime, int]] = {}  # by host: the end that reaches furthest
    for host, started, ended, nth in spans:
        if host in latest and started < latest[host][0]:
            together |= {nth, latest[host][1]}
        latest[host] = max(latest.get(host, (ended, nth)), (ended, nth))
    return [runs[nth].directory.name for nth in sorted(together)]


def swept_keys(runs: list[Run]) -> list[str]:
    return list(dict.fromkeys(key for run in runs for key in run.swept))


def _short_names(keys: list[str]) -> list[str]:
    """`loader.num_workers` is `num_workers`, unless another key ends alike."""
    endings = Counter(key.rpartition(".")[2] for key in keys)
    return [
        key if endings[end := key.rpartition(".")[2]] > 1 or end[0] == "_" else end for key in keys
    ]


def _overlap(run: Run, winner: Run) -> bool:
    ours, theirs = (each.summary.get("samples_per_s_ci95") for each in (run, winner))
    is_alike = run.summary["status"] == "ok" and run.summary["steady"] == winner.summary["steady"]
    return bool(is_alike and ours and theirs and ours[1] >= theirs[0])
