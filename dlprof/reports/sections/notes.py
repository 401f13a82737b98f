"""What to know before trusting a run's figures."""

from collections.abc import Iterator

from dlprof import units
from dlprof.analysis.notes import ABOUT_THE_MACHINE
from dlprof.analysis.views import measured_views
from dlprof.records import group, schema
from dlprof.records.run import Run
from dlprof.reports.blocks import Block, Facts, Span
from dlprof.reports.section import RunSection


def notes(run: Run) -> Iterator[Block]:
    """Each appears once, and names its loaders if the run has several."""
    measured = measured_views(run)
    own = [note for view in measured for note in view.select(schema.Note)]
    messages = []
    for alike in group(own, _subject).values():
        names = list(dict.fromkeys(note["loader"] for note in alike))
        is_named = len(measured) > 1 and alike[0]["code"] not in ABOUT_THE_MACHINE
        prefix = f"{units.listed(names)}: " if is_named else ""
        messages.append(prefix + alike[0]["message"])
    messages += [note["message"] for note in run.select(schema.Note, loader=None)]
    if messages:
        yield Facts([("Note", Span(each, "caution")) for each in dict.fromkeys(messages)])


def _subject(note: schema.Note) -> str:
    return note["code"] if note["code"] in ABOUT_THE_MACHINE else note["message"]


# A sweep's footnotes have those of all its jobs.
SECTION = RunSection("Notes", 130, notes, is_conclusion=True, jobs="none")
