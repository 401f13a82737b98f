"""A model's rate on its loader, against that on cached batches."""

from collections.abc import Iterator

from dlprof import units
from dlprof.records import schema
from dlprof.records.run import Run
from dlprof.reports import words
from dlprof.reports.blocks import (
    Block,
    Facts,
    Span,
)
from dlprof.reports.section import RunSection


def ceiling(run: Run) -> Iterator[Block]:
    for record in run.select(schema.Ceiling):
        cached = schema.Rate(
            samples_per_s=record["cached_samples_per_s"],
            samples_per_s_ci95=record["cached_samples_per_s_ci95"],
        )
        fed = units.number(record["samples_per_s"])
        rates = f"{words.rate(cached, is_steady=True)} samples/s on cached batches, against {fed}"
        yield Facts([("Ceiling", rates), ("", Span(_headroom(record), "strong"))])


def _headroom(record: schema.Ceiling) -> str:
    headroom, interval = record["headroom"], record["headroom_ci95"]
    if headroom is None:
        return "The run was too short to compare them."
    factor = units.times(headroom)
    bounds = f" ({units.interval(interval, units.ratio)})" if interval else ""
    caveat = "" if record["steady"] else " The rates are not steady, so this is rough."
    if (interval[0] if interval else headroom) <= 1:
        return f"A perfect loader would gain nothing beyond noise: {factor}{bounds}.{caveat}"
    return f"A perfect loader would make this {factor} faster{bounds}.{caveat}"


SECTION = RunSection("With a perfect loader", 120, ceiling)
