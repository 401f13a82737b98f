"""A sweep of `workload=sample`."""

from collections.abc import Iterator

from dlprof import units
from dlprof.analysis.views import views
from dlprof.records import schema
from dlprof.records.run import Run
from dlprof.reports.blocks import (
    Block,
)
from dlprof.reports.latency import side_by_side
from dlprof.reports.section import SweepSection

SIDE_BY_SIDE = 6


def latencies(runs: list[Run]) -> Iterator[Block]:
    sampled = [run for run in runs if run.select(schema.Latency)]
    if sampled and len(sampled) <= SIDE_BY_SIDE:
        titles = [" ".join(map(units.setting, run.swept.values())) for run in sampled]
        if len(set(titles)) < len(titles):  # separate runs, in one folder
            titles = [units.short_path(str(run.directory)) for run in sampled]
        first_views = [next(views(run)) for run in sampled]
        yield from side_by_side(dict(zip(titles, first_views, strict=True)))


SECTION = SweepSection("One sample", 10, latencies, is_wide=True)
