"""The time of single samples, for one run or several side by side."""

from collections.abc import Iterator

from dlprof import units
from dlprof.analysis.times import STATISTICS
from dlprof.analysis.views import View, stage_name
from dlprof.records import schema
from dlprof.reports import words
from dlprof.reports.blocks import (
    Block,
    Table,
)

# As wide as a share, so that a sum's time lines up with those of the stages.
NO_SHARE = " " * 6


def side_by_side(seen: dict[str, View]) -> Iterator[Block]:
    """The views, by their titles, each have a `latency` record."""
    records = [view.select(schema.Latency)[0] for view in seen.values()]
    rows = [[words.statistic(key), *(units.seconds(r[key]) for r in records)] for key in STATISTICS]
    rows.append(["samples", *(f"{r['samples']:,}" for r in records)])
    yield Table(["One sample", *seen], rows)

    stages = [{stage_name(s): s for s in view.select(schema.Stage)} for view in seen.values()]
    names = dict.fromkeys(name for column in stages for name in column)
    if names:
        ordered = sorted(names, key=lambda name: name == "other")
        rows = [[name, *(_stage(column.get(name)) for column in stages)] for name in ordered]
        named_sums = [units.seconds(r["stages_s"]) + NO_SHARE for r in records]
        whole_sums = [units.seconds(r["staged_sample_s"]) + NO_SHARE for r in records]
        rows += [["sum of named stages", *named_sums], ["__getitem__, same samples", *whole_sums]]
        yield Table(["Breakdown", *seen], rows)

    times = [
        {(s["height"], s["width"]): s["mean_s"] for s in view.select(schema.SourceTime)}
        for view in seen.values()
    ]
    if sizes := sorted({size for column in times for size in column}):
        rows = [[units.shape(size), *(units.seconds(t.get(size)) for t in times)] for size in sizes]
        yield Table(["One clip, by source (HxW)", *seen], rows)


def _stage(stage: schema.Stage | None) -> str:
    return f"{units.seconds(stage['mean_s'])} {units.percent(stage['share']):>5}" if stage else ""
