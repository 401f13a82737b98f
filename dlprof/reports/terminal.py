"""Renders blocks for the terminal."""

from collections.abc import Iterable, Sequence

import rich.table
from rich import box
from rich.columns import Columns
from rich.console import Group, RenderableType
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from dlprof import units
from dlprof.reports import words
from dlprof.reports.blocks import (
    Bar,
    Block,
    Cell,
    Chart,
    Code,
    Facts,
    Failure,
    Figures,
    Findings,
    Heading,
    Lead,
    Pictures,
    Sentence,
    Table,
    Tone,
    spans,
)
from dlprof.reports.console import text
from dlprof.reports.contents import Chapter

PATH_SHOWN = 4
STYLES: dict[Tone, str] = {
    "plain": "",
    "strong": "bold",
    "soft": "dim",
    "good": "bold green",
    "caution": "yellow",
    "error": "red",
    "alarm": "bold red",
    "bar": "cyan",
}
BAR_WIDTH = 72
# Each part has its own glyph, so that the bar can be read without colour.
BAR_PARTS = (("█", "red"), ("▓", "yellow"), ("▒", "magenta"), ("=", "green"))
SEVERITY_STYLES = {"critical": "bold red", "warning": "bold yellow", "info": "bold cyan"}


def report(chapters: Iterable[Chapter]) -> RenderableType:
    blocks: list[Block] = []
    for chapter in chapters:
        if chapter.is_loader:
            blocks.append(Heading(chapter.title))
        blocks += [block for part in chapter.parts if not part.is_detail for block in part.blocks]
    return rendered(blocks)


def rendered(blocks: Iterable[Block]) -> RenderableType:
    """Render the blocks, with an empty line before each."""
    shown = [each for each in map(_block, blocks) if each is not None]
    return Group(*(line for each in shown for line in ("", each)))


def _block(block: Block) -> RenderableType | None:
    match block:
        case Heading():
            return text(block.text, "bold underline")
        case Sentence():
            return text(block.text, STYLES[block.tone])
        case Code():
            lines = (text(f"  {line}\n") for line in block.text.splitlines())
            unwrapped = Segments(Segment(line.plain, Style(color="cyan")) for line in lines)
            return Group(text(block.caption, "bold"), unwrapped)
        case Lead():
            return text(block.text, STYLES["good" if block.is_good else "strong"])
        case Facts():
            return _facts(block.rows)
        case Table():
            return Group(text(block.title, "bold"), _table(block)) if block.title else _table(block)
        case Bar():
            return _bar(block)
        case Findings():
            return _findings(block)
        case Failure():
            headline = block.headline or f"the run {words.state(block.status)}."
            title = text(f"{block.status.upper()}: {headline}", STYLES["alarm"])
            return Group(title, text(block.evidence)) if block.evidence else title
        case Chart() | Figures() | Pictures():
            return None


def _cell(cell: Cell) -> Text:
    return Text.assemble(*(text(span.text, STYLES[span.tone]) for span in spans(cell)))


def _facts(rows: Sequence[tuple[str, Cell]]) -> RenderableType:
    grid = rich.table.Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for label, value in rows:
        grid.add_row(text(label), _cell(value))
    return grid


def _table(block: Table) -> RenderableType:
    table = rich.table.Table(
        box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1)
    )
    for nth, header in enumerate(block.headers):
        is_text = nth in block.left
        table.add_column(text(header), justify="left" if is_text else "right", overflow="fold")
    if block.is_cut:
        table.columns[0].no_wrap, table.columns[0].overflow = True, "ellipsis"
        table.columns[0].ratio, table.expand = 1, True
    rows = list(enumerate(block.rows))[: block.first]
    if block.most and len(rows) > block.most:
        rows = [*rows[: block.most - 3], (-1, ["..."]), *rows[-2:]]
    for nth, row in rows:
        table.add_row(*map(_cell, row), style=STYLES[block.tones.get(nth, "plain")])
    return table


def _bar(block: Bar) -> RenderableType:
    bar, legend, passed = Text(), [], 0.0
    for nth, name, seconds, share in block.shown:
        glyph, style = BAR_PARTS[nth]
        passed += share
        bar.append(glyph * (round(passed * BAR_WIDTH) - len(bar)), style)
        legend.append(Text.assemble((glyph, style), " ", text(f"{name} {units.seconds(seconds)}")))
    return Group(bar, Columns(legend, padding=(0, 2)))


def _findings(block: Findings) -> RenderableType:
    grid = rich.table.Table.grid(padding=(0, 1))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for number, finding in enumerate(block.findings[: block.first], start=1):
        code = text(finding.code, SEVERITY_STYLES[finding.severity])
        grid.add_row(f"{number}.", Text.assemble(code, text(f"  {finding.weight}", "dim")))
        grid.add_row("", text(finding.message))
        for line in finding.path[-PATH_SHOWN:]:
            grid.add_row("", text(f"  {line}", "dim"))
        if finding.fix:
            grid.add_row("", Text.assemble(text("Fix: ", "bold"), text(finding.fix, "green")))
    if others := block.findings[block.first :]:
        grid.add_row("", text("Also: " + ", ".join(each.code for each in others)))
    return grid
