"""The nodes of a run that was watched on several."""

from collections.abc import Iterator

from dlprof import units
from dlprof.analysis.merging import slowest_part_first, spans
from dlprof.records import schema
from dlprof.records.run import Run
from dlprof.reports.blocks import Block, Cell, Sentence, Table
from dlprof.reports.section import RunSection

SLOWER, FIRST = 1.15, 6


def nodes(run: Run) -> Iterator[Block]:
    if not (parts := slowest_part_first(run.select(schema.Part))):
        return
    rows: list[list[Cell]] = [
        [
            each["node"],
            spans(each["ranks"]),
            units.percent(each["wait_share"]),
            units.seconds(each["make_mean_s"]),
            f"{'no end yet; ' if each['status'] == 'unfinished' else ''}"
            f"{units.clock(each['last_heard_s'])}",
        ]
        for each in parts
    ]
    headers = [f"Node, of {len(parts)}", "ranks", "waiting", "making a batch", "recorded until"]
    yield Table(headers, rows, left=(0, 1), first=FIRST)
    if len(parts) > 1:
        slowest, usual = parts[0], parts[len(parts) // 2]
        own_s, usual_s = slowest["make_mean_s"], usual["make_mean_s"]
        said = "No node is clearly the slowest."
        if own_s and usual_s and own_s > SLOWER * usual_s:
            said = (
                f"The slow node is {slowest['node']}: it takes {units.times(own_s / usual_s)} as "
                "long to make a batch."
            )
        yield Sentence(f"{said} The report's stages and lines are those of {slowest['node']}.")


SECTION = RunSection("Nodes", 125, nodes, is_wide=True)
