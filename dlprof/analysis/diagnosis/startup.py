"""Rules on what holds up the first batch: the script's set-up, and starting the workers."""

import re
from collections.abc import Iterable, Sequence
from statistics import median

from dlprof import units
from dlprof.analysis.diagnosis.case import WORTH_A_WARNING, Case, Finding
from dlprof.analysis.diagnosis.spots import Paths, Spot, spot_at, where_built
from dlprof.analysis.loss import restart_cost
from dlprof.analysis.wall_time import busy_s
from dlprof.records import measured, schema

# A first batch is late once it takes this long, and this many times as long as the others.
LATE_S, LATE_BATCHES = 1.5, 5
SLOW_BUILD_S, VERY_SLOW_BUILD_S = 2.0, 30.0
# Set-up is the data's if its calls have a word for data in their names, and none for the model.
FOR_DATA = re.compile(r"data|loader|sampler|glob|walk|listdir|json|csv|pandas|arrow|token", re.I)
FOR_THE_MODEL = re.compile(r"model|pretrained|checkpoint|cuda|distributed|importlib", re.I)


def slow_start(case: Case) -> Finding | None:
    found = filter(None, (_late_first_batch(case), _slow_set_up(case)))
    return min(found, key=lambda each: each.severity == "info", default=None)


def _slow_set_up(case: Case) -> Finding | None:
    """Report a set-up that makes samples, which is seldom needed, or a slow dataset build."""
    paths, dataset = Paths(case, "set_up"), (case.loader["dataset_type"] or "?").rpartition(".")[2]

    def making(frames: Sequence[schema.Frame]) -> list[schema.Frame]:
        """Return the frames down to the one that asks for a sample, if any does."""
        for depth, frame in enumerate(frames):
            if frame["function"] == "__getitem__":
                return list(frames[:depth])
            if (frame["calls"] or "").endswith(f".{dataset}.__getitem__"):
                return list(frames[: depth + 1])
        return []

    def is_building(path: schema.CallPath) -> bool:
        calls = " ".join(frame["calls"] or "" for frame in path["frames"])
        is_named = bool(FOR_DATA.search(calls)) and not FOR_THE_MODEL.search(calls)
        return is_named or f".{dataset}." in calls

    def seconds(own: Iterable[schema.CallPath]) -> float:
        return sum(path["share"] * path["sampled_s"] for path in own)

    samples = [path for path in paths.all if making(path["frames"])]
    if (took_s := seconds(samples)) >= LATE_S:
        frames = max(samples, key=lambda path: path["share"])["frames"]
        spot = Spot(making(frames)[-1], frames)
        return Finding(
            "warning" if _is_felt(case, took_s) else "info",
            f"Before training, {spot.place} makes samples one by one in the main process, for "
            f"{units.seconds(took_s)}.",
            "take what it needs, such as lengths or labels, from the dataset's index, or store it",
            {"set_up_s": took_s},
            _gain(case, took_s),
            spot=spot,
        )
    took_s, line = seconds(filter(is_building, paths.all)), paths.costliest(is_building)
    if took_s < SLOW_BUILD_S or not line:
        return None
    is_long = took_s >= VERY_SLOW_BUILD_S or _gain(case, took_s) is not None
    return Finding(
        "warning" if is_long and _is_felt(case, took_s) else "info",
        f"Setting up the data takes {units.seconds(took_s)}, mostly at {line.place}.",
        "store what it works out, or leave that to __getitem__, where the workers share it",
        {"set_up_s": took_s},
        _gain(case, took_s),
        spot=line,
    )


def _is_felt(case: Case, start_s: float) -> bool:
    return 1 + start_s / (busy_s(case) or 1) >= WORTH_A_WARNING


def _gain(case: Case, start_s: float) -> float | None:
    """Return the run's speed-up without a cost that it has once, unless dlprof ended the run."""
    is_whole = case.origin.is_real_training and case.result["stop_reason"] != "stop_after"
    return 1 + start_s / (busy_s(case) or 1) if is_whole else None


def _late_first_batch(case: Case) -> Finding | None:
    first_batch_s, usual_s = case.result["first_batch_s"], case.result["make_mean_s"]
    if not (first_batch_s and usual_s) or first_batch_s < max(LATE_S, LATE_BATCHES * usual_s):
        return None
    if not (spot := slow_line(case, first_batch_s)):
        return None
    again = case.workers and case.loader["persistent_workers"] is False
    return Finding(
        "warning" if _is_felt(case, first_batch_s) else "info",
        f"The first batch takes {units.seconds(first_batch_s)}, and a later one "
        f"{units.seconds(usual_s)}. Most of that is at {spot.place}"
        f"{', which runs again in each worker of each epoch' if again else ''}.",
        "do that once, before the workers start, or skip it by seeking; if it fills a buffer, make "
        "that smaller",
        {"first_batch_s": first_batch_s, "make_s": usual_s},
        _gain(case, first_batch_s),
        spot=spot,
    )


def slow_line(case: Case, start_s: float) -> Spot | None:
    """Return a line, not an import, that takes a third of `start_s` in the first worker's start."""
    paths = Paths(case, "start")
    spot = paths.costliest(lambda path: "importlib" not in (path["frames"][-1]["calls"] or ""))
    return spot if spot and spot.share * paths.all[0]["sampled_s"] >= start_s / 3 else None


LARGE_PICKLE_BYTES = 4 << 20
SLOW_START_S = 1.0
NOTICEABLE_RESTART_S, COSTLY_RESTART_S, NOTICEABLE_SPEEDUP = 0.1, 0.2, 1.05
# Without a steady state, the waiting that these rules see is that of the restarts.
SYMPTOMS_OF_RESTARTS = ("too_few_workers", "hot_spot", "io_bound", "tiny_samples")


def large_pickle(case: Case) -> Finding | None:
    pickled, first_batch_s = case.one(schema.Pickle), case.result["first_batch_s"]
    if not pickled or pickled["size_bytes"] < LARGE_PICKLE_BYTES:
        return None
    name, size = next(iter(pickled["attributes"].items()), (None, 0))
    largest = case.loader["largest_collection"]
    most = f", about {units.size(size)} of it {name}" if name else ""
    return Finding(
        "warning" if measured(case.result["iter_s"]) >= SLOW_START_S else "info",
        f"Under {case.loader['start_method']}, each worker is sent a pickle of "
        f"{units.size(pickled['size_bytes'])}{most}. So they start one after another, and the "
        f"first batch takes {units.seconds(first_batch_s)}.",
        f"keep {name or 'the large attributes'} in a torch tensor, which is shared, or load it in "
        "the worker",
        {
            "size_bytes": pickled["size_bytes"],
            "dump_s": pickled["dump_s"],
            "attributes": pickled["attributes"],
            "first_batch_s": first_batch_s,
        },
        spot=spot_at(largest.get("frame"))
        if largest and name and name in largest["name"]
        else None,
    )


def worker_restart(case: Case) -> Finding | None:
    if any("restarted" in epoch for epoch in case.select(schema.Epoch)):
        return _new_iterators(case)
    if (cost := restart_cost(case)) is None:
        return None
    lost_s, epoch_s = cost
    speedup = epoch_s / max(1e-3, epoch_s - lost_s)
    if lost_s < NOTICEABLE_RESTART_S or speedup < NOTICEABLE_SPEEDUP:
        return None
    is_costly = lost_s >= COSTLY_RESTART_S and speedup >= WORTH_A_WARNING
    return Finding(
        "warning" if is_costly else "info",
        f"The workers start again for each epoch, which takes {units.seconds(lost_s)} of its "
        f"{units.seconds(epoch_s)}.",
        case.typed(persistent_workers=True),
        {"restart_s": lost_s, "epoch_s": epoch_s},
        speedup,
        case.overrides(persistent_workers=True),
        explains=() if case.result["steady"] else SYMPTOMS_OF_RESTARTS,
        spot=line if (line := slow_line(case, lost_s)) and line.is_users else where_built(case),
    )


def _new_iterators(case: Case) -> Finding | None:
    epochs = [epoch for epoch in case.select(schema.Epoch) if "restarted" in epoch]
    batches, lost_s = epochs[0]["batches"], median(epoch["wait_s"] for epoch in epochs)
    if not case.workers or case.headroom < WORTH_A_WARNING:
        return None
    making_s = (case.result["make_mean_s"] or 0.0) / case.workers
    when = "at every step" if batches == 1 else f"every {batches} steps"
    return case.slowdown(
        measured(case.batch_s) / making_s if making_s else case.headroom,
        f"The loop makes a new iterator {when}, as next(iter(loader)) does. The workers start "
        f"again each time, which costs {units.seconds(lost_s)}.",
        "call iter(loader) once, and next() on that at each step",
        {"restart_s": lost_s, "batches": batches},
        explains=(*SYMPTOMS_OF_RESTARTS, "cpu_saturated"),
        spot=spot_at(sampler["frame"]) if (sampler := case.one(schema.Sampler)) else None,
    )
