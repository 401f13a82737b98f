"""Puts the sections of a report in order. Every output renders these same chapters."""

import pkgutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from operator import attrgetter
from typing import TypeVar

from dlprof.analysis.views import measured_views
from dlprof.records import schema
from dlprof.records.run import FIX, Run
from dlprof.reports import sections, sweep, words
from dlprof.reports.blocks import (
    LOADERS,
    Block,
    Chart,
    Layout,
    LoaderSection,
    RunSection,
    Section,
    SweepSection,
)

Subject = TypeVar("Subject", LoaderSection, RunSection, SweepSection)
# A browser takes long over each chart, so a sweep's further jobs have only their text.
JOBS_DRAWN = 12


@dataclass(frozen=True)
class FilledSection:
    """A section's blocks for one report, and how to lay them out."""

    title: str
    blocks: list[Block]
    is_detail: bool  # shown on the page, but not in the terminal
    is_wide: bool
    is_conclusion: bool


@dataclass(frozen=True)
class Chapter:
    """A group of sections about one loader, one job or the whole run."""

    title: str
    parts: list[FilledSection]
    is_loader: bool = False


def run_chapters(run: Run) -> list[Chapter]:
    layout, own = layout_of(run), _sections(RunSection)
    before = _parts(((each, each.blocks(run)) for each in own if each.order < LOADERS), layout)
    after = _parts(((each, each.blocks(run)) for each in own if each.order >= LOADERS), layout)
    return [Chapter("", before), *_loaders(run, layout), Chapter("The whole run", after)]


def headline_blocks(run: Run) -> dict[str, list[Block]]:
    """Return the blocks of the run and of its main loader only, by section title."""
    chapters = run_chapters(run)
    headline = next((each for each in chapters if each.is_loader), None)
    own = (each for each in chapters if each is headline or not each.is_loader)
    return {part.title: part.blocks for chapter in own for part in chapter.parts}


def sweep_chapters(runs: list[Run], best: Run | None) -> list[Chapter]:
    """Return a sweep's chapters. Any run may be an outline, but a whole `best` shows more."""
    chapters = []
    for nth, run in enumerate(runs):
        own = (each for each in _sections(RunSection) if each.jobs == "each")
        filled = ((each, each.blocks(run)) for each in own)
        if nth >= JOBS_DRAWN:
            filled = ((each, _without_charts(blocks)) for each, blocks in filled)
        chapters.append(Chapter(sweep.short_title(run), _parts(filled, "sweep")))
    together = ((each, each.blocks(runs)) for each in _sections(SweepSection))
    chapters.append(Chapter("All jobs", _parts(together, "sweep")))
    if best:
        job = f"Job {best.directory.name}"
        chapters += _loaders(best, "sweep", f"{job}, ")
        own = (each for each in _sections(RunSection) if each.jobs == "best")
        chapters.append(Chapter(job, _parts(((each, each.blocks(best)) for each in own), "sweep")))
    return chapters


def _loaders(run: Run, layout: Layout, prefix: str = "") -> Iterator[Chapter]:
    measured = measured_views(run)
    for nth, view in enumerate(measured):
        # A watched script's other loaders share its processes, and matter less.
        is_minor = nth > 0 and layout == "full" and run.origin.is_real_training
        filled = ((each, each.blocks(view)) for each in _sections(LoaderSection))
        parts = _parts(filled, "minor" if is_minor else layout)
        yield Chapter(prefix + words.loader_title(view), parts, is_loader=layout != "sweep")


def _parts(
    filled: Iterable[tuple[Subject, Iterable[Block]]], layout: Layout
) -> list[FilledSection]:
    parts = []
    for section, given in filled:
        if blocks := list(given):
            is_detail = layout not in section.terminal
            parts.append(
                FilledSection(
                    section.title, blocks, is_detail, section.is_wide, section.is_conclusion
                )
            )
    return parts


def _without_charts(blocks: Iterable[Block]) -> Iterable[Block]:
    return (block for block in blocks if not isinstance(block, Chart))


def layout_of(run: Run) -> Layout:
    if run.origin is FIX:
        return "fix"
    if run.select(schema.Rung):
        return "ladder"
    if run.select(schema.Candidate):
        return "tuning"
    return "sample" if run.select(schema.Latency) else "full"


def _sections(subject: type[Subject]) -> list[Subject]:
    return [each for each in all_sections() if isinstance(each, subject)]


@cache
def all_sections() -> list[Section]:
    """Return every section that a module in `sections/` declares, in their order."""
    names = (module.name for module in pkgutil.iter_modules(sections.__path__))
    modules = (import_module(f"{sections.__name__}.{name}") for name in names)
    found = (each for module in modules for each in vars(module).values())
    return sorted((each for each in found if isinstance(each, Section)), key=attrgetter("order"))
