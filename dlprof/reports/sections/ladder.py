"""The result of `workload=ladder`."""

from collections.abc import Iterator
from typing import Final

from dlprof import units
from dlprof.records import schema
from dlprof.records.run import Run
from dlprof.reports import words
from dlprof.reports.blocks import (
    Block,
    Cell,
    Chart,
    Facts,
    Span,
    Table,
)
from dlprof.reports.charts import (
    bars,
    errors,
)
from dlprof.reports.section import RunSection

SHOWN: Final = ("p1_s", "p5_s", "p95_s", "p99_s")


def ladder(run: Run) -> Iterator[Block]:
    if not (rungs := run.select(schema.Rung)):
        return
    climbed = [rung for rung in rungs if not rung["left_out"]]
    if climbed:
        rates = {"samples/s": [rung["samples_per_s"] for rung in climbed]}
        names = [rung["name"] for rung in climbed]
        yield Chart(bars(names, rates, "samples/s", error_x=errors(climbed)))
    rows = [
        [rung["name"], words.rate(rung, rung["steady"]), *(units.seconds(rung[k]) for k in SHOWN)]
        for rung in climbed
    ]
    yield Table(["Rung", "samples/s", "wait per batch, p1", "p5", "p95", "p99"], rows)
    remarks: list[tuple[str, Cell]] = [
        ("", loss["message"]) if nth else ("Where it goes", Span(loss["message"], "strong"))
        for nth, loss in enumerate(run.select(schema.Loss))
    ]
    remarks += [("Left out", f"{r['name']}: {r['left_out']}") for r in rungs if r["left_out"]]
    if any(rung["samples_per_s"] and not rung["steady"] for rung in rungs):
        remarks.append(("~", "Not a steady-state rate, so the comparison is rough. Use more data."))
    yield Facts(remarks)


SECTION = RunSection("The ladder", 110, ladder, is_wide=True, jobs="each")
