"""What to know before trusting a loader's figures."""

from collections.abc import Iterator

from dlprof.analysis.views import View
from dlprof.records import schema
from dlprof.reports.blocks import (
    Block,
    Facts,
    Span,
)
from dlprof.reports.section import SINGLE_RUNS, LoaderSection


def notes(view: View) -> Iterator[Block]:
    if found := view.select(schema.Note):
        yield Facts([("Note", Span(note["message"], "caution")) for note in found])


SECTION = LoaderSection("Notes", 90, notes, terminal=SINGLE_RUNS, is_conclusion=True)
