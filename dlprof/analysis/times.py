"""Computes the distributions of a batch's four times (wait, transfer, step, make) from windows."""

from typing import Final, cast

from dlprof.records import ratio, schema, total
from dlprof.records.histogram import Histogram

TIMES: Final = ("wait", "transfer", "step", "make")
STATISTICS: Final = ("mean_s", "std_s", "p1_s", "p5_s", "p50_s", "p95_s", "p99_s")


def seconds_in(window: schema.Window, name: schema.TimeName) -> float | None:
    return {
        "wait": window["wait_s"],
        "transfer": window["transfer_s"],
        "step": window["step_s"],
        "make": window["make_s"],
    }[name]


def histogram_of(windows: list[schema.Window], name: schema.TimeName) -> Histogram:
    return Histogram(w["histograms"][name] for w in windows if name in w["histograms"])


def batch_times(windows: list[schema.Window]) -> schema.BatchTimes:
    """Return the statistics of each time, under keys such as `wait_p50_s`."""
    flat = {}
    for name in TIMES:
        histogram = histogram_of(windows, name)
        found: schema.Distribution = {
            "mean_s": ratio(total(seconds_in(each, name) for each in windows), histogram.count),
            "std_s": histogram.deviation(),
            "p1_s": histogram.percentile(1),
            "p5_s": histogram.percentile(5),
            "p50_s": histogram.percentile(50),
            "p95_s": histogram.percentile(95),
            "p99_s": histogram.percentile(99),
        }
        flat.update({f"{name}_{key}": found[key] for key in STATISTICS})
    return cast(schema.BatchTimes, flat)


def distribution(times: schema.BatchTimes, name: schema.TimeName) -> schema.Distribution:
    flat = cast(dict[str, float | None], times)
    return cast(schema.Distribution, {key: flat[f"{name}_{key}"] for key in STATISTICS})
