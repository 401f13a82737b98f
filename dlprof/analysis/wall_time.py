"""Breaks down a run's wall time, from the start of its process to the end of its loaders."""

from collections.abc import Sequence

from dlprof.analysis.loss import TimeLost, slowest_totals, time_lost, waiting_for_ranks
from dlprof.analysis.views import View
from dlprof.records import highest, ratio, schema

MOST_OF_IT = 0.8


def runs_within_steps(other: View, training: View) -> bool:
    """Return whether `other` runs within the training's steps, as in a zip(), not between them."""
    if not training.origin.is_real_training:
        return False
    is_a_pause = any(
        each["other_loader"] == other.loader["loader"] for each in training.select(schema.Pause)
    )
    are_in_one_thread = _is_main(other) and _is_main(training)
    return are_in_one_thread and not is_a_pause and _epochs_overlap(other, training)


def evaluations(training: View, others: Sequence[View]) -> list[View]:
    if not training.origin.is_real_training:
        return []
    return [other for other in others if not runs_within_steps(other, training)]


def busy_s(view: View) -> float:
    """Return the seconds for which the loader was iterated, on one rank."""
    if totals := slowest_totals(view):
        return totals["waiting_s"] + totals["step_s"] + totals["restarts_s"]
    return sum(each["duration_s"] for each in view.select(schema.Window)) / view.result["ranks"]


def rate_over_epochs(view: View) -> float | None:
    """Return the rate of a script's whole epochs, if its steady state is too little of them to
    stand for its training. Otherwise the result's rate does."""
    totals = slowest_totals(view)
    if not (totals and view.origin.is_real_training and view.batch_s and totals["epochs"] > 1):
        return None
    is_covered = (view.result["measured_s"] or 0.0) >= MOST_OF_IT * busy_s(view)
    if is_covered or time_lost(view).is_behind_a_thread:
        return None
    return ratio(sum(each["samples"] for each in view.select(schema.Totals)), busy_s(view))


def lost_in_steps_s(training: View, others: Sequence[View]) -> float:
    """Return the seconds that the training's steps spent waiting for other loaders."""
    within = (other for other in others if runs_within_steps(other, training))
    totals = filter(None, map(slowest_totals, within))
    return sum(each["waiting_s"] + each["restarts_s"] for each in totals)


def wall_time(view: View, others: Sequence[View]) -> schema.WallTime | None:
    if (totals := slowest_totals(view)) is None:
        return None
    loss, evaluated = time_lost(view), evaluations(view, others)
    waiting_s, data_work_s, step_s = _within_epochs(
        view, loss, totals, lost_in_steps_s(view, others)
    )
    training_s = waiting_s + data_work_s + step_s
    early_s, evaluation_s = _evaluation_s(evaluated, totals["started_s"])
    start_up_s = max(0.0, totals["started_s"] - early_s)
    ended_s = highest(each["time_s"] for each in view.select(schema.Usage)) or totals["ended_s"]
    accounted_s = start_up_s + training_s + totals["restarts_s"]
    total_s = max(ended_s, accounted_s)
    evaluation_s = min(evaluation_s, total_s - accounted_s)  # a thread's may overlap the training
    samples = sum(each["samples"] for each in view.select(schema.Totals))
    epochs_s = training_s + totals["restarts_s"]
    return {
        "kind": "wall_time",
        "loader": view.loader["loader"],
        "total_s": total_s,
        "start_up_s": start_up_s,
        "waiting_s": waiting_s,
        "data_work_s": data_work_s,
        "step_s": step_s,
        "restarts_s": totals["restarts_s"],
        "evaluation_s": evaluation_s,
        "pauses_s": total_s - accounted_s - evaluation_s,
        "samples_per_s": view.result["samples"] / total_s,
        # A thread that prefetches ends before the training does.
        "training_samples_per_s": None if loss.is_behind_a_thread else ratio(samples, epochs_s),
    }


def _within_epochs(
    view: View, loss: TimeLost, totals: schema.Totals, other_loaders_s: float
) -> tuple[float, float, float]:
    """Split the time within epochs into waiting, data work and the step itself."""
    whole_s = totals["waiting_s"] + totals["step_s"]
    steady_s = (view.batch_s or 0.0) * totals["batches"]
    waiting_s = totals["waiting_s"] + waiting_for_ranks(view) * steady_s + other_loaders_s
    waiting_s = loss.waiting * whole_s if loss.is_behind_a_thread else min(whole_s, waiting_s)
    data_work_s = min(whole_s - waiting_s, loss.in_loop * steady_s)
    return waiting_s, data_work_s, whole_s - waiting_s - data_work_s


def _evaluation_s(views: list[View], started_s: float) -> tuple[float, float]:
    """Return the seconds of evaluation before the training began, and in total."""
    early_s = whole_s = 0.0
    for view in views:
        epochs = [each for each in view.select(schema.Epoch) if each["rank"] == view.loader["rank"]]
        early_s += sum(each["duration_s"] for each in epochs if each["time_s"] < started_s)
        whole_s += max(busy_s(view), sum(each["duration_s"] for each in epochs))
    return early_s, whole_s


def _is_main(view: View) -> bool:
    return all(each["about"] != "thread" for each in view.select(schema.BlindSpot))


def _epochs_overlap(other: View, training: View) -> bool:
    own, theirs = (each.select(schema.Epoch)[:8] for each in (training, other))
    return any(
        a["time_s"] < b["time_s"] + b["duration_s"] / 2 < a["time_s"] + a["duration_s"]
        for a in own
        for b in theirs
    )
