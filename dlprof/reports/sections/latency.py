"""The result of `workload=sample`."""

from collections.abc import Iterator

from dlprof.analysis.views import View
from dlprof.records import schema
from dlprof.reports.blocks import (
    Block,
)
from dlprof.reports.latency import side_by_side
from dlprof.reports.section import LoaderSection


def latency(view: View) -> Iterator[Block]:
    if view.select(schema.Latency):
        yield from side_by_side({"time": view})


SECTION = LoaderSection("One sample", 40, latency, terminal=("sample",))
