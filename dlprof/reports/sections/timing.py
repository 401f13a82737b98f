"""The sections on when batches arrived: their spread, start-up, epochs, drift and stalls."""

from collections.abc import Iterable, Iterator
from typing import Final, NamedTuple

from dlprof import units
from dlprof.analysis.diagnosis.spots import place
from dlprof.analysis.drift import drift
from dlprof.analysis.times import TIMES, distribution
from dlprof.analysis.views import View
from dlprof.records import Json, highest, ratio, schema
from dlprof.reports import words
from dlprof.reports.blocks import (
    Block,
    Cell,
    Chart,
    LoaderSection,
    Sentence,
    Span,
    Table,
)
from dlprof.reports.charts import (
    COLOURS,
    GREY,
    axis,
    bars,
    category_axis,
    figure,
    label,
    zero_based_axis,
)

SHOWN_TIMES: Final = ("mean_s", "p1_s", "p5_s", "p50_s", "p95_s", "p99_s")


def batch_times(view: View) -> Iterator[Block]:
    spreads = {name: distribution(view.result, name) for name in TIMES}
    rows = [
        [name, *(units.seconds(spread[key]) for key in SHOWN_TIMES)]
        for name, spread in spreads.items()
        if spread["mean_s"] is not None
    ]
    yield Table(["Per batch", *map(words.statistic, SHOWN_TIMES)], rows)


BATCH_TIMES = LoaderSection("Time per batch", 30, batch_times, terminal=("full", "minor"))


def throughput(view: View) -> Iterator[Block]:
    windows = [w for w in view.select(schema.Window) if not w["rank"] and w["duration_s"]]
    if len(windows) < 3:
        return
    traces: list[Json] = []
    for name, colour, is_body in (("measured", COLOURS[0], True), ("left out", GREY, False)):
        own = [w for w in windows if (w["phase"] == "body") == is_body]
        rates = [w["samples"] / w["duration_s"] for w in own]
        traces.append(
            {
                "name": name,
                "mode": "markers",
                "x": [w["time_s"] for w in own],
                "y": rates,
                "marker": {"color": colour, "size": 5},
            }
        )
    # Cap the axis: a prefetched batch arrives at once, and its rate would flatten the rest.
    top = 1.2 * max(traces[0]["y"] or traces[1]["y"])
    whose = " on rank 0" if view.result["ranks"] > 1 else ""
    yield Chart(
        figure(traces, axis("seconds"), axis("samples/s", range=[0, top])),
        f"Each point is a stretch of batches{whose}. Start-up, the ends of epochs and line "
        "sampling are left out of the rate.",
    )


THROUGHPUT = LoaderSection("Throughput over time", 15, throughput)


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
    y = category_axis(tracks, autorange="reversed", fixedrange=True)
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


TIMELINE = LoaderSection("Timeline", 68, timeline, is_wide=True)


def start_up(view: View) -> Iterator[Block]:
    if view.result["first_batch_s"] is not None:
        parts = words.start_up_parts(view.result)
        chart = bars(list(parts), {"seconds": list(parts.values())}, "seconds")
        yield Chart(chart, "One after another, up to the first batch.")


START_UP = LoaderSection("Start-up", 75, start_up)


BY_EPOCHS = ("epochs", "too_small", "exhausted", "command_ended")


def epochs(view: View) -> Iterator[Block]:
    complete = [each for each in view.select(schema.Epoch) if each["complete"] and not each["rank"]]
    if not complete or view.result["stop_reason"] not in BY_EPOCHS:
        return
    rows = [
        [
            str(epoch["epoch"]),
            f"{epoch['samples']:,}",
            units.seconds(epoch["first_batch_s"]),
            units.seconds(epoch["duration_s"]),
            units.number(epoch["samples_per_s"]),
            units.size(epoch["memory_bytes"]),
            units.size(epoch["machine_used_bytes"]),
        ]
        for epoch in complete
    ]
    first = "Epoch (rank 0)" if view.result["ranks"] > 1 else "Epoch"
    headers = [first, "samples", "first batch", "duration", "samples/s"]
    if ram := highest(epoch["machine_total_bytes"] for epoch in complete):
        headers += ["memory", f"used of {units.size(ram)}"]
    yield Table(headers, [row[: len(headers)] for row in rows], most=24)


EPOCHS = LoaderSection("Epochs", 85, epochs)


def slowing(view: View) -> Iterator[Block]:
    if not ((found := drift(view)) and (trend := view.one(schema.Trend))):
        return
    yield Sentence(found.message, "caution")
    timed = [each for each in trend["periods"] if each["stages"]]
    traces = [
        {
            "name": label(name),
            "stackgroup": "stages",
            "x": [each["time_s"] for each in timed],
            "y": [1e3 * each["stages"].get(name, 0.0) for each in timed],
        }
        for name in (timed[0]["stages"] if timed else ())
    ]
    if traces:
        drawn = figure(traces, axis("seconds"), zero_based_axis("milliseconds a sample"))
        yield Chart(drawn, "Each stage of a sample, in the course of the run.")


DRIFT = LoaderSection("Slowing down", 67, slowing, terminal=("full", "minor"))


SHOWN_STALLS, FIRST, FRAMES = 20, 3, 3


def stalls(view: View) -> Iterator[Block]:
    worst = sorted(view.select(schema.LongWait), key=lambda each: -each["duration_s"])[
        :SHOWN_STALLS
    ]
    if not worst:
        return
    if together := view.one(schema.LongWaits):
        yield Sentence(_summary(together), "caution")
    rows: list[list[Cell]] = [
        [
            units.seconds(each["duration_s"]),
            units.clock(each["time_s"]),
            _stalled_worker(each, view),
            _stall_activity(each),
        ]
        for each in worst
    ]
    yield Table(["Worst stalls", "at", "waiting for", "which was in"], rows, (2, 3), first=FIRST)


def _summary(found: schema.LongWaits) -> str:
    said = f"{units.count(found['count'], 'stall')} cost {units.seconds(found['lost_s'])}."
    if found["period_s"] is None:
        return said
    whose = "Those of one worker" if found["is_per_worker"] else "They"
    every = units.seconds(found["period_s"])
    if batches := found["period_batches"]:
        every = f"{units.count(batches, 'batch', 'batches')} ({every})"
        return f"{said} {whose} recur every {every}, as when a new shard or file is opened."
    return f"{said} {whose} recur every {every}, as when something runs on a timer."


def _stalled_worker(stall: schema.LongWait, view: View) -> str:
    rank = [f"rank {stall['rank']}"] if view.result["ranks"] > 1 else []
    has_worker = view.workers and stall["worker"] is not None
    return ", ".join([*rank, f"worker {stall['worker']}" if has_worker else "the loader"])


def _stall_activity(stall: schema.LongWait) -> Cell:
    lines = [f"{place(frame)}: {frame['source']}" for frame in stall["path"][-FRAMES:]]
    lines += [f"in {stall['inside']}"] if stall["inside"] else []
    file = f" ({units.short_path(stall['file'])})" if stall["file"] else ""
    if stall["sample"] is None:
        what = "no one sample" if lines else "nothing that was seen"
    else:
        what = f"sample {stall['sample']}{file}"
    return [Span(what), *(Span(f"\n{line}", "soft") for line in lines)]


STALLS = LoaderSection("Stalls", 66, stalls, terminal=("full", "minor"), is_wide=True)


def shapes(view: View) -> Iterator[Block]:
    rows = [
        [
            str(shape["views"]),
            units.shape(shape["shape"]),
            str(shape["batches"]),
            units.seconds(shape["make_s"]),
            units.seconds(shape["wait_s"]),
            units.seconds(shape["transfer_s"]),
            units.seconds(ratio(shape["make_s"], shape["images"] / shape["batches"])),
        ]
        for shape in view.select(schema.Shape)
        if not shape["rank"]
    ]
    headers = ["Views", "each", "batches", "make", "wait", "transfer", "make per image"]
    if rows:
        yield Table(headers, rows, left=(0, 1), most=16)


SHAPES = LoaderSection("Batch shapes", 35, shapes)
