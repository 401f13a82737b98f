"""The lines that a watched script's training loop spends its time on."""

from collections.abc import Iterator

from dlprof import units
from dlprof.analysis.views import View
from dlprof.records import schema
from dlprof.reports import words
from dlprof.reports.blocks import Block, Cell, Table
from dlprof.reports.section import LoaderSection

SHOWN_LOOP_LINES, FIRST_LOOP_LINES, LEAST_LOOP_SHARE = 8, 3, 0.02
ACTIVITIES = {
    "step": "",
    "data_work": "data work",
    "freeing": "freeing a batch",
    "copy": "a copy",
    "waiting": "waiting",
}


def loop_lines(view: View) -> Iterator[Block]:
    rows: list[list[Cell]] = [
        [words.described(line), ACTIVITIES[line["activity"]], units.seconds(line["mean_s"])]
        for line in view.select(schema.LoopLine)[:SHOWN_LOOP_LINES]
        if line["share"] >= LEAST_LOOP_SHARE
    ]
    if rows:
        yield Table(
            ["Lines of the training loop", "", "a batch"], rows, left=(0, 1), first=FIRST_LOOP_LINES
        )


SECTION = LoaderSection("The training loop", 62, loop_lines)
