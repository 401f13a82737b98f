"""The samples that took longest."""

from collections.abc import Iterator

from dlprof import units
from dlprof.analysis.views import View
from dlprof.records import schema
from dlprof.reports.blocks import (
    Block,
    Table,
)
from dlprof.reports.section import LoaderSection

SHOWN_SAMPLES, FIRST_SAMPLES = 8, 5


def slow_samples(view: View) -> Iterator[Block]:
    if samples := view.select(schema.SlowSample)[:SHOWN_SAMPLES]:
        has_files = any(each["file"] for each in samples)
        headers = ["Slowest samples", "time", "file" if has_files else ""]
        yield Table(headers, list(map(_row, samples)), left=(0, 2), first=FIRST_SAMPLES)


def _row(sample: schema.SlowSample) -> list[str]:
    remark = " (a worker's first)" if sample["first_in_worker"] else ""
    file = units.short_path(sample["file"] or "")
    return [f"{sample['index']}{remark}", units.seconds(sample["duration_s"]), file]


SECTION = LoaderSection("Slowest samples", 65, slow_samples, terminal=("full", "sample"))
