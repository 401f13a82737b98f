"""Renders a run on one screen, adding sections by importance while there is room."""

from collections.abc import Iterator, Sequence

from rich.console import Console, RenderableType

from dlprof import units
from dlprof.analysis.views import measured_views, view_of
from dlprof.records import schema
from dlprof.records.run import FIX, PROOF, Run
from dlprof.reports import contents, terminal, words
from dlprof.reports.blocks import (
    Bar,
    Block,
    Facts,
    Figures,
    Findings,
    Lead,
    Sentence,
    Span,
    Table,
)

LINES = 40
MOST_FINDINGS, ROWS = 4, 5
WHAT_IF = "What if (extrapolated)"
# The sections, in the order in which they are read.
ORDER = (
    "Failure",
    "Verdict",
    "Result",
    "With a perfect loader",
    "Where the time went",
    "The account",
    "Nodes",
    "Slowing down",
    "Stalls",
    "Findings",
    WHAT_IF,
    "Notes",
    "Not checked",
)
SectionVariant = tuple[str, Sequence[Block]]  # a section's title, and one way to show it


def fits_one_screen(run: Run) -> bool:
    """Return whether one screen can report this run.

    Proofs and ladders have their own reports. Users who ask for epochs or test sets want them
    shown.
    """
    measured = measured_views(run)
    if not measured or contents.layout_of(run) != "full" or run.origin in (PROOF, FIX):
        return False
    asks_for_more = len(measured) > 1 or measured[0].config("measure").get("epochs")
    return run.origin.is_real_training or not asks_for_more


def screen(run: Run, console: Console, room: int) -> RenderableType:
    blocks = contents.headline_blocks(run)
    shown = dict(_essentials(run, blocks))
    for title, offered in _extras(blocks):
        with_it = shown | {title: offered}
        if len(console.render_lines(_rendered(with_it), pad=False)) <= room:
            shown = with_it
    return _rendered(shown)


def _rendered(shown: dict[str, Sequence[Block]]) -> RenderableType:
    return terminal.rendered(block for title in ORDER for block in shown.get(title, ()))


def _essentials(run: Run, blocks: dict[str, list[Block]]) -> Iterator[SectionVariant]:
    """Yield the sections that are shown even if they do not fit."""
    yield "Failure", blocks.get("Failure", [])
    yield "Verdict", [each for each in blocks.get("Diagnosis", []) if isinstance(each, Lead)]
    yield "Result", list(_result(run, blocks))
    yield "The account", blocks.get("The account", [])
    yield _findings(blocks, 1)
    yield _notes(blocks, 0)
    if any(each["extrapolated"] for each in run.select(schema.Prediction)):  # it was asked for
        yield WHAT_IF, blocks[WHAT_IF]
    if run.select(schema.Unchecked):
        said = "Some checks could not be made. The full report says which, and why."
        yield "Not checked", [Sentence(said, "soft")]


def _extras(blocks: dict[str, list[Block]]) -> Iterator[SectionVariant]:
    """Yield optional sections, the most useful first. A repeated title replaces the earlier one."""

    def only(title: str, *kinds: type[Block]) -> SectionVariant:
        own = (each for each in blocks.get(title, []) if isinstance(each, kinds))
        return title, [each.shortened(ROWS) if isinstance(each, Table) else each for each in own]

    yield _findings(blocks, 2)
    yield only("Where the time went", Facts, Bar)
    yield only("With a perfect loader", Facts)
    yield _notes(blocks, 1)
    yield from (only(title, Sentence) for title in ("Nodes", "Slowing down", "Stalls"))
    yield only(WHAT_IF, Facts, Sentence)
    for count in range(2, MOST_FINDINGS + 1):
        yield _findings(blocks, count)
        yield _notes(blocks, count)
    yield only("Stalls", Sentence, Table)
    yield only("Nodes", Sentence, Table)


def _result(run: Run, blocks: dict[str, list[Block]]) -> Iterator[Block]:
    if not run.result:
        return
    view = view_of(run, run.result)
    name, _, facts = words.loader_title(view).partition(": ")
    figures = [each for each in blocks.get("At a glance", []) if isinstance(each, Figures)]
    rows = [(name, facts)]
    for rate, _lost, first_batch, memory in (each.figures for each in figures):
        detail = f" ({rate.detail})" if rate.detail else ""
        rows.append(("Throughput", f"{rate.value} samples/s{detail}"))
        rows.append(("", f"first batch after {first_batch.value}, peak memory {memory.value}"))
    yield Facts(rows)


def _findings(blocks: dict[str, list[Block]], count: int) -> SectionVariant:
    found = (each for each in blocks.get("Diagnosis", []) if isinstance(each, Findings))
    return "Findings", [each.shortened(count) for each in found]


def _notes(blocks: dict[str, list[Block]], count: int) -> SectionVariant:
    rows = [row for each in blocks.get("Notes", []) if isinstance(each, Facts) for row in each.rows]
    if left_out := len(rows[count:]):
        more = f"{units.count(left_out, 'more note' if count else 'note')} in the full report."
        rows = [*rows[:count], ("Note", Span(more, "caution"))]
    return "Notes", [Facts(rows)] if rows else []
