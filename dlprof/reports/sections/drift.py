"""A run that has slowed down."""

from collections.abc import Iterator

from dlprof.analysis.drift import drift
from dlprof.analysis.views import View
from dlprof.records import schema
from dlprof.reports.blocks import Block, Chart, Sentence
from dlprof.reports.charts import amounts, axis, figure, label
from dlprof.reports.section import LoaderSection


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
        drawn = figure(traces, axis("seconds"), amounts("milliseconds a sample"))
        yield Chart(drawn, "Each stage of a sample, in the course of the run.")


SECTION = LoaderSection("Slowing down", 67, slowing, terminal=("full", "minor"))
