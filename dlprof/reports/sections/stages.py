"""Where the time of a sample goes."""

from collections.abc import Iterator

from dlprof import units
from dlprof.analysis.views import View, stage_name
from dlprof.records import known, schema
from dlprof.reports.blocks import (
    Block,
    Cell,
    Chart,
    Span,
    Table,
)
from dlprof.reports.charts import (
    bars,
)
from dlprof.reports.section import LoaderSection

BAR_WIDTH = 24


def stages(view: View) -> Iterator[Block]:
    found = view.select(schema.Stage)
    if not found:
        return
    series = {"on the CPU or waiting": [1e3 * stage["mean_s"] for stage in found]}
    if len(cpu := known(stage["cpu_s"] for stage in found)) == len(found):
        pairs = list(zip((stage["mean_s"] for stage in found), cpu, strict=True))
        series = {
            "on the CPU": [1e3 * min(cpu_s, wall_s) for wall_s, cpu_s in pairs],
            "waiting": [1e3 * max(0.0, wall_s - cpu_s) for wall_s, cpu_s in pairs],
        }
    names = [f"{stage_name(stage)}  {units.percent(stage['share'])}" for stage in found]
    caption = "Where a sample's time goes. Waiting is for storage, a lock, a core or other threads."
    yield Chart(bars(names, series, "milliseconds a sample"), caption, title="Stages")
    rows: list[list[Cell]] = [
        [
            "  " * len(stage["parents"]) + stage["name"],
            units.seconds(stage["mean_s"]),
            units.seconds(stage["cpu_s"]),
            units.percent(stage["share"]),
            Span("█" * round(BAR_WIDTH * stage["share"]), "bar"),
        ]
        for stage in found
    ]
    yield Table(["Per sample", "wall", "CPU", "share", ""], rows, left=(0, 4))


SECTION = LoaderSection("Time per sample", 50, stages, terminal=("full", "minor", "tuning"))
