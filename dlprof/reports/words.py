"""Phrases that more than one report uses."""

import re

from dlprof import units
from dlprof.analysis.diagnosis.spots import place
from dlprof.analysis.interval import half_width
from dlprof.analysis.views import View
from dlprof.records import Json, schema
from dlprof.records.run import Run
from dlprof.reports.blocks import Span
from dlprof.reports.console import CONTROL


def rate(result: schema.Rate, is_steady: bool | None) -> str:
    """Format a rate, such as `452 ±2.4%`. One that is not steady starts with `~`."""
    value = result["samples_per_s"]
    width = half_width(value, result["samples_per_s_ci95"])
    mark = "~" if value and not is_steady else ""
    return mark + units.number(value) + (f" ±{units.percent(width)}" if width else "")


def state(status: str) -> str:
    phrases = {"interrupted": "was interrupted", "unfinished": "was killed, or is still going"}
    return phrases.get(status, status)


def short_type(name: str | None) -> str:
    return (name or "a function").rpartition(".")[2]


def finding_weight(finding: schema.Finding, run: Run) -> str:
    """Say how much a finding matters, such as `warning, about 2.6x faster if fixed`."""
    parts: list[str] = [finding["severity"]]
    if finding["speedup"] and finding["speedup"] >= 1.05:
        parts.append(f"about {units.times(finding['speedup'])} faster if fixed")
    if finding["loader"] != run.summary.get("loader"):
        parts.append(f"in {finding['loader']}")
    return ", ".join(parts)


def line_spans(line: schema.Line) -> list[Span]:
    spans = [Span(place(line))]
    if line["source"]:
        spans.append(Span(f"\n  {line['source']}", "soft"))
    if line["calls"]:
        spans.append(Span(f"\n  calls {line['calls']}", "soft"))
    return spans


def lost_share(run: Run) -> str:
    """Format the share of time lost to data: the verdict's, or without one the host's wait."""
    for verdict in run.select(schema.Verdict):
        most = units.percent(verdict["wait_share"])
        return f"0 to {most}" if verdict["basis"] == "bounds" else most
    return units.percent(run.summary["wait_share"])


def settings(values: Json) -> str:
    return " ".join(f"{key}={units.setting(value)}" for key, value in values.items())


def difference(change: schema.Difference) -> str:
    if change["key"] == "git.edits":
        return "the uncommitted edits differ"
    if change["key"].startswith("code."):
        return f"{change['key'].removeprefix('code.')} differs"
    before, after = units.setting(change["a"])[:200], units.setting(change["b"])[:200]
    return f"{change['key']}: {before} → {after}"


def markdown(value: str) -> str:
    """Escape text so that Markdown shows it literally, on one line."""
    plain = " ".join(CONTROL.sub(" ", value).split())
    return re.sub(
        r"[&<>\\`*\[\]|~#$@]|(?<!\w)_|_(?!\w)", lambda match: f"&#{ord(match[0])};", plain
    )


def loader_title(view: View) -> str:
    loader = view.loader
    length, workers = loader["dataset_length"], loader["num_workers"]
    facts = [short_type(loader["dataset_type"] or loader["type"])]
    if loader["sample_data"]:
        facts[0] += " (sample data)"
    if length:
        facts.append(units.count(length, "sample"))
    if loader["batch_size"]:
        facts.append(f"batch size {loader['batch_size']}")
    if workers is not None:
        method = f" ({loader['start_method']})" if workers and loader["start_method"] else ""
        facts.append(units.count(workers, "worker") + method)
    if view.result["ranks"] > 1:
        facts.append(units.count(view.result["ranks"], "rank"))
    if "device" in loader:
        facts.append(loader["device"])
    return f"{loader['loader']}: {', '.join(facts)}"


def start_up_parts(result: schema.Result) -> dict[str, float | None]:
    building, starting, whole = result["loader_build_s"], result["iter_s"], result["first_batch_s"]
    waiting = whole and max(0.0, whole - (building or 0) - (starting or 0))
    return {
        "building the dataset": result["dataset_build_s"],
        "building the loader": building,
        "iter()": starting,
        "waiting for the first batch": waiting,
    }


def statistic(key: str) -> str:
    return key.removesuffix("_s")
