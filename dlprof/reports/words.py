"""Phrases that more than one report uses."""

import re
from typing import Any

from dlprof import units
from dlprof.analysis.interval import half_width
from dlprof.analysis.views import View
from dlprof.records import Record
from dlprof.records.run import Run
from dlprof.reports.console import CONTROL


def rate(result: Record) -> str:
    """Such as `452 ±2.4%`. A rate that is not steady starts with `~`."""
    value = result.get("samples_per_s")
    width = half_width(value, result.get("samples_per_s_ci95"))
    mark = "~" if value and not result.get("steady") else ""
    return mark + units.number(value) + (f" ±{units.percent(width)}" if width else "")


def state(status: str) -> str:
    phrases = {"interrupted": "was interrupted", "unfinished": "was killed, or is still going"}
    return phrases.get(status, status)


def short_type(name: str | None) -> str:
    return (name or "a function").rpartition(".")[2]


def weight(finding: Record, run: Run) -> str:
    """Such as `warning, about 2.6x to gain`."""
    parts = [finding["severity"]]
    if (finding["speedup"] or 1) >= 1.05:
        parts.append(f"about {units.times(finding['speedup'])} to gain")
    if finding["loader"] != run.summary.get("loader"):
        parts.append(f"in {finding['loader']}")
    return ", ".join(parts)


def gap(unchecked: Record) -> str:
    codes = f"{', '.join(unchecked['codes'])}: " * bool(unchecked["codes"])
    return f"{codes}{unchecked['reason']}. To check: {unchecked['fix']}"


def settings(values: Record) -> str:
    return " ".join(f"{key}={units.setting(value)}" for key, value in values.items())


def difference(change: Record) -> str:
    before, after = (units.setting(change[side])[:200] for side in "ab")
    return f"{change['key']}: {before} → {after}"


def markdown(value: str) -> str:
    """Text that Markdown shows as it is, on one line."""
    plain = " ".join(CONTROL.sub(" ", value).split())
    return re.sub(
        r"[&<>\\`*\[\]|~#$@]|(?<!\w)_|_(?!\w)", lambda match: f"&#{ord(match[0])};", plain
    )


def loader_title(view: View) -> str:
    loader = view.loader
    length, workers = loader["dataset_length"], loader["num_workers"]
    facts: list[Any] = [
        short_type(loader["dataset_type"] or loader["type"])
        + " (sample data)" * loader["sample_data"],
        length and units.count(length, "sample"),
        loader["batch_size"] and f"batch size {loader['batch_size']}",
        workers is not None
        and units.count(workers, "worker")
        + f" ({loader['start_method']})" * bool(workers and loader["start_method"]),
        view.result["ranks"] > 1 and units.count(view.result["ranks"], "rank"),
        loader.get("device"),
    ]
    return f"{loader['loader']}: " + ", ".join(filter(None, facts))


def process(reading: Record) -> str:
    return str(reading["role"]) + ("" if reading["worker"] is None else f" {reading['worker']}")


def field_row(field: Record) -> list[str]:
    """Path, type, shape and size of a part of a sample."""
    shape = units.shape(field["shape"] or ())
    return [field["path"], field["dtype"] or field["type"], shape, units.size(field["bytes"])]


def slow_sample_row(sample: Record) -> list[str]:
    """Index, time and file."""
    index = str(sample["index"]) + " (a worker's first)" * sample["first_in_worker"]
    return [index, units.seconds(sample["duration_s"]), units.short_path(sample["file"] or "")]
