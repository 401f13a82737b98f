"""Whether one run or sweep differs from another by more than noise."""

import json
import math
from collections.abc import Iterator
from statistics import fmean

from dlprof.analysis.differences import differences, environment_differences
from dlprof.analysis.interval import half_width, ratio_of_means
from dlprof.analysis.views import stage_name
from dlprof.records import Record, group, known
from dlprof.records.run import Run

NOISE = "within noise"
# No difference smaller than this is claimed, since a machine drifts between two commands.
SMALLEST = 0.01
# What is allowed for run-to-run noise where there are no repeats to measure it.
ALLOWANCES = {"rate": 0.05, "start": 0.3, "bytes": 0.05, "time": 0.15}
# The words for a ratio above 1, and below.
WORDS = {
    "rate": ("faster", "slower"),
    "start": ("slower", "faster"),
    "time": ("slower", "faster"),
    "bytes": ("larger", "smaller"),
}
# What can pass for a change, by the code of its note.
DISTURBANCES = {
    "busy_machine": "Other programs were busy during a run",
    "suspended": "A run was suspended for a while",
}

# A figure's unit, its value in each repeat, and the half-widths that those have on their own.
Figure = tuple[str, list[float], list[float]]


def compare(first: list[Run], second: list[Run]) -> Record:
    """Ratios are the second over the first."""
    pairs, unmatched = _matched(first, second)
    return {
        "pairs": [_pair(a, b) for a, b in pairs],
        "unmatched": unmatched,
        "environment": environment_differences(
            *(r[0].header["environment"] for r in (first, second))
        ),
    }


def regressions(comparison: Record, tolerance: float) -> list[Record]:
    """The pairs whose throughput fell by more than `tolerance` and beyond noise, or that broke."""
    return [
        pair
        for pair in comparison["pairs"]
        if (pair["status"]["b"] != "ok" and pair["status"]["a"] == "ok")
        or any(
            each["unit"] == "rate" and each["verdict"] == "slower" and each["ratio"] < 1 - tolerance
            for each in pair["figures"]
        )
    ]


def _matched(first: list[Run], second: list[Run]) -> tuple[list[tuple[Run, Run]], list[Record]]:
    if len(first) == 1:  # one baseline for all
        return [(first[0], run) for run in second], []
    if len(second) == 1:
        return [(run, second[0]) for run in first], []
    waiting = group(({"id": _identity(run), "run": run} for run in second), "id")
    pairs, unmatched = [], []
    for run in first:
        if twins := waiting.get(_identity(run)):
            pairs.append((run, twins.pop(0)["run"]))
        else:
            unmatched.append({"side": "a", "swept": run.swept})
    return pairs, unmatched + [
        {"side": "b", "swept": e["run"].swept} for rest in waiting.values() for e in rest
    ]


def _identity(run: Run) -> str:
    return json.dumps(run.swept, sort_keys=True)


def _pair(a: Run, b: Run) -> Record:
    before, after = dict(_figures(a)), dict(_figures(b))
    shared = [_figure(name, before[name], after[name]) for name in before if name in after]
    return {
        "swept": {k: v for k, v in (a.swept | b.swept).items() if a.swept.get(k, v) == v},
        "status": {"a": a.summary["status"], "b": b.summary["status"]},
        "steady": all(run.summary.get("steady") is not False for run in (a, b)),
        **{code: any(run.select("note", code=code) for run in (a, b)) for code in DISTURBANCES},
        "figures": shared,
        "only": {
            "a": [n for n in before if n not in after],
            "b": [n for n in after if n not in before],
        },
        "config": differences(a.header["config"], b.header["config"]),
    }


def _figure(name: str, before: Figure, after: Figure) -> Record:
    unit, sides = before[0], (before, after)
    own = math.hypot(*(fmean(widths or [0]) / len(values) ** 0.5 for _, values, widths in sides))
    ratio, interval = ratio_of_means(after[1], before[1], least=max(SMALLEST, own))
    has_repeats = interval is not None
    if interval is None:
        error = math.exp(math.hypot(own, ALLOWANCES[unit]))
        interval = ratio / error, ratio * error
    above, below = WORDS[unit]
    return {
        "name": name,
        "unit": unit,
        "a": fmean(before[1]),
        "b": fmean(after[1]),
        "ratio": ratio,
        "ratio_ci95": list(interval),
        "repeats": has_repeats,
        "verdict": above if interval[0] > 1 else below if interval[1] < 1 else NOISE,
    }


def _figures(run: Run) -> Iterator[tuple[str, Figure]]:
    if run.summary["status"] in ("failed", "hung"):
        return
    headline = next(iter(run.select("trial", trial=run.summary.get("trial"))), {})
    trials = {
        t["trial"]
        for t in run.select("trial", label=headline.get("label"), status=headline.get("status"))
    }

    def own(kind: str) -> list[Record]:
        return [
            r for r in run.select(kind, loader=run.summary.get("loader")) if r["trial"] in trials
        ]

    results = own("result")
    widths = [half_width(r["samples_per_s"], r["samples_per_s_ci95"]) or 0.0 for r in results]
    found: dict[str, Figure] = {
        "throughput": ("rate", known(results, "samples_per_s"), widths),
        "first batch": ("start", known(results, "first_batch_s"), []),
        "peak memory": ("bytes", known(results, "peak_memory_bytes"), []),
    }
    for stage in own("stage"):
        name = f"stage {stage_name(stage)}"
        _, times, doubts = found.setdefault(name, ("time", [], []))
        times.append(stage["mean_s"])
        doubts.append(_doubt(stage, own("effort")))
    for load in (load for load in run.select("load") if load["bytes_per_s"]):
        name = f"{load['reader']}, {load['cache']}, {load['size_bytes']} B (bytes/s)"
        found.setdefault(name, ("rate", [], []))[1].append(load["bytes_per_s"])
    yield from (
        (name, figure) for name, figure in found.items() if figure[1] and min(figure[1]) > 0
    )


def _doubt(stage: Record, efforts: list[Record]) -> float:
    """Waiting for a core is not a stage's own time, and all of it may have fallen into this one."""
    if not (stage["share"] and stage["cpu_s"]):
        return 0.0
    queued_s = fmean(known(efforts, "queued_share") or [0]) * stage["mean_s"] / stage["share"]
    return max(0.0, math.log(stage["mean_s"] / max(stage["cpu_s"], stage["mean_s"] - queued_s)))
