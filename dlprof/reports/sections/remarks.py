"""Notes on the run as a whole."""

from collections.abc import Iterator

from dlprof.records import schema
from dlprof.records.run import Run
from dlprof.reports.blocks import (
    Block,
    Facts,
    Span,
)
from dlprof.reports.section import RunSection


def remarks(run: Run) -> Iterator[Block]:
    if notes := run.select(schema.Note, loader=None):
        yield Facts([("Note", Span(note["message"], "caution")) for note in notes])


SECTION = RunSection("Notes", 130, remarks, is_conclusion=True)
