"""Compares two runs or sweeps: their configs, their environments, and their rates beyond noise."""

import json
import math
from collections.abc import Iterator
from statistics import fmean, median
from typing import Final, Literal, NamedTuple, TypedDict

from dlprof.analysis.interval import half_width, ratio_of_means
from dlprof.analysis.notes import BUSY_MACHINE
from dlprof.analysis.pairs import outcome_of
from dlprof.analysis.views import View, stage_name, view_of
from dlprof.analysis.wall_time import rate_over_epochs
from dlprof.config.options import Config, flattened
from dlprof.records import Json, group, known, schema
from dlprof.records.run import Run

# These differ from run to run, or repeat another key.
INCIDENTAL = ("shm_free_bytes", "seed", "git.dirty")


def differences(before: Config, after: Config) -> list[schema.Difference]:
    old, new = flattened(before), flattened(after)
    return [
        {"key": key, "a": old.get(key), "b": new.get(key)}
        for key in old | new
        if old.get(key) != new.get(key) and {} not in (old.get(key), new.get(key))
    ]


def config_differences(before: Config, after: Config) -> list[schema.Difference]:
    """List the config keys that differ. Keys that some stored runs lack count as their defaults."""
    defaults: Config = {"writable": [], "in_place": False}
    return differences(defaults | before, defaults | after)


def environment_differences(
    before: schema.Environment, after: schema.Environment
) -> list[schema.Difference]:
    """List what differs. Changed files appear under `code.`, in place of `git.edits`."""
    old, new = _with_all_code(before, after), _with_all_code(after, before)
    found = [each for each in differences(old, new) if each["key"] not in INCIDENTAL]
    names_files = any(each["key"].startswith("code.") for each in found)
    return [each for each in found if not (names_files and each["key"] == "git.edits")]


def _with_all_code(own: schema.Environment, other: schema.Environment) -> Config:
    """Return `own` with its `sources` under `code`, unless `other` recorded no `sources`."""
    sources = own.get("sources", {}) if "sources" in other else {}
    return {**own, "sources": {}, "code": sources | own.get("code", {})}


NOISE = "within noise"
# No difference smaller than this is claimed, since a machine drifts between two commands.
SMALLEST = 0.01
# Work that keeps this much of a core busy goes at the speed of the cores, which drifts by more.
CPU_BOUND, DRIFT = 0.5, 0.1
FULL = 0.7  # of the cores, from which programs get in each other's way
# What is allowed for run-to-run noise where there are no repeats to measure it.
ALLOWANCES = {"rate": 0.05, "start": 0.3, "bytes": 0.05, "time": 0.15}
# The words for a ratio above 1, and below.
WORDS = {
    "rate": ("faster", "slower"),
    "start": ("slower", "faster"),
    "time": ("slower", "faster"),
    "bytes": ("larger", "smaller"),
}
# Disturbances that can look like a change, by the code of their note.
DISTURBANCES: dict[Literal["busy_machine", "suspended"], str] = {
    "busy_machine": "Other programs were busy during a run",
    "suspended": "A run was suspended for a while",
}

Side = Literal["a", "b"]
SIDES: Final = ("a", "b")


class Repeats(NamedTuple):
    """One figure of one run, with a value for each repeat."""

    unit: str
    values: list[float]
    widths: list[float]  # the half-widths that the values have on their own
    drift: float = 0.0  # relative error from the machine's drift, which no repeat can show


Figure = schema.ComparedFigure


class Pair(TypedDict):
    swept: Json
    status: dict[Side, schema.Status]
    steady: bool
    busy_machine: bool
    suspended: bool
    figures: list[Figure]
    only: dict[Side, list[str]]
    config: list[schema.Difference]
    watched: bool


class Unmatched(TypedDict):
    side: Side
    swept: Json


class Comparison(TypedDict):
    """What `dlprof compare --json` prints."""

    pairs: list[Pair]
    unmatched: list[Unmatched]
    environment: list[schema.Difference]


def compare(first: list[Run], second: list[Run]) -> Comparison:
    """Pair the runs by their swept values, and compare each pair. Ratios are second over first."""
    pairs, unmatched = _matched(first, second)
    return {
        "pairs": [_pair(a, b) for a, b in pairs],
        "unmatched": unmatched,
        "environment": environment_differences(
            *(r[0].header["environment"] for r in (first, second))
        ),
    }


def regressions(comparison: Comparison, tolerance: float) -> list[Pair]:
    """Return the pairs that broke, or whose rate fell beyond both `tolerance` and the noise."""
    return [
        pair
        for pair in comparison["pairs"]
        if (pair["status"]["b"] != "ok" and pair["status"]["a"] == "ok")
        or any(
            each["unit"] == "rate" and each["verdict"] == "slower" and each["ratio"] < 1 - tolerance
            for each in pair["figures"]
        )
    ]


def _matched(first: list[Run], second: list[Run]) -> tuple[list[tuple[Run, Run]], list[Unmatched]]:
    if len(first) == 1:  # one baseline for all
        return [(first[0], run) for run in second], []
    if len(second) == 1:
        return [(run, second[0]) for run in first], []
    waiting = group(second, _identity)
    pairs = []
    unmatched: list[Unmatched] = []
    for run in first:
        if twins := waiting.get(_identity(run)):
            pairs.append((run, twins.pop(0)))
        else:
            unmatched.append({"side": "a", "swept": run.swept})
    unmatched += [{"side": "b", "swept": run.swept} for rest in waiting.values() for run in rest]
    return pairs, unmatched


def _identity(run: Run) -> str:
    return json.dumps(run.swept, sort_keys=True)


def _pair(a: Run, b: Run) -> Pair:
    notes = {note["code"] for run in (a, b) for note in run.select(schema.Note)}
    before, after = dict(_figures(a)), dict(_figures(b))
    shared = [compare_figure(name, before[name], after[name]) for name in before if name in after]
    return {
        "swept": {k: v for k, v in (a.swept | b.swept).items() if a.swept.get(k, v) == v},
        "status": {"a": a.summary["status"], "b": b.summary["status"]},
        "steady": all(run.summary["steady"] is not False for run in (a, b)),
        "busy_machine": "busy_machine" in notes,
        "suspended": "suspended" in notes,
        "figures": shared,
        "only": {
            "a": [n for n in before if n not in after],
            "b": [n for n in after if n not in before],
        },
        "config": config_differences(a.header["config"], b.header["config"]),
        "watched": a.origin.is_real_training and b.origin.is_real_training,
    }


def compare_figure(name: str, before: Repeats, after: Repeats) -> Figure:
    unit, sides = before.unit, (before, after)
    own = math.hypot(*(fmean(widths or [0]) / len(values) ** 0.5 for _, values, widths, _ in sides))
    ratio, repeated = ratio_of_means(after.values, before.values, least=max(SMALLEST, own))
    has_repeats = repeated is not None
    noise = math.log(repeated[1] / ratio) if repeated else math.hypot(own, ALLOWANCES[unit])
    error = math.exp(math.hypot(noise, max(before.drift, after.drift)))
    interval = ratio / error, ratio * error
    above, below = WORDS[unit]
    is_undecided = unit == "rate" and outcome_of(interval) == "undecided"
    return {
        "name": name,
        "unit": unit,
        "a": fmean(before.values),
        "b": fmean(after.values),
        "ratio": ratio,
        "ratio_ci95": list(interval),
        "repeats": has_repeats,
        "verdict": above if interval[0] > 1 else below if interval[1] < 1 else NOISE,
        "undecided": is_undecided,
    }


def _figures(run: Run) -> Iterator[tuple[str, Repeats]]:
    if run.summary["status"] in ("failed", "hung"):
        return
    found = loader_figures(_repeats(run, run.result)) if run.result else {}
    for load in run.select(schema.Load):
        if load["bytes_per_s"]:
            name = f"{load['reader']}, {load['cache']}, {load['size_bytes']} B (bytes/s)"
            found.setdefault(name, Repeats("rate", [], [])).values.append(load["bytes_per_s"])
    yield from ((name, each) for name, each in found.items() if min(each.values, default=0) > 0)


def _repeats(run: Run, headline: schema.Result) -> list[View]:
    endings = {each["trial"]: (each["label"], each["status"]) for each in run.select(schema.Trial)}
    trials = {trial for trial in endings if endings[trial] == endings[headline["trial"]]}
    results = run.select(schema.Result, loader=headline["loader"])
    return [view_of(run, each) for each in results if each["trial"] in trials]


def loader_figures(repeats: list[View]) -> dict[str, Repeats]:
    results = [view.result for view in repeats]
    widths = [half_width(r["samples_per_s"], r["samples_per_s_ci95"]) or 0.0 for r in results]
    busy_cores = fmean(known(each["busy_cores"] for each in results) or [0])
    drift = DRIFT if busy_cores >= CPU_BOUND else 0.0
    drift += max(map(_crowding, repeats), default=0.0)
    rates = known(rate_over_epochs(view) or view.result["samples_per_s"] for view in repeats)
    found = {
        "throughput": Repeats("rate", rates, widths, drift),
        "first batch": Repeats("start", known(r["first_batch_s"] for r in results), []),
        "epoch restart": Repeats("start", known(map(_restart_s, repeats)), []),
        "peak memory": Repeats("bytes", known(r["peak_memory_bytes"] for r in results), []),
    }
    efforts = [each for view in repeats for each in view.select(schema.Effort)]
    queued_share = fmean(known(each["queued_share"] for each in efforts) or [0])
    for stage in (each for view in repeats for each in view.select(schema.Stage)):
        own = found.setdefault(f"stage {stage_name(stage)}", Repeats("time", [], [], drift))
        own.values.append(stage["mean_s"])
        own.widths.append(_queueing_error(stage, queued_share))
    return {name: each for name, each in found.items() if min(each.values, default=0) > 0}


def _crowding(view: View) -> float:
    """Return the relative error from other programs, which may have taken their cores from this."""
    others, own = view.cores_of_others or 0.0, view.result["busy_cores"] or 0.0
    if others < BUSY_MACHINE * view.cores or others + own < FULL * view.cores:
        return 0.0
    return math.log(view.cores / max(view.cores - others, own, 0.1))


def _restart_s(view: View) -> float | None:
    """Return the median time to the first batch, over the epochs after the first."""
    later = [each["first_batch_s"] for each in view.select(schema.Epoch) if each["epoch"]]
    return median(later) if later else None


def _queueing_error(stage: schema.Stage, queued_share: float) -> float:
    """Return a stage's relative error if all of the waiting for a core fell into that stage."""
    if not (stage["share"] and stage["cpu_s"]):
        return 0.0
    queued_s = queued_share * stage["mean_s"] / stage["share"]
    return max(0.0, math.log(stage["mean_s"] / max(stage["cpu_s"], stage["mean_s"] - queued_s)))
