"""The `result` record of one loader in one trial, from that trial's other records."""

from statistics import fmean
from typing import Any

from dlprof.analysis.interval import mean_interval
from dlprof.analysis.steady import MIN_WINDOWS, Basis, Estimate, estimate, total_rate
from dlprof.records import Record, group, highest, known, ratio, select, total
from dlprof.records.histogram import Histogram

TIMES = ("wait", "transfer", "step", "make")
PERCENTILES = (1, 5, 50, 95, 99)
FAULTS = ("failed", "hung", "interrupted", "unfinished")
WORST_FIRST: tuple[Basis, ...] = ("nothing", "start", "epochs", "body", "steady")


def rank_estimates(records: list[Record]) -> dict[int, Estimate]:
    """Of the ranks that got any batch."""
    windows, epochs = (group(select(records, kind), "rank") for kind in ("window", "epoch"))
    found = {rank: estimate(windows[rank], epochs.get(rank, [])) for rank in sorted(windows)}
    return {rank: e if e.blocks else Estimate("start", windows[rank]) for rank, e in found.items()}


def timed_windows(records: list[Record], estimates: dict[int, Estimate]) -> list[Record]:
    """The windows that the rate rests on; all of them where it rests on whole epochs."""
    windows = group(select(records, "window"), "rank")
    return [
        window
        for rank, each in estimates.items()
        for window in (each.blocks if each.basis in ("steady", "body") else windows[rank])
    ]


def result(records: list[Record], stop_reason: str) -> Record:
    """`records` are those of one trial and one loader."""
    estimates = rank_estimates(records)
    ranks = list(estimates.values()) or [Estimate("nothing", [])]
    rate, interval = total_rate(ranks)
    basis = min((rank.basis for rank in ranks), key=WORST_FIRST.index)
    is_scant = basis == "start" or min(len(rank.blocks) for rank in ranks) < MIN_WINDOWS
    if stop_reason in FAULTS and is_scant:
        rate = interval = None  # the few batches before a fault are no measurement
    everything, timed = select(records, "window"), timed_windows(records, estimates)
    loaders, startups = select(records, "loader"), select(records, "startup")
    return {
        "samples": total(everything, "samples") or 0,
        "batches": total(everything, "batches") or 0,
        "samples_per_s": rate,
        "samples_per_s_ci95": interval,
        "images_per_s": _images_per_s(ranks, rate),
        "steady": basis == "steady",
        "basis": basis,
        "ranks": len(loaders),
        "slowest_rank": None,
        "stop_reason": stop_reason,
        "measured_s": min(rank.seconds for rank in ranks) or None,
        "drained_s": max(rank.drained_s for rank in ranks),
        "blocks": min(len(rank.blocks) for rank in ranks),
        "dataset_build_s": highest(loaders, "dataset_build_s"),
        "loader_build_s": highest(loaders, "loader_build_s"),
        "iter_s": highest(startups, "iter_s"),
        "first_batch_s": highest(startups, "first_batch_s"),
        "wait_share": wait_share(ranks) if rate else None,
        **time_statistics(timed),
        **_memory(select(records, "usage")),
        **_cores(select(records, "usage"), timed),
    }


def time_statistics(windows: list[Record]) -> dict[str, float | None]:
    statistics: dict[str, float | None] = {}
    for name in TIMES:
        histogram = Histogram(w["histograms"][name] for w in windows if name in w["histograms"])
        statistics[f"{name}_mean_s"] = ratio(total(windows, f"{name}_s"), histogram.count)
        statistics[f"{name}_std_s"] = histogram.deviation()
        statistics |= {f"{name}_p{p}_s": histogram.percentile(p) for p in PERCENTILES}
    return statistics


def _images_per_s(ranks: list[Estimate], rate: float | None) -> float | None:
    blocks = [block for rank in ranks for block in rank.blocks]
    images_per_sample = ratio(total(blocks, "images"), total(blocks, "samples"))
    return rate * images_per_sample if rate and images_per_sample else None


def wait_share(ranks: list[Estimate]) -> float | None:
    """A backlog that was used up counts as waiting, which it becomes once it is gone."""
    waited = sum(rank.drained_s + total(rank.blocks, "wait_s") for rank in ranks)
    return ratio(waited, sum(rank.seconds + rank.drained_s for rank in ranks))


def _memory(usage: list[Record]) -> dict[str, int | None]:
    """Each figure is summed over the machines."""
    nodes = group(usage, "node").values()

    def summed(key: str, moment: str | None = None) -> int | None:
        values = [
            highest((r for r in node if moment in (None, r["moment"])), key) for node in nodes
        ]
        return sum(values) if values and None not in values else None

    before, peak = summed("memory_bytes", "before_loader"), summed("peak_memory_bytes")
    return {
        "memory_before_bytes": before,
        "memory_started_bytes": summed("memory_bytes", "started"),
        "peak_pss_bytes": summed("peak_pss_bytes"),
        "peak_shm_bytes": summed("peak_shm_bytes"),
        "peak_memory_bytes": peak,
        "memory_increase_bytes": None if peak is None or before is None else peak - before,
    }


def _cores(usage: list[Record], windows: list[Record]) -> dict[str, float | None]:
    """Cores kept busy over the timed windows, on the machine where that was most."""
    start = min(known(windows, "time_s"), default=0)
    end = max((w["time_s"] + w["duration_s"] for w in windows), default=0)
    rates: list[Record] = []
    for node in group(usage, "node").values():
        inside = [record for record in node if start <= record["time_s"] <= end]
        if inside and (seconds := inside[-1]["time_s"] - inside[0]["time_s"]) >= 0.5:
            keys = ("cpu_s", "other_cpu_s")
            rates.append({key: max(0, inside[-1][key] - inside[0][key]) / seconds for key in keys})
    return {
        "busy_cores": highest(rates, "cpu_s"),
        "other_busy_cores": highest(rates, "other_cpu_s"),
    }


def over_repeats(results: list[Record]) -> Record:
    """The median repeat, with the mean rate and an interval that includes run-to-run noise."""
    rated = sorted((r for r in results if r["samples_per_s"]), key=lambda r: r["samples_per_s"])
    if len(rated) < 2:
        return (rated or results)[0] | {"repeats": 1}
    rates: list[Any] = known(rated, "samples_per_s")
    between = mean_interval(rates)
    assert between is not None
    # Repeats that happen to agree are no more certain than their own intervals allow.
    widths = [(high - low) / 2 for low, high in known(rated, "samples_per_s_ci95")]
    error = max(between[1] - fmean(rates), fmean(widths or [0]) / len(rated) ** 0.5)
    return rated[len(rated) // 2] | {
        "samples_per_s": fmean(rates),
        "samples_per_s_ci95": [max(0.0, fmean(rates) - error), fmean(rates) + error],
        "images_per_s": ratio(total(rated, "images_per_s"), len(rated)),
        "steady": all(r["steady"] for r in rated),
        "repeats": len(rated),
    }
