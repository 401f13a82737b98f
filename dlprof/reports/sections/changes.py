"""What differs from the run that this one repeats. The terminal told it at the start."""

from collections.abc import Iterator

from dlprof.records.run import Run
from dlprof.reports import words
from dlprof.reports.blocks import (
    Block,
    Facts,
)
from dlprof.reports.section import RunSection


def changes(run: Run) -> Iterator[Block]:
    if "rerun_of" in run.header and (found := run.header["rerun_of"]["changes"]):
        yield Facts([("Changed", words.difference(change)) for change in found])


SECTION = RunSection("Changes", 135, changes, terminal=(), is_conclusion=True)
