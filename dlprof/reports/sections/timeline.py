"""The first batches, as the workers made them and the loop took them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dlprof import units
from dlprof.analysis.views import View
from dlprof.records import Json, schema
from dlprof.reports.blocks import (
    Block,
    Chart,
)
from dlprof.reports.charts import (
    COLOURS,
    axis,
    figure,
    named,
)
from dlprof.reports.section import LoaderSection

BATCHES_IN_VIEW = 24
CONSUMER = 0


class _Slice(NamedTuple):
    batch: int
    track: int
    start_s: float
    seconds: float


def timeline(view: View) -> Iterator[Block]:
    rank = view.result["slowest_rank"]
    whose = "" if rank is None else f" of rank {rank}, which the others wait for"
    rank = view.loader["rank"] if rank is None else rank
    batches = [batch for batch in view.select(schema.Batch) if batch["rank"] == rank]
    spans = [span for span in view.select(schema.Span) if span["rank"] == rank]
    if not batches:
        return
    making = [_Slice(s["index"], s["worker"] + 1, s["time_s"], s["duration_s"]) for s in spans]
    waits, transfers, steps = zip(*map(_consumers_slices, batches), strict=True)
    traces = [
        _trace("making", COLOURS[0], making),
        _trace("waiting", COLOURS[5], waits),
        _trace("transfer", COLOURS[1], transfers),
        _trace("step", COLOURS[2], steps),
    ]
    makers = max((each.track for each in making), default=0)
    tracks = ["consumer", *(f"worker {n}" if view.workers else "loader" for n in range(makers))]
    first = min(each.start_s for each in (waits[0], *making[:1]))
    last = steps[min(len(steps) - 1, max(BATCHES_IN_VIEW, 5 * makers))]
    slider = {"visible": True, "thickness": 0.12}
    x = axis("seconds", range=[first, last.start_s + last.seconds], rangeslider=slider)
    y = named(tracks, autorange="reversed", fixedrange=True)
    height = min(760, 170 + 30 * len(tracks))
    yield Chart(
        figure([trace for trace in traces if trace["x"]], x, y, height, barmode="overlay"),
        f"The first {units.count(len(batches), 'batch', 'batches')}{whose}. Drag to zoom, "
        "or move the strip below.",
    )


def _consumers_slices(batch: schema.Batch) -> Iterator[_Slice]:
    start_s = batch["time_s"]
    for seconds in (batch["wait_s"], batch["transfer_s"] or 0.0, batch["step_s"] or 0.0):
        yield _Slice(batch["index"], CONSUMER, start_s, seconds)
        start_s += seconds


def _trace(name: str, colour: str, slices: Iterable[_Slice]) -> Json:
    shown = [each for each in slices if each.seconds > 0]
    return {
        "type": "bar",
        "orientation": "h",
        "name": name,
        "y": [each.track for each in shown],
        "base": [round(each.start_s, 6) for each in shown],
        "x": [round(each.seconds, 6) for each in shown],
        "hovertext": [
            f"batch {each.batch}: {name} {units.seconds(each.seconds)}" for each in shown
        ],
        "hoverinfo": "text",
        "marker": {"color": colour, "line": {"color": "white", "width": 0.5}},
    }


SECTION = LoaderSection("Timeline", 68, timeline, is_wide=True)
