"""What one batch costs, and the settings that it was measured under."""

from dataclasses import dataclass

from dlprof.analysis.result import rank_estimates, timed_windows
from dlprof.analysis.views import View
from dlprof.records import Record, group, ratio, total
from dlprof.records.histogram import Histogram

# What a hand-over costs each side, for a trial that had no workers to measure it on.
HANDOVER_S, STORAGE_S, SHARING_BYTES_PER_S = 150e-6, 250e-6, 2e9
COPY_BYTES_PER_S, SLOWEST_SHARING_BYTES_PER_S = 5e9, 0.4e9


@dataclass(frozen=True)
class Setting:
    workers: int
    prefetch: int
    batch_size: float
    step_s: float
    cores: float  # of one machine, as are the ranks
    ranks: int = 1
    in_order: bool = True


@dataclass(frozen=True)
class Costs:
    """Times are seconds a batch, as they would be with a core always free."""

    measured: Setting
    result: Record
    makes: list[tuple[float, int]]  # a histogram of the time to make a batch
    make_s: float
    cpu_share: float  # of that time
    other_cpu_s: float  # in the worker's other threads, and between its batches
    consumer_cpu_s: float
    handling_s: float  # the consumer's part of the hand-over
    sharing_s: float  # what a worker pays for the shared memory that it collates into
    transfer_s: float
    batch_bytes: float
    sample_read_bytes: float | None


def costs_of(view: View) -> Costs | None:
    """None without probes, or without a rate."""
    result, effort, handover = view.result, view.one("effort"), view.one("handover")
    if not (effort and result["samples_per_s"] and result["make_mean_s"]):
        return None
    windows = timed_windows(view.records, rank_estimates(view.records))
    setting = _setting(view, windows)
    wall, queued = result["make_mean_s"], min(0.99, effort["queued_share"] or 0.0)
    make = wall * (1 - queued)
    cpu = min(make, wall * effort["all_threads_cpu_share"])
    main_cpu = _main_cpu_s(view, windows)
    size, read = handover["batch_bytes"] or 0.0, effort["read_bytes"]
    if setting.workers:
        worker_cpu = max(cpu, effort["batch_cpu_s"] * min(1.0, _timed_drift(view, wall)))
        consumer_cpu = main_cpu or 0.0
        # With a step, only the quickest waits show what next() costs when a batch is ready.
        ready_wait = result["wait_p5_s"] if setting.step_s else result["wait_mean_s"]
        handling = max(handover["receive_s"] or 0.0, min(consumer_cpu, ready_wait))
    else:
        handling = HANDOVER_S + STORAGE_S * (handover["batch_storages"] or 0)
        worker_cpu = wall * effort["all_threads_cpu_share"] + handling + size / SHARING_BYTES_PER_S
        consumer_cpu = handling + max(0.0, (main_cpu or 0) - wall * effort["all_threads_cpu_share"])
    return Costs(
        measured=setting,
        result=result,
        makes=Histogram(w["histograms"]["make"] for w in windows if w["make_s"]).buckets(),
        make_s=make,
        cpu_share=cpu / make,
        other_cpu_s=worker_cpu - cpu,
        consumer_cpu_s=consumer_cpu,
        handling_s=handling,
        sharing_s=_sharing_s(view, make) if setting.workers else size / SHARING_BYTES_PER_S,
        transfer_s=result["transfer_mean_s"] or 0.0,
        batch_bytes=size,
        sample_read_bytes=None if read is None else max(read, effort["storage_bytes"]),
    )


def _sharing_s(view: View, make_s: float) -> float:
    """What collating takes beyond a plain copy, as far as shared memory can explain it."""
    size, storages = (view.one("handover")[key] or 0 for key in ("batch_bytes", "batch_storages"))
    share = sum(stage["share"] for stage in view.select("stage") if stage["name"] == "collate")
    most = size / SLOWEST_SHARING_BYTES_PER_S + storages * STORAGE_S / 2
    return float(max(0.0, min(0.9 * share * make_s - size / COPY_BYTES_PER_S, most)))


def _timed_drift(view: View, wall: float) -> float:
    """The probes also timed the ramp, whose batches can be slower than the steady ones."""
    timed = total(view.select("stage"), "mean_s") * view.batch_size
    return float(wall / timed)


def _setting(view: View, windows: list[Record]) -> Setting:
    loader = view.loader
    return Setting(
        workers=view.workers,
        prefetch=loader["prefetch_factor"] or 2,
        batch_size=total(windows, "samples") / total(windows, "batches"),
        step_s=view.result["step_mean_s"] or 0.0,
        cores=view.header["environment"]["usable_cores"],
        ranks=view.local_ranks,
        in_order=loader["in_order"] is not False,
    )


def _main_cpu_s(view: View, windows: list[Record]) -> float | None:
    start, end = min(w["time_s"] for w in windows), max(w["time_s"] for w in windows)
    mains = (
        p for p in view.select("process") if p["role"] == "main" and start <= p["time_s"] <= end
    )
    readings = max(group(mains, "pid").values(), key=len, default=[])
    if len(readings) < 2:
        return None
    used, seconds = (readings[-1][key] - readings[0][key] for key in ("cpu_s", "time_s"))
    return ratio(used * total(windows, "duration_s"), seconds * total(windows, "batches"))
