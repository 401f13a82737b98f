"""report.html: one file that needs no network."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jinja2

from dlprof import __version__, units
from dlprof.analysis.derived import refreshed
from dlprof.analysis.views import View, views
from dlprof.config.options import flattened
from dlprof.config.what_if import WhatIf
from dlprof.records import Record
from dlprof.records.files import drafted
from dlprof.records.run import Run, read_run
from dlprof.reports import loads, sweep, tuning, words
from dlprof.reports.console import printable
from dlprof.reports.page import jobs, loader, workloads

FILE = "report.html"
MARK = "<title>dlprof"  # by which the file is known again
LOADERS_SHOWN = 4
ERROR_LENGTH = 8000
SWEPT_WORKLOADS_SHOWN = 12


def write_page(directory: Path, runs: list[Run], is_sweep: bool, what_if: WhatIf | None) -> None:
    """A sweep's page also has all there is on its best job."""
    best = sweep.best(runs) or runs[0]
    run = refreshed(read_run(best.directory), what_if) if best.is_outline else best
    seen = [view for view in views(run) if view.result["batches"]]
    chapters = [("All jobs", list(jobs.panels(runs)))] * is_sweep
    for each in runs[:SWEPT_WORKLOADS_SHOWN] if is_sweep else [run]:
        chapters.append((sweep.short_title(each), list(workloads.panels(each))))
    for nth, view in enumerate(seen[:LOADERS_SHOWN]):
        panels = [panel for make in loader.PANELS if (panel := make(view))]
        title = f"Job {run.directory.name}, " * is_sweep + words.loader_title(view)
        chapters.append((title, panels + ([] if nth else list(workloads.predictions(run)))))
    content = _template().render(
        title="/".join(directory.absolute().parts[-2:]),
        version=__version__,
        header=run.header,
        lead=sweep.lead(runs) if is_sweep else loads.lead(run),
        verdicts=run.select("recommendation") or run.select("verdict"),
        applying=[
            row
            for r in run.select("recommendation")
            if r["overrides"]
            for row in tuning.how_to_apply(run, r)
        ],
        findings=[each | {"weight": words.weight(each, run)} for each in run.select("finding")],
        remarks=[note[:2] for note in sweep.footnotes(runs)] if is_sweep else _remarks(run, seen),
        failures=[_failure(each, is_sweep) for each in runs if each.summary["status"] != "ok"],
        figures=_figures(seen[0]) if seen else [],
        chapters=[(title, panels) for title, panels in chapters if panels],
        tables={
            "Config": _rows(run.header["config"]),
            "Environment": _rows(run.header["environment"]),
        },
        plotly=_plotly_source() if any(p.figure for _, panels in chapters for p in panels) else "",
    )
    with drafted(directory / FILE) as draft:
        draft.write_text(content, encoding="utf-8", errors="backslashreplace")


def _template() -> jinja2.Template:
    def finalize(value: Any) -> Any:
        return printable(value) if type(value) is str else value

    environment = jinja2.Environment(
        autoescape=True, finalize=finalize, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(
        Path(__file__).with_name("page.html.jinja").read_text(encoding="utf-8")
    )


def _plotly_source() -> str:
    """Read from its package, which takes longer to import than the page does to make."""
    spec = find_spec("plotly")
    assert spec and spec.origin
    return (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_text(encoding="utf-8")


def _figures(view: View) -> list[tuple[str, str, str]]:
    result, interval = view.result, view.result["samples_per_s_ci95"]
    bounds = units.interval(interval) if interval else ""
    step = (
        f"a step takes {units.seconds(result['step_mean_s'])}"
        if result["step_mean_s"]
        else "there is no step"
    )
    added = result["memory_increase_bytes"]
    return [
        (
            "samples/s",
            units.number(result["samples_per_s"]),
            bounds if result["steady"] else "not a steady rate",
        ),
        ("waiting for data", units.percent(result["wait_share"]), step),
        (
            "first batch",
            units.seconds(result["first_batch_s"]),
            f"iter() takes {units.seconds(result['iter_s'])}",
        ),
        (
            "peak memory",
            units.size(result["peak_memory_bytes"]),
            f"{units.size(added)} for the loader" * bool(added),
        ),
    ]


def _remarks(run: Run, seen: list[View]) -> list[tuple[str, str]]:
    notes = [
        *run.select("note", loader=None),
        *(note for view in seen for note in view.select("note")),
    ]
    changes = (run.header.get("rerun_of") or {}).get("changes", [])
    return [
        *(("Note", note["message"]) for note in notes),
        *(("Not checked", words.gap(gap)) for gap in run.select("unchecked")),
        *(("Changed", words.difference(change)) for change in changes),
    ]


def _failure(run: Run, is_sweep: bool) -> Record:
    headline, _, evidence = (run.summary["error"] or "").partition("\n")
    who = f"Job {run.directory.name} ({words.settings(run.swept)})" if is_sweep else "The run"
    state = words.state(run.summary["status"])
    return {"title": f"{who} {state}", "headline": headline, "evidence": evidence[:ERROR_LENGTH]}


def _rows(values: Record) -> list[tuple[str, str]]:
    return [(key, units.setting(value)[:500]) for key, value in flattened(values).items()]
