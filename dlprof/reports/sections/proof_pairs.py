"""Each pair of a proof's timed runs."""

from collections.abc import Iterator

from dlprof import units
from dlprof.records import group, ratio, schema
from dlprof.records.run import Run
from dlprof.reports.blocks import Block, Table
from dlprof.reports.section import RunSection

HEADERS = ("Pair", "First", "A, samples/s", "B, samples/s", "B / A", "Speed of the cores, B / A")


def pairs(run: Run) -> Iterator[Block]:
    turns = run.select(schema.Turn)
    is_by_epochs = all(turn["epoch_samples_per_s"] for turn in turns)
    rows = []
    for number, own in group(turns, lambda turn: turn["pair"]).items():
        if len(own) == 2:
            a, b = sorted(own, key=lambda turn: turn["side"])
            rates = [t["epoch_samples_per_s" if is_by_epochs else "samples_per_s"] for t in (a, b)]
            ratios = ratio(rates[1], rates[0]), ratio(b["core_speed"], a["core_speed"])
            shown = [units.ratio(each) if each else units.UNKNOWN for each in ratios]
            rows.append([str(number + 1), own[0]["side"], *map(units.number, rates), *shown])
    if rows:
        yield Table(HEADERS, rows, left=(0, 1))


SECTION = RunSection("The pairs", 92, pairs, terminal=(), is_wide=True)
