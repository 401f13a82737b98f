"""Computes the training time that is lost to data, for the verdict, the gains and `rerun`."""

from dataclasses import dataclass
from statistics import median

from dlprof.analysis.ranks import lost_share, straggler_wait_s
from dlprof.analysis.views import View
from dlprof.records import schema

MOST_LOST = 0.999  # so that the speed-up which follows from a share is finite
# A main thread that waits for this share of its time has only handed the training to another.
ONLY_WAITING = 0.97
# Less than this share of the sampled time shows nothing.
SEEN = 0.02
# No copy to a device is slower. What a blocking one takes beyond that is a wait for the device.
SLOWEST_COPY_BYTES_PER_S = 1e9
# A shorter step is only the loop's own overhead.
SHORTEST_STEP_S = 200e-6


@dataclass(frozen=True)
class TimeLost:
    """The shares of a training's time that are lost to data. `waiting` and `in_loop` are shares of
    the steady state. If only bounds are known, each is the upper one."""

    waiting: float  # for the loader, on the rank that each step waits for
    in_loop: float  # data work in the training loop
    total: float  # of all the training, with the restarts of its epochs
    step_s: float | None  # as it would be with a loader that is never late
    basis: schema.VerdictBasis
    blind_spot: str | None = None  # why only bounds are known
    is_behind_a_thread: bool = False


def time_lost(view: View) -> TimeLost:
    unseen = {each["about"]: each["reason"] for each in view.select(schema.BlindSpot)}
    if any(window["lag_s"] is not None for window in view.select(schema.Window)):
        unseen.setdefault("device", "too little of the run was timed on the GPU")
    is_timed = view.result["device_idle_share"] is not None
    blind_spot = None if is_timed else unseen.get("device")
    waiting, step_s = _waiting(view), view.result["step_mean_s"]
    is_behind_a_thread = "thread" in unseen and not _trains_in_its_thread(view)
    if is_behind_a_thread:
        if (found := _main_threads_wait(view)) is None:
            blind_spot = unseen["thread"]
        else:
            waiting = found
    if view.batch_s and (is_behind_a_thread or straggler_wait_s(view) is not None):
        step_s = view.batch_s * (1 - waiting) if step_s else None
    in_loop = min(1 - waiting, in_loop_s(view) / view.batch_s) if view.batch_s else 0.0
    total = waiting + in_loop if is_behind_a_thread else _with_restarts(view, waiting, in_loop)
    basis: schema.VerdictBasis = "bounds" if blind_spot else "device" if is_timed else "host"
    return TimeLost(
        waiting, in_loop, min(MOST_LOST, total), step_s, basis, blind_spot, is_behind_a_thread
    )


def true_steps(view: View) -> list[float] | None:
    """Return the recorded step times, or one corrected time if they include waits for other ranks
    or were measured in a prefetching thread."""
    recorded, step_s = view.one(schema.Steps), time_lost(view).step_s
    if recorded is None:
        return None
    return [step_s] if step_s and step_s != view.result["step_mean_s"] else recorded["steps_s"]


def in_loop_s(view: View) -> float:
    """Return the loop's data work per batch, less what overlaps with a device that is busy."""
    loop, handover = view.one(schema.Loop), view.one(schema.Handover)
    if loop is None:
        return 0.0
    timed = [window for window in view.select(schema.Window) if window["lag_s"] is not None]
    lag_s = sum(w["lag_s"] or 0.0 for w in timed) / max(1, sum(w["batches"] for w in timed))
    slowest_copy_s = ((handover and handover["batch_bytes"]) or 0.0) / SLOWEST_COPY_BYTES_PER_S
    overlapped_s = loop["data_work_s"] - lag_s
    return max(0.0, min(overlapped_s + loop["copy_s"], max(0.0, overlapped_s) + slowest_copy_s))


def slowest_totals(view: View) -> schema.Totals | None:
    return max(view.select(schema.Totals), key=lambda each: each["waiting_s"], default=None)


def waiting_for_ranks(view: View) -> float:
    """Return the share of time that even the slowest rank waits for other ranks' late batches."""
    slowest = max(map(lost_share, view.select(schema.Rank)), default=lost_share(view.result))
    return max(0.0, _waiting(view) - slowest)


def restart_cost(view: View) -> tuple[float, float] | None:
    """Return the seconds that restarting the workers costs an epoch, and the epoch's seconds."""
    epochs = [each for each in view.select(schema.Epoch) if each["complete"] or each["batches"] > 1]
    first = min((epoch["epoch"] for epoch in epochs), default=0)  # a peek before it is no epoch
    later = [epoch for epoch in epochs if epoch["epoch"] > first]
    is_restarted = view.workers and view.loader["persistent_workers"] is False
    if not (later and is_restarted and view.epoch_batches):
        return None
    # Workers that stayed would also need one batch's time to begin an epoch.
    make_s = view.result["make_p50_s"] or 0
    lost_s = max(0.0, median(epoch["first_batch_s"] for epoch in later) - make_s)
    longest = max(epochs, key=lambda epoch: epoch["batches"])
    each_s = (longest["duration_s"] - longest["first_batch_s"]) / longest["batches"]
    return lost_s, lost_s + make_s + each_s * view.epoch_batches


def _waiting(view: View) -> float:
    share, ranks = lost_share(view.result), view.select(schema.Rank)
    if ranks and view.batch_s:
        share += (straggler_wait_s(view) or 0.0) / view.batch_s
    return min(MOST_LOST, max([share, *map(lost_share, ranks)]))


def _trains_in_its_thread(view: View) -> bool:
    """Return whether the fetching thread also trains: it has a step that is not a wait on a full
    queue, and the main thread only waits."""
    loop = view.one(schema.Loop)
    if loop is None or lost_share(view.result) >= ONLY_WAITING:
        return False
    is_main_idle = loop["waiting_s"] >= ONLY_WAITING * loop["batch_s"]
    return is_main_idle and loop["blocked_s"] < SEEN * loop["batch_s"]


def _main_threads_wait(view: View) -> float | None:
    """Return the share of time that the main thread waits for a prefetching thread, or None if that
    is unknown. Seeing no wait counts only if the queue was full."""
    if (loop := view.one(schema.Loop)) is None:
        return None
    waiting, blocked = loop["waiting_s"] / loop["batch_s"], loop["blocked_s"] / loop["batch_s"]
    return waiting if waiting < ONLY_WAITING and max(waiting, blocked) >= SEEN else None


def _with_restarts(view: View, waiting: float, in_loop: float) -> float:
    """Return the lost share with epoch restarts, from a script's totals if it began two epochs."""
    steady, totals = waiting + in_loop, slowest_totals(view)
    if view.origin.is_real_training and totals and totals["epochs"] > 1 and totals["steps"]:
        step_s = totals["step_s"] * totals["batches"] / totals["steps"]
        in_steps_s = (in_loop + waiting_for_ranks(view)) * (view.batch_s or 0) * totals["batches"]
        outside_s = totals["waiting_s"] + totals["restarts_s"]
        return (outside_s + min(step_s, in_steps_s)) / (outside_s + step_s)
    if view.result["basis"] != "epochs" and (restart := restart_cost(view)):
        return 1 - (1 - steady) * (1 - restart[0] / restart[1])
    return steady
