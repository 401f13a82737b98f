"""What comes before the first batch."""

from collections.abc import Iterator

from dlprof.analysis.views import View
from dlprof.reports import words
from dlprof.reports.blocks import (
    Block,
    Chart,
)
from dlprof.reports.charts import (
    bars,
)
from dlprof.reports.section import LoaderSection


def start_up(view: View) -> Iterator[Block]:
    if view.result["first_batch_s"] is not None:
        parts = words.start_up_parts(view.result)
        chart = bars(list(parts), {"seconds": list(parts.values())}, "seconds")
        yield Chart(chart, "One after another, up to the first batch.")


SECTION = LoaderSection("Start-up", 75, start_up)
