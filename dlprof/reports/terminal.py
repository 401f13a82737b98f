"""One run, for the terminal."""

from collections.abc import Iterable, Iterator

from rich.console import Group, RenderableType

from dlprof.analysis.views import View, views
from dlprof.records.run import Run
from dlprof.reports import dataset, ladder, sections, tuning, words
from dlprof.reports.console import labelled, spaced, text
from dlprof.reports.findings import diagnosis
from dlprof.reports.loads import loads
from dlprof.reports.sections import Section


def run_report(run: Run) -> RenderableType:
    remarks = [("Note", text(n["message"], "yellow")) for n in run.select("note", loader=None)]
    parts = [*dataset.overview(run), *loads(run), *_loaders(run)]
    parts += map(ladder.ceiling, run.select("ceiling"))
    ending = [
        *diagnosis(run),
        *tuning.what_if(run),
        *tuning.candidates(run),
        *tuning.recommendation(run),
    ]
    return spaced([*parts, labelled(remarks) if remarks else None, failure(run), *ending])


def _loaders(run: Run) -> Iterator[RenderableType]:
    measured = [view for view in views(run) if view.result["batches"]]
    if run.select("rung"):
        yield from _shown(measured, [sections.title])
        yield from ladder.ladder(run)
        yield from _shown(measured, [sections.notes])
    elif run.select("candidate"):
        yield from _shown(
            measured, [sections.title, sections.headline, sections.stages, sections.notes]
        )
    elif run.select("latency"):  # there was no loader to report on
        yield from _shown(measured, [sections.title])
        yield from dataset.latency({"time": run})
        yield from _shown(measured, [sections.hot_lines, sections.slow_samples, sections.notes])
    else:
        # A watched script's other loaders share its processes, and matter less.
        yield from _shown(measured[:1], sections.FULL)
        yield from _shown(
            measured[1:], sections.BRIEF if "watched" in run.header else sections.FULL
        )


def _shown(measured: list[View], wanted: Iterable[Section]) -> Iterator[RenderableType]:
    return (part for view in measured for section in wanted if (part := section(view)))


def failure(run: Run) -> RenderableType | None:
    status, error = run.summary["status"], run.summary["error"]
    if status == "ok":
        return None
    headline, _, evidence = (error or "").partition("\n")
    headline = headline or f"the run {words.state(status)}."
    title = text(f"{status.upper()}: {headline}", "bold red")
    return Group(title, text(evidence)) if evidence else title
