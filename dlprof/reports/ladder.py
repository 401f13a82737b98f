"""Terminal sections that compare a run's trials: the ladder, and a model's ceiling."""

from collections.abc import Iterator

from rich.console import RenderableType

from dlprof import units
from dlprof.records import Record
from dlprof.records.run import Run
from dlprof.reports import words
from dlprof.reports.console import labelled, table, text

SHOWN = (1, 5, 95, 99)


def ladder(run: Run) -> Iterator[RenderableType]:
    rungs = run.select("rung")
    rows = [
        [rung["name"], words.rate(rung), *(units.seconds(rung[f"p{p}_s"]) for p in SHOWN)]
        for rung in rungs
        if not rung["left_out"]
    ]
    yield table(["Rung", "samples/s", "wait per batch, p1", *(f"p{p}" for p in SHOWN[1:])], rows)
    losses = [
        ("" if nth else "Where it goes", text(loss["message"], "" if nth else "bold"))
        for nth, loss in enumerate(run.select("loss"))
    ]
    omitted = [
        ("Left out", f"{rung['name']}: {rung['left_out']}") for rung in rungs if rung["left_out"]
    ]
    unsteady = any(rung["samples_per_s"] and not rung["steady"] for rung in rungs)
    legend = ("~", "Not a steady-state rate, so the comparison is rough. Use more data.")
    yield labelled([*losses, *omitted, *[legend] * unsteady])


def ceiling(record: Record) -> RenderableType:
    cached = {"samples_per_s": record["cached_samples_per_s"], "steady": True}
    cached["samples_per_s_ci95"] = record["cached_samples_per_s_ci95"]
    fed = units.number(record["samples_per_s"])
    rates = f"{words.rate(cached)} samples/s on cached batches, against {fed}"
    return labelled([("Ceiling", rates), ("", text(_headroom(record), "bold"))])


def _headroom(record: Record) -> str:
    headroom, interval = record["headroom"], record["headroom_ci95"]
    if headroom is None:
        return "The run was too short to compare them."
    factor = units.times(headroom)
    bounds = f" ({units.interval(interval, units.ratio)})" if interval else ""
    caveat = "" if record["steady"] else " The rates are not steady, so this is rough."
    if (interval[0] if interval else headroom) <= 1:
        return f"A perfect loader would gain nothing beyond noise: {factor}{bounds}.{caveat}"
    return f"A perfect loader would make this {factor} faster{bounds}.{caveat}"
