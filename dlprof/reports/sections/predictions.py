"""The model's rate for other worker counts, here and on another machine."""

from collections.abc import Iterator

from dlprof import units
from dlprof.records import Json, group, schema
from dlprof.records.run import Run
from dlprof.reports.blocks import (
    Block,
    Chart,
    Facts,
    Sentence,
    Span,
)
from dlprof.reports.charts import (
    INK,
    amounts,
    errors,
    figure,
    named,
)
from dlprof.reports.section import RunSection

BLIND = "From this one run, so blind to limits that more workers would share, such as a disk's."


def predictions(run: Run) -> Iterator[Block]:
    curves = group(run.select(schema.Prediction), lambda each: each["varied"])
    if "num_workers" in curves:
        chart = _curve(curves["num_workers"], _measured(run))
        yield Chart(chart, BLIND, title="Predicted for other worker counts")
    for record in run.select(schema.WhatIf):
        assumed = f"This is an extrapolation. It assumes that {'; '.join(record['assumptions'])}."
        yield Facts([("What if", Span(record["message"], "strong"))])
        yield Sentence(assumed, "soft")
    if "what_if" in curves:
        yield Chart(_curve(curves["what_if"], []))


def _measured(run: Run) -> list[tuple[int, schema.Rate]]:
    tried = [each for each in run.select(schema.Candidate) if each["label"] == "candidate"]
    rates: list[schema.Summary | schema.Candidate] = [run.summary, *tried]
    name = run.summary["loader"]
    return [
        (run.select(schema.Loader, trial=each["trial"], loader=name)[0]["num_workers"] or 0, each)
        for each in rates
        if each["samples_per_s"]
    ]


def _curve(curve: list[schema.Prediction], measured: list[tuple[int, schema.Rate]]) -> Json:
    counts = sorted({each["num_workers"] for each in curve} | {count for count, _ in measured})
    predicted: Json = {
        "name": "predicted",
        "mode": "lines+markers",
        "line": {"dash": "dash"},
        "x": [counts.index(each["num_workers"]) for each in curve],
        "y": [each["samples_per_s"] for each in curve],
        "hovertext": [
            f"{units.number(each['samples_per_s'])} samples/s, waiting "
            f"{units.percent(each['wait_share'])}, {units.size(each['peak_memory_bytes'])}"
            for each in curve
        ],
        "hoverinfo": "text",
    }
    points = {
        "name": "measured",
        "mode": "markers",
        "marker": {"color": INK, "size": 9},
        "x": [counts.index(count) for count, _ in measured],
        "y": [rate["samples_per_s"] for _, rate in measured],
        "error_y": errors([rate for _, rate in measured]),
    }
    traces = [predicted, points] if measured else [predicted]
    return figure(traces, named(counts, "workers a rank"), amounts("samples/s"))


SECTION = RunSection("What if (extrapolated)", 160, predictions)
