"""The rate of each stretch of batches."""

from collections.abc import Iterator

from dlprof.analysis.views import View
from dlprof.records import Json, schema
from dlprof.reports.blocks import (
    Block,
    Chart,
)
from dlprof.reports.charts import (
    COLOURS,
    GREY,
    axis,
    figure,
)
from dlprof.reports.section import LoaderSection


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
    # A batch that was waiting arrives at once, and would flatten the rest.
    top = 1.2 * max(traces[0]["y"] or traces[1]["y"])
    whose = " on rank 0" if view.result["ranks"] > 1 else ""
    yield Chart(
        figure(traces, axis("seconds"), axis("samples/s", range=[0, top])),
        f"Each point is a stretch of batches{whose}. Start-up, the ends of epochs and line "
        "sampling are left out of the rate.",
    )


SECTION = LoaderSection("Throughput over time", 15, throughput)
