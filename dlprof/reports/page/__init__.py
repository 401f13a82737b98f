"""Renders blocks as report.html: one file that needs no network."""

from base64 import b64encode
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jinja2

from dlprof import __version__, units
from dlprof.analysis.derived import rederive
from dlprof.config.options import flattened
from dlprof.config.sections import WhatIf
from dlprof.records.run import Run, read_run
from dlprof.records.writer import atomic_path
from dlprof.reports import contents, sweep, words
from dlprof.reports.blocks import Block, Chart, Failure, Figures, Findings, Lead, spans
from dlprof.reports.console import printable
from dlprof.reports.contents import FilledSection

FILE = "report.html"
MARK = "<title>dlprof"  # identifies the file as dlprof's
# The order of the conclusions, below the leads. Any other block comes last.
TOP = (Findings, Failure, Figures)


@dataclass(frozen=True)
class Card:
    title: str
    blocks: list[Block]
    is_wide: bool = False


def write_page(directory: Path, runs: list[Run], is_sweep: bool, what_if: WhatIf | None) -> None:
    """Write the page of a run or sweep. A sweep's page also reports on its best job in full."""
    best = sweep.best(runs) or runs[0]
    run = rederive(read_run(best.directory), what_if) if best.is_outline else best
    chapters = contents.sweep_chapters(runs, run) if is_sweep else contents.run_chapters(run)
    parts = [part for chapter in chapters for part in chapter.parts]
    leads = [block for part in parts for block in part.blocks if isinstance(block, Lead)]
    top = [block for part in parts if part.is_conclusion for block in part.blocks]
    cards = [[card for part in each.parts for card in _cards(part)] for each in chapters]
    has_charts = any(isinstance(block, Chart) for part in parts for block in part.blocks)
    content = _template().render(
        title="/".join(directory.absolute().parts[-2:]),
        version=__version__,
        header=run.header,
        leads=leads,
        top=[block for kind in TOP for block in top if isinstance(block, kind)],
        remarks=[block for block in top if not isinstance(block, (*TOP, Lead))],
        chapters=[(each.title, own) for each, own in zip(chapters, cards, strict=True) if own],
        tables={
            "Config": _rows(run.header["config"]),
            "Environment": _rows(run.header["environment"]),
        },
        plotly=_plotly_source() if has_charts else "",
    )
    with atomic_path(directory / FILE) as draft:
        draft.write_text(content, encoding="utf-8", errors="backslashreplace")


def _cards(part: FilledSection) -> Iterator[Card]:
    if part.is_conclusion:
        return
    own: list[Block] = []
    for block in part.blocks:
        if isinstance(block, Chart) and block.title:
            yield Card(block.title, [block])
        elif not isinstance(block, Lead):
            own.append(block)
    if own:
        yield Card(part.title, own, part.is_wide)


def _template() -> jinja2.Template:
    def finalize(value: Any) -> Any:
        return printable(value) if type(value) is str else value

    environment = jinja2.Environment(
        autoescape=True,
        finalize=finalize,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.globals.update(
        kind=lambda block: type(block).__name__,
        spans=spans,
        state=words.state,
        units=units,
        base64=b64encode,
    )
    return environment.from_string(
        Path(__file__).with_name("page.html.jinja").read_text(encoding="utf-8")
    )


def _plotly_source() -> str:
    """Read plotly.min.js without importing plotly, which takes longer than making the page."""
    spec = find_spec("plotly")
    assert spec and spec.origin
    return (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_text(encoding="utf-8")


def _rows(values: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [(key, units.setting(value)[:500]) for key, value in flattened(dict(values)).items()]
