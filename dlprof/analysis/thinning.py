"""Joins a rank's windows, so that hundreds of ranks fit in memory. Its rate and totals stay."""

from typing import Any, cast

from dlprof.analysis.steady import estimate
from dlprof.analysis.times import TIMES, histogram_of
from dlprof.records import group, schema, total

SUMMED = (
    *("duration_s", "batches", "samples", "images", "wait_s", "transfer_s", "step_s", "make_s"),
    *("receive_s", "pin_s", "ready_s", "lag_s"),
)


def thinned(windows: list[schema.Window], most: int) -> list[schema.Window]:
    found = estimate(windows, [])
    if len(windows) <= most or found.basis != "steady":
        return windows
    steady = cast(list[schema.Window], found.blocks)
    stride, chosen = -(-len(steady) // most), set(map(id, steady))
    joined = [_joined(steady[at : at + stride], "body") for at in range(0, len(steady), stride)]
    others = group((each for each in windows if id(each) not in chosen), lambda e: e["phase"])
    joined += [_joined(own, "ramp" if phase == "body" else phase) for phase, own in others.items()]
    return sorted(joined, key=lambda each: each["time_s"])


def _joined(windows: list[schema.Window], phase: schema.Phase) -> schema.Window:
    """Without leads, since it is known by now which windows are steady."""
    loose: list[Any] = windows
    joined = loose[0] | {key: total(each[key] for each in loose) for key in SUMMED}
    idle = [each["idle_s"] for each in windows]
    busy = [each["worker_busy_s"] for each in windows]
    histograms = {name: histogram_of(windows, name) for name in TIMES}
    joined |= {
        "phase": phase,
        "idle_s": None if None in idle else total(idle),
        "lead_start_s": None,
        "lead_end_s": None,
        "worker_busy_s": [
            sum(own[worker] for own in busy if worker < len(own))
            for worker in range(max(map(len, busy)))
        ],
        "histograms": {name: each.stored() for name, each in histograms.items() if each.count},
    }
    return cast(schema.Window, joined)
