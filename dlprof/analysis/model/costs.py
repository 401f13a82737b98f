"""Works out what one batch costs, and the settings that it was measured under."""

from dataclasses import dataclass, replace

from dlprof.analysis.loss import time_lost
from dlprof.analysis.result import rank_estimates, timed_windows
from dlprof.analysis.times import histogram_of
from dlprof.analysis.views import View
from dlprof.records import Unmeasured, group, highest, measured, ratio, schema

# What a hand-over costs each side, for a trial that had no workers to measure it on.
HANDOVER_S, STORAGE_S, SHARING_BYTES_PER_S = 150e-6, 250e-6, 2e9
COPY_BYTES_PER_S, SLOWEST_SHARING_BYTES_PER_S = 5e9, 0.4e9


@dataclass(frozen=True)
class Setting:
    workers: int
    prefetch: int
    batch_size: float
    step_s: float
    cores: float  # on one machine, as are `ranks`
    ranks: int = 1
    in_order: bool = True


@dataclass(frozen=True)
class Costs:
    """The costs of one batch. Times are in seconds, as they would be with a core always free."""

    measured: Setting
    result: schema.Result
    samples_per_s: float
    first_batch_s: float
    makes: list[tuple[float, int]]  # a histogram of the time to make a batch
    make_s: float
    cpu_share: float  # of that time
    other_cpu_s: float  # in the worker's other threads, and between its batches
    consumer_cpu_s: float
    handling_s: float  # the consumer's part of the hand-over
    sharing_s: float  # what a worker pays for the shared memory that it collates into
    pin_s: float  # with receiving, where a thread does both
    transfer_s: float
    batch_bytes: float
    sample_read_bytes: float | None
    least_handling_s: float  # from a worker that has nothing else to do

    def without(self, share: float) -> "Costs":
        """Remove `share` of the time to make a batch, and of a busy worker's slower hand-over."""
        spared_s = share * max(0.0, self.handling_s - self.least_handling_s)
        return replace(
            self,
            make_s=self.make_s * (1 - share),
            other_cpu_s=self.other_cpu_s * (1 - share),
            handling_s=self.handling_s - spared_s,
        )


def costs_of(view: View) -> Costs | None:
    """Return a batch's costs, or None without probes, a rate, or a known split of the work."""
    if view.working_workers not in (None, view.workers) or view.works_in_the_loop:
        return None
    try:
        return _costs(view, measured(view.one(schema.Effort)), measured(view.one(schema.Handover)))
    except Unmeasured:
        return None


def _costs(view: View, effort: schema.Effort, handover: schema.Handover) -> Costs:
    result = view.result
    rate, wall = measured(result["samples_per_s"] or None), measured(result["make_mean_s"] or None)
    windows = timed_windows(view.records, rank_estimates(view.records))
    setting = _setting(view, windows)
    make = wall * (1 - min(0.99, effort["queued_share"] or 0.0))
    all_threads_cpu = wall * measured(effort["all_threads_cpu_share"])
    cpu = min(make, all_threads_cpu)
    main_cpu = _main_cpu_s(view, windows)
    size, storages = handover["batch_bytes"] or 0.0, handover["batch_storages"] or 0.0
    if setting.workers:
        worker_cpu = max(
            cpu, measured(effort["batch_cpu_s"]) * min(1.0, _ramp_correction(view, wall))
        )
        consumer_cpu = main_cpu or 0.0
        # With a step, only the quickest waits show what next() costs when a batch is ready.
        ready_wait = measured(result["wait_p5_s"] if setting.step_s else result["wait_mean_s"])
        handling = max(handover["receive_s"] or 0.0, min(consumer_cpu, ready_wait))
        sharing = _sharing_s(view, make, size, storages)
    else:
        handling, sharing = HANDOVER_S + STORAGE_S * storages, size / SHARING_BYTES_PER_S
        worker_cpu = all_threads_cpu + handling + sharing
        consumer_cpu = handling + max(0.0, (main_cpu or 0) - all_threads_cpu)
    if (pin_s := handover["pin_s"] or 0.0) and setting.workers:
        pin_s += handover["receive_s"] or 0.0
        handling = min(handling, HANDOVER_S)
    return Costs(
        measured=setting,
        result=result,
        samples_per_s=rate,
        first_batch_s=measured(result["first_batch_s"]),
        makes=histogram_of(windows, "make").buckets(),
        make_s=make,
        cpu_share=cpu / make,
        other_cpu_s=worker_cpu - cpu,
        consumer_cpu_s=consumer_cpu,
        handling_s=handling,
        sharing_s=sharing,
        pin_s=pin_s,
        transfer_s=result["transfer_mean_s"] or 0.0,
        batch_bytes=size,
        sample_read_bytes=highest([effort["read_bytes"], effort["storage_bytes"]]),
        least_handling_s=HANDOVER_S + STORAGE_S * storages,
    )


def _sharing_s(view: View, make_s: float, size: float, storages: float) -> float:
    """Return what collating takes beyond a plain copy, as far as shared memory can explain it."""
    share = sum(stage["share"] for stage in view.select(schema.Stage) if stage["name"] == "collate")
    most = size / SLOWEST_SHARING_BYTES_PER_S + storages * STORAGE_S / 2
    return float(max(0.0, min(0.9 * share * make_s - size / COPY_BYTES_PER_S, most)))


def _ramp_correction(view: View, wall: float) -> float:
    """Return a steady batch's time over the probes' mean, which includes the slower ramp."""
    timed = sum(stage["mean_s"] for stage in view.select(schema.Stage)) * view.batch_size
    return float(wall / timed)


def _setting(view: View, windows: list[schema.Window]) -> Setting:
    loader = view.loader
    return Setting(
        workers=view.workers,
        prefetch=loader["prefetch_factor"] or 2,
        batch_size=sum(w["samples"] for w in windows) / sum(w["batches"] for w in windows),
        step_s=time_lost(view).step_s or 0.0,
        cores=view.header["environment"]["usable_cores"],
        ranks=view.local_ranks,
        in_order=loader["in_order"] is not False,
    )


def _main_cpu_s(view: View, windows: list[schema.Window]) -> float | None:
    start, end = min(w["time_s"] for w in windows), max(w["time_s"] for w in windows)
    mains = (
        p
        for p in view.select(schema.Process)
        if p["role"] == "main" and start <= p["time_s"] <= end
    )
    readings = max(group(mains, lambda each: each["pid"]).values(), key=len, default=[])
    if len(readings) < 2:
        return None
    first, last = readings[0], readings[-1]
    batch_s = sum(w["duration_s"] for w in windows) / sum(w["batches"] for w in windows)
    return ratio((last["cpu_s"] - first["cpu_s"]) * batch_s, last["time_s"] - first["time_s"])
