"""How the times of a batch are spread."""

from collections.abc import Iterator
from typing import Final

from dlprof import units
from dlprof.analysis.times import TIMES, distribution
from dlprof.analysis.views import View
from dlprof.reports import words
from dlprof.reports.blocks import (
    Block,
    Table,
)
from dlprof.reports.section import LoaderSection

SHOWN_TIMES: Final = ("mean_s", "p1_s", "p5_s", "p50_s", "p95_s", "p99_s")


def batch_times(view: View) -> Iterator[Block]:
    spreads = {name: distribution(view.result, name) for name in TIMES}
    rows = [
        [name, *(units.seconds(spread[key]) for key in SHOWN_TIMES)]
        for name, spread in spreads.items()
        if spread["mean_s"] is not None
    ]
    yield Table(["Per batch", *map(words.statistic, SHOWN_TIMES)], rows)


SECTION = LoaderSection("Time per batch", 30, batch_times, terminal=("full", "minor"))
