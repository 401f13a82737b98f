"""Works out a loader's `result` record and its workers' figures from a trial's records."""

from collections.abc import Callable, Iterator
from statistics import fmean

from dlprof.analysis.interval import mean_interval
from dlprof.analysis.steady import MIN_WINDOWS, Estimate, estimate, total_rate
from dlprof.analysis.times import batch_times
from dlprof.records import Record, group, highest, known, ratio, schema, select, total

FAULTS = ("failed", "hung", "interrupted", "unfinished")
MOSTLY_TIMED = 0.75
WORST_FIRST: tuple[schema.Basis, ...] = ("nothing", "start", "epochs", "body", "steady")


def rank_estimates(records: list[Record]) -> dict[int, Estimate]:
    """Estimate the rate of each rank that got a batch."""
    windows = group(select(records, schema.Window), lambda each: each["rank"])
    epochs = group(select(records, schema.Epoch), lambda each: each["rank"])
    found = {rank: estimate(windows[rank], epochs.get(rank, [])) for rank in sorted(windows)}
    return {rank: e if e.blocks else Estimate("start", windows[rank]) for rank, e in found.items()}


def timed_windows(records: list[Record], estimates: dict[int, Estimate]) -> list[schema.Window]:
    """Return the windows that the rate is based on, or all of them if it is based on epochs."""
    windows = group(select(records, schema.Window), lambda each: each["rank"])
    return [
        window
        for rank, each in estimates.items()
        for window in select(each.blocks, schema.Window) or windows[rank]
    ]


def result(records: list[Record], stop_reason: str) -> schema.Result:
    """Build the `result` record from the records of one trial and loader."""
    estimates = rank_estimates(records)
    ranks = list(estimates.values()) or [Estimate("nothing", [])]
    rate, interval = total_rate(ranks)
    basis = min((rank.basis for rank in ranks), key=WORST_FIRST.index)
    is_scant = basis == "start" or min(len(rank.blocks) for rank in ranks) < MIN_WINDOWS
    if stop_reason in FAULTS and is_scant:
        rate = interval = None  # the few batches before a fault are no measurement
    everything, timed = select(records, schema.Window), timed_windows(records, estimates)
    loaders, startups = select(records, schema.Loader), select(records, schema.Startup)
    nodes = list(group(select(records, schema.Usage), lambda each: each["node"]).values())
    return {
        "kind": "result",
        "samples": sum(window["samples"] for window in everything),
        "batches": sum(window["batches"] for window in everything),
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
        "dataset_build_s": highest(each["dataset_build_s"] for each in loaders),
        "loader_build_s": highest(each["loader_build_s"] for each in loaders),
        "iter_s": highest(each["iter_s"] for each in startups),
        "first_batch_s": highest(each["first_batch_s"] for each in startups),
        "wait_share": wait_share(ranks) if rate else None,
        "device_idle_share": device_idle_share(ranks) if rate else None,
        **batch_times(timed),
        **_memory(nodes),
        "busy_cores": _busy_cores(nodes, timed, lambda usage: usage["cpu_s"]),
        "other_busy_cores": _busy_cores(nodes, timed, lambda usage: usage["other_cpu_s"]),
    }


def _images_per_s(ranks: list[Estimate], rate: float | None) -> float | None:
    blocks = [block for rank in ranks for block in rank.blocks]
    images_per_sample = ratio(total(b["images"] for b in blocks), sum(b["samples"] for b in blocks))
    return rate * images_per_sample if rate and images_per_sample else None


def wait_share(ranks: list[Estimate]) -> float | None:
    """Return the share of time spent waiting. A drained backlog counts: it only delays a wait."""
    waited = sum(rank.drained_s + sum(block["wait_s"] for block in rank.blocks) for rank in ranks)
    return ratio(waited, sum(rank.seconds + rank.drained_s for rank in ranks))


def device_idle_share(ranks: list[Estimate]) -> float | None:
    """Return the device's idle share, or None unless it was timed for most of the measurement."""
    timed = [block for rank in ranks for block in rank.blocks if block["idle_s"] is not None]
    seconds = sum(block["duration_s"] for block in timed)
    if seconds < MOSTLY_TIMED * sum(rank.seconds for rank in ranks):
        return None
    drained_s = sum(rank.drained_s for rank in ranks)
    return ratio(drained_s + sum(known(b["idle_s"] for b in timed)), seconds + drained_s)


def _memory(nodes: list[list[schema.Usage]]) -> schema.MemoryFigures:
    """Return the memory figures, each summed over the machines."""

    def summed(
        figure: Callable[[schema.Usage], int | None], moment: schema.Moment | None = None
    ) -> int | None:
        values = [
            highest(figure(u) for u in node if moment in (None, u["moment"])) for node in nodes
        ]
        return None if None in values else total(values)

    before = summed(lambda usage: usage["memory_bytes"], "before_loader")
    peak = summed(lambda usage: usage["peak_memory_bytes"])
    return {
        "memory_before_bytes": before,
        "memory_started_bytes": summed(lambda usage: usage["memory_bytes"], "started"),
        "peak_pss_bytes": summed(lambda usage: usage["peak_pss_bytes"]),
        "peak_shm_bytes": summed(lambda usage: usage["peak_shm_bytes"]),
        "peak_memory_bytes": peak,
        "memory_increase_bytes": None if peak is None or before is None else peak - before,
    }


def _busy_cores(
    nodes: list[list[schema.Usage]],
    windows: list[schema.Window],
    cpu_s: Callable[[schema.Usage], float],
) -> float | None:
    """Return how many cores were busy during `windows`, on the busiest machine."""
    start = min((w["time_s"] for w in windows), default=0)
    end = max((w["time_s"] + w["duration_s"] for w in windows), default=0)
    rates = []
    for node in nodes:
        inside = [record for record in node if start <= record["time_s"] <= end]
        if inside and (seconds := inside[-1]["time_s"] - inside[0]["time_s"]) >= 0.5:
            rates.append(max(0, cpu_s(inside[-1]) - cpu_s(inside[0])) / seconds)
    return highest(rates)


def combine_repeats(results: list[schema.Result]) -> schema.Result:
    """Return the median repeat, with the mean rate and an interval that covers run-to-run noise."""
    rated = [each for each in results if each["samples_per_s"]]
    rated.sort(key=lambda each: each["samples_per_s"] or 0.0)
    rates = known(each["samples_per_s"] for each in rated)
    if (between := mean_interval(rates)) is None:
        return (rated or results)[0] | {"repeats": 1}
    # Repeats that happen to agree are no more certain than their own intervals allow.
    widths = [(high - low) / 2 for low, high in known(r["samples_per_s_ci95"] for r in rated)]
    error = max(between[1] - fmean(rates), fmean(widths or [0]) / len(rated) ** 0.5)
    return rated[len(rated) // 2] | {
        "samples_per_s": fmean(rates),
        "samples_per_s_ci95": [max(0.0, fmean(rates) - error), fmean(rates) + error],
        "images_per_s": ratio(total(r["images_per_s"] for r in rated), len(rated)),
        "steady": all(r["steady"] for r in rated),
        "repeats": len(rated),
    }


def trial_figures(result: schema.Result | None) -> schema.Tried:
    """Return the figures by which a workload compares a trial with others."""
    return {
        "trial": result["trial"] if result else None,
        "samples_per_s": result["samples_per_s"] if result else None,
        "samples_per_s_ci95": result["samples_per_s_ci95"] if result else None,
        "steady": result["steady"] if result else None,
        "peak_memory_bytes": result["peak_memory_bytes"] if result else None,
    }


def worker_records(records: list[Record]) -> Iterator[schema.Worker]:
    timed = timed_windows(records, rank_estimates(records))
    loaders = group(select(records, schema.Loader), lambda each: each["rank"])
    for rank, windows in group(timed, lambda window: window["rank"]).items():
        seconds = sum(window["duration_s"] for window in windows)
        seen = max(len(window["worker_busy_s"]) for window in windows)
        loader = loaders[rank][0]
        if seen and loader["is_stream"]:  # it may give a worker nothing at all
            seen = max(seen, loader["num_workers"] or 0)
        for worker in range(seen):
            busy = sum(sum(window["worker_busy_s"][worker : worker + 1]) for window in windows)
            # A batch that was begun before the first window can push this just past 1.
            share = min(1.0, busy / seconds)
            yield {"kind": "worker", "rank": rank, "worker": worker, "busy_share": share}


def helper_worker_records(
    crew: schema.Crew, loader: schema.Loader, result: schema.Result
) -> Iterator[schema.Worker]:
    """Yield `worker` records for the average rank, from the sampled helper threads. Threads have no
    numbers, so worker 0 stands for whichever is busy."""
    rate = (result["samples_per_s"] or 0.0) / result["ranks"]
    for worker in range(loader["num_workers"] or 0) if rate else ():
        share = min(1.0, sum(crew["busy_s"][worker : worker + 1]) * rate)
        yield {"kind": "worker", "rank": 0, "worker": worker, "busy_share": share}


def with_receiving(sending: schema.Handover, records: list[Record]) -> schema.Handover:
    windows = timed_windows(records, rank_estimates(records))
    batches = sum(window["batches"] for window in windows)
    seconds = sum(window["duration_s"] for window in windows)
    return sending | {
        "receive_s": ratio(total(each["receive_s"] for each in windows), batches),
        "pin_s": ratio(total(each["pin_s"] for each in windows), batches),
        # Little's law: the time that batches spent ready, over the time that passed.
        "queue_depth": ratio(total(each["ready_s"] for each in windows), seconds),
    }
