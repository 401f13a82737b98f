"""The lines that the workers spend their time on."""

from collections.abc import Iterator

from dlprof import units
from dlprof.analysis.views import View
from dlprof.records import schema
from dlprof.reports import words
from dlprof.reports.blocks import (
    Block,
    Cell,
    Table,
)
from dlprof.reports.section import LoaderSection

SHOWN_LINES, LEAST_LINE_SHARE = 8, 0.01
FIRST_LINES, NOTABLE_SHARE = 5, 0.03


def hot_lines(view: View) -> Iterator[Block]:
    if not (lines := view.select(schema.HotLine)):
        return
    shown = [line for line in lines[:SHOWN_LINES] if line["share"] >= LEAST_LINE_SHARE] or lines[:1]
    notable = [line for line in lines[:FIRST_LINES] if line["share"] >= NOTABLE_SHARE]
    rows: list[list[Cell]] = [
        [words.described(line), units.percent(line["share"])] for line in shown
    ]
    yield Table(["Hot lines", "share"], rows, first=max(1, len(notable)))


SECTION = LoaderSection("Hot lines", 60, hot_lines, terminal=("full", "sample"))
