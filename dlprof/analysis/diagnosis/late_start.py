"""The rule on work that holds up the first batch: in a worker, or in the script before that."""

from collections.abc import Iterable, Sequence

from dlprof import units
from dlprof.analysis.diagnosis.case import WORTH_A_WARNING, Case, Finding
from dlprof.analysis.diagnosis.spots import Paths, Spot
from dlprof.records import schema

# A first batch is late once it takes this long, and this many times as long as the others.
LATE_S, LATE_BATCHES = 1.5, 5
SLOW_BUILD_S, VERY_SLOW_BUILD_S = 2.0, 30.0


def slow_start(case: Case) -> Finding | None:
    found = filter(None, (_late_first_batch(case), _slow_set_up(case)))
    return min(found, key=lambda each: each.severity == "info", default=None)


def _slow_set_up(case: Case) -> Finding | None:
    """A dataset may need long to be built, but seldom needs its samples to be made for that."""
    paths, dataset = Paths(case, "set_up"), (case.loader["dataset_type"] or "?").rpartition(".")[2]

    def making(frames: Sequence[schema.Frame]) -> list[schema.Frame]:
        """The frames down to the one that asks for a sample."""
        for depth, frame in enumerate(frames):
            if frame["function"] == "__getitem__":
                return list(frames[:depth])
            if (frame["calls"] or "").endswith(f".{dataset}.__getitem__"):
                return list(frames[: depth + 1])
        return []

    def is_building(path: schema.CallPath) -> bool:
        return any(f".{dataset}." in (frame["calls"] or "") for frame in path["frames"])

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
            spot=spot,
        )
    took_s, line = seconds(filter(is_building, paths.all)), paths.costliest(is_building)
    if took_s < SLOW_BUILD_S or not line:
        return None
    return Finding(
        "warning" if took_s >= VERY_SLOW_BUILD_S and _is_felt(case, took_s) else "info",
        f"Building the dataset takes {units.seconds(took_s)}, mostly at {line.place}.",
        "store what it works out, or leave that to __getitem__, where the workers share it",
        {"set_up_s": took_s},
        spot=line,
    )


def _is_felt(case: Case, start_s: float) -> bool:
    windows = case.select(schema.Window)
    run_s = sum(window["duration_s"] for window in windows) / case.result["ranks"]
    return 1 + start_s / (run_s or 1) >= WORTH_A_WARNING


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
        spot=spot,
    )


def slow_line(case: Case, start_s: float) -> Spot | None:
    """Of the first worker's start, if it explains a third of that time. An import is no mistake."""
    paths = Paths(case, "start")
    spot = paths.costliest(lambda path: "importlib" not in (path["frames"][-1]["calls"] or ""))
    return spot if spot and spot.share * paths.all[0]["sampled_s"] >= start_s / 3 else None
