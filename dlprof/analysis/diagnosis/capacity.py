"""Rules on workers and cores: too few, too busy, waiting, crowded or blocked."""

import math
import re
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from dlprof import units
from dlprof.analysis.diagnosis.case import (
    FAST_PIPELINE,
    WORTH_A_WARNING,
    Case,
    Finding,
    line_text,
)
from dlprof.analysis.diagnosis.spots import outer_caller, spot_at, where_built
from dlprof.records import highest, known, measured, ratio, schema

OVERLAP = "have each worker make several requests at once, as dlprof fix does"
FEWER_BYTES = (
    "fetch fewer bytes, or keep them on a local disk, as dlprof fix does. More workers help only "
    "if the limit is on each connection"
)


class Fetching(NamedTuple):
    message: str
    fix: str | None
    is_latency: bool
    evidence: dict[str, float | None]


def describe_requests(case: Case, off_cpu: float) -> Fetching | None:
    """Describe a sample's network requests. Any wait beyond the first byte counts as transfer."""
    if not (requests := case.effort.get("requests")):
        return None
    size, latency_s = case.effort["fetched_bytes"], case.effort["latency_s"]
    evidence = {"requests": requests, "fetched_bytes": size, "latency_s": latency_s}
    said = f"Each sample makes {units.count(requests, 'request')}"
    said += f" for {units.size(size)}." if size else "."
    if latency_s is None:
        return Fetching(said, None, False, evidence)
    waiting_s = off_cpu * case.sample_s
    evidence["latency_share"] = share = min(1.0, requests * latency_s / waiting_s)
    first_byte = f"{units.seconds(latency_s)} until the first byte of each"
    if share >= 0.5:
        said += f" The limit is latency: {first_byte}, or {units.percent(share)} of the wait."
        return Fetching(said, OVERLAP, True, evidence)
    rate = f", at {units.size(size / ((1 - share) * waiting_s))}/s a worker" if size else ""
    said += (
        f" The limit is bandwidth: the transfer is {units.percent(1 - share)} of the wait{rate}."
    )
    return Fetching(said, FEWER_BYTES, False, evidence)


# The GIL is the limit once it is taken for this share of the time, and the threads use this much
# of a core, which rules out a step that holds it.
GIL_TAKEN, GIL_CORES = 0.7, 0.4


def gil_bound(case: Case) -> Finding | None:
    crew = case.one(schema.Crew)
    if not (crew and is_gil_bound(case)) or case.headroom < WORTH_A_WARNING:
        return None
    speedup = min(case.headroom, case.cores / case.local_ranks / max(1.0, case.crew_cores))
    processes = max(2, math.ceil(speedup))
    threads = f"its {case.workers} threads" if case.workers > 1 else "its threads"
    taken = units.percent(crew["gil_share"])
    return case.slowdown(
        speedup,
        f"The loader is held back by Python's GIL, which is taken {taken} "
        f"of the time: {threads} get {units.brief(case.crew_cores)} of "
        f"{units.count(case.cores, 'core')} between them, and more threads cannot help.",
        f"{case.typed(processes=processes)}; or do that work in NumPy or torch, which release it",
        {"gil_share": crew["gil_share"], "cores_used": case.crew_cores},
        explains=("too_few_workers", "cpu_saturated", "io_bound"),
        spot=where_built(case),
    )


def is_gil_bound(case: Case) -> bool:
    crew = case.one(schema.Crew)
    if crew is None or case.has_worker_processes or case.works_in_the_loop or not case.batch_s:
        return False
    return crew["gil_share"] >= GIL_TAKEN and case.crew_cores >= GIL_CORES


def idle_workers(case: Case) -> Finding | None:
    working = case.working_workers
    if working is None or working == case.workers:
        return None
    shards = case.loader.get("shards")
    why = "the stream gives the rest nothing"
    if shards and shards < case.workers * case.result["ranks"]:
        why = f"the stream has only {units.count(shards, 'shard')}, and each goes to one worker"
    busiest = max(each["busy_share"] for each in case.select(schema.Worker))
    most = case.cores / case.local_ranks / max(0.01, working * busiest * case.cpu_share)
    needed = case.workers * case.result["ranks"]
    return case.slowdown(
        min(case.workers / working, most, case.without(1)),
        f"Only {working} of the {case.workers} workers {'makes' if working == 1 else 'make'} "
        f"batches: {why}.",
        f"split the data into at least {needed} shards (files), as with "
        f"to_iterable_dataset(num_shards={needed})",
        {"workers": case.workers, "working": working, "shards": shards},
        explains=("too_few_workers", "head_of_line", "io_bound"),
        spot=spot_at(case.loader.get("dataset_at")) or where_built(case),
    )


BUSY_CORES = 0.85
THROTTLED = 0.3
# Workers that spend this share of their time in the run queue outnumber the cores.
CROWDED = 0.25
OFF_CPU = 0.5
# A batch that is quicker than this to make costs about as much to hand over.
WORTH_A_WORKER_S = 0.001
# Advice goes no further than this many times the workers that were measured, or 16.
REACH = 4
READ_BYTES = 256
PARALLEL_THREADS = 1.4
POOL_CPU = 0.2
MIN_READINGS = 4
BLOCKED = 0.5
STRAGGLING = 2.5
READING = re.compile(
    r"read|recv|open|load|fetch|request|socket|http|s3|stor(e|age)|bucket|mmap|memmap|disk|nfs|\bio\b",
    re.IGNORECASE,
)
CONNECTING = re.compile(r"requests\.api\.|urlopen|\.connect\b|handshake")
LOCKING = re.compile(r"(?<![bc])lock|acquire|semaphore|mutex", re.IGNORECASE)
BARE_WITH = re.compile(r"with [\w.]+:")  # entering an object that already exists
LOCKED = 0.2
WORTH_NAMING = 0.25
GENERIC_CODES = ("too_few_workers", "cpu_saturated", "hot_spot", "io_bound")


def too_few_workers(case: Case) -> Finding | None:
    more = _more_workers(case)
    if more is None:
        return None
    count, speedup = more
    idle = max(0.0, case.cores - _busy_cores(case))
    state = "With no workers, the training loop makes each batch itself"
    if case.works_in_the_loop and case.workers:
        state = "The training loop does most of the loader's work itself, after the workers"
    elif case.workers:
        verb = "is" if case.workers == 1 else "are"
        state = (
            f"{units.count(case.workers, 'worker')} {verb} {units.percent(case.busy_share)} busy"
        )
    room = f"{units.brief(idle)} of {units.count(case.cores, 'core')} are idle"
    return case.slowdown(
        speedup,
        f"{state}, and {room if idle >= 0.5 else 'more would overlap that work with waiting'}.",
        _with_workers(case, count),
        {"workers": case.workers, "busy_share": case.busy_share, "idle_cores": idle},
        overrides=case.overrides(num_workers=count),
        spot=where_built(case),
    )


def _with_workers(case: Case, count: int) -> str:
    """Return the advice on what to write to get `count` workers."""
    if _needs_processes(case) and "processes" in case.loader.get("spelling", {}):
        return case.typed(processes=count)
    shards, needed = case.loader.get("shards"), count * case.result["ranks"]
    more = f", with the data in at least {needed} shards" if shards and shards < needed else ""
    return case.typed(num_workers=count) + more


def _needs_processes(case: Case) -> bool:
    """Return whether the work happens in the loop, where more of the same workers cannot help."""
    return case.works_in_the_loop and not case.is_settable("loader.num_workers")


def io_bound(case: Case) -> Finding | None:
    """Report time off the CPU as I/O, but only if samples read data or the hot line suggests it."""
    off_cpu, line = _off_cpu(case), case.one(schema.HotLine)
    read, stored = case.effort["read_bytes"], case.effort["storage_bytes"]
    size = highest([read, stored])  # only Linux tells it
    is_reading = size is not None and size >= READ_BYTES
    is_named = bool(line and READING.search(line_text(line)))
    is_shown = bool(stored or case.effort.get("requests")) or is_reading or is_named
    if off_cpu < OFF_CPU or not is_shown or _is_locked(case) or not _is_starved(case):
        return None
    spot = outer_caller(case.paths.costliest())
    where = f", mostly at {spot.place}" if spot else ""
    amount = f" Each sample reads {units.size(size)}." if is_reading else ""
    count, speedup = _more_workers(case) or (None, case.without(off_cpu / 2))
    closer = "move the files to a local disk, or read many samples at once, as from shards"
    if spot and CONNECTING.search(spot.words):
        closer = "keep one connection open in each worker, as a requests.Session does"
    fix = f"{_with_workers(case, count)}, to overlap the waits; or {closer}" if count else closer
    evidence = {"off_cpu_share": off_cpu, "read_bytes": read, "storage_bytes": stored}
    if remote := describe_requests(case, off_cpu):
        amount, evidence = f" {remote.message}", evidence | remote.evidence
        fix = f"{remote.fix}; or {fix}" if remote.is_latency else remote.fix or fix
    return case.slowdown(
        speedup,
        f"{units.percent(off_cpu)} of each sample is spent waiting, off the CPU{where}.{amount}",
        fix,
        evidence,
        overrides=case.overrides(num_workers=count) if count else {},
        explains=GENERIC_CODES,
        ceiling=None if count else case.at_best(off_cpu),
        spot=spot,
    )


def is_crowded(case: Case) -> bool:
    return case.queued_share >= CROWDED and case.workers * case.local_ranks > case.cores


def cpu_saturated(case: Case) -> Finding | None:
    busy, throttled, queued = _busy_cores(case), _throttled(case), case.queued_share
    is_full = busy >= BUSY_CORES * case.cores or throttled >= THROTTLED
    is_full |= is_crowded(case)
    if not (is_full and case.workers and _is_starved(case)):
        return None
    cpu_s = case.cpu_share * case.sample_s
    cores = units.count(case.cores, "core")
    state = f"The workers keep the {cores} busy"
    fix = FAST_PIPELINE if case.fast_pipeline else "give the job more cores"
    if (stepping := _cores_of_the_step(case)) > case.cores / 3:
        state = f"The training step itself takes {units.brief(stepping)} of the {cores}"
        fix = f"give the step fewer threads (torch.set_num_threads); or {fix}"
    elif throttled >= THROTTLED:
        state = f"The CPU quota of {cores} ran out in {units.percent(throttled)} of its periods"
    elif (others := case.cores_of_others or 0.0) > case.cores / 4:
        state = f"No core is free, and other programs take {units.brief(others)} of the {cores}"
    spot = next((each.spot for each in case.account if each.share >= WORTH_NAMING), None)
    return case.slowdown(
        case.without(0.5),
        f"{state}, at {units.seconds(cpu_s)} of CPU a sample, so more workers cannot help."
        f"{case.unevenness}",
        fix,
        {"busy_cores": busy, "queued_share": queued, "throttled_share": throttled, "cpu_s": cpu_s},
        overrides=case.fast_pipeline,
        explains=("too_few_workers",),
        precedes=("hot_spot",),
        spot=spot,
    )


def thread_oversubscription(case: Case) -> Finding | None:
    readings = [p for p in _worker_readings(case) if p["running_threads"]]
    running = fmean(known(p["running_threads"] for p in readings) or [0])
    if len(readings) < MIN_READINGS or not case.are_workers_the_limit:
        return None
    whole, own = case.cpu_share, measured(case.effort["cpu_share"])
    wanted = running * case.workers * case.local_ranks
    if (
        running < PARALLEL_THREADS
        or wanted < PARALLEL_THREADS * case.cores
        or own > (1 - POOL_CPU) * whole
    ):
        return None
    return case.slowdown(
        case.without(max(0.5, 1 - case.cores / wanted)),
        f"Each worker runs {units.brief(running)} threads at once, so {round(wanted)} compete "
        f"for {units.count(case.cores, 'core')}.",
        "try one thread a worker: OMP_NUM_THREADS=1, cv2.setNumThreads(0), a decoder's thread "
        "count",
        {
            "running_threads": running,
            "threads": max(p["threads"] for p in readings),
            "cores": case.cores,
        },
        spot=case.paths.costliest(),
        explains=GENERIC_CODES,
    )


def narrow_affinity(case: Case) -> Finding | None:
    masks = list({p["pid"]: p["pinned_to"] for p in _worker_readings(case)}.values())  # the latest
    if not masks or None in masks:
        return None
    cpus = sorted({cpu for mask in known(masks) for cpu in mask})
    could_use = min(case.cores, case.workers * case.local_ranks)
    if len(cpus) >= math.floor(could_use):
        return None
    queued = measured(case.effort["queued_share"])
    return case.slowdown(
        min(could_use / len(cpus), case.without(queued)),
        f"All workers are pinned to {units.count(len(cpus), 'core')} of {units.brief(case.cores)}, "
        f"and wait for a core {units.percent(queued)} of the time.",
        "call os.sched_setaffinity(0, range(os.cpu_count())) in worker_init_fn, or unset "
        "KMP_AFFINITY and OMP_PROC_BIND",
        {"pinned_to": cpus, "cores": case.cores, "queued_share": queued},
        explains=GENERIC_CODES,
    )


def head_of_line(case: Case) -> Finding | None:
    """Report waits for a slow batch while later ones are ready, which idle the workers too."""
    result = case.result
    if case.workers < 2 or case.loader["in_order"] is False or case.busy_share > BUSY_CORES:
        return None
    if "schedule" in case.loader.get("cannot_tell", ()):
        return None
    blocked = _blocked_share(case)
    if blocked < BLOCKED or case.headroom < WORTH_A_WARNING:
        return None
    slowest, usual = measured(result["make_p99_s"]), measured(result["make_p50_s"])
    if slowest < STRAGGLING * usual:
        return None
    samples = [each for each in case.select(schema.SlowSample) if not each["first_in_worker"]][:3]
    named = ", ".join(str(each["index"]) for each in samples)
    culprits = f" The slowest samples are {named}." if samples else ""
    return case.slowdown(
        1 / max(0.05, case.busy_share),
        f"For {units.percent(blocked)} of the waiting, a later batch is ready: a batch usually "
        f"takes {units.seconds(usual)}, but some take {units.seconds(slowest)}.{culprits}",
        f"{case.typed(in_order=False)} if the order need not be fixed, or mend those samples",
        {
            "blocked_share": blocked,
            "busy_share": case.busy_share,
            "indices": [s["index"] for s in samples],
        },
        overrides=case.overrides(in_order=False),
        spot=spot if (spot := case.paths.costliest()) and spot.share >= WORTH_NAMING else None,
        explains=GENERIC_CODES,
    )


def _blocked_share(case: Case) -> float:
    def identity(record: schema.Span | schema.Batch) -> tuple[int, int, int]:
        return record["rank"], record["epoch"], record["index"]

    made = {
        identity(span): span["time_s"] + span["duration_s"] for span in case.select(schema.Span)
    }
    waited = blocked = 0.0
    for batch in (batch for batch in case.select(schema.Batch) if batch["index"] >= case.workers):
        rank, epoch, index = identity(batch)
        later = min(
            made.get((rank, epoch, index + n), math.inf) for n in range(1, case.workers + 1)
        )
        arrived = batch["time_s"] + batch["wait_s"]
        waited += batch["wait_s"]
        blocked += max(
            0.0, min(arrived, made.get((rank, epoch, index), 0)) - max(later, batch["time_s"])
        )
    return ratio(blocked, waited) or 0.0


def _is_starved(case: Case) -> bool:
    return case.is_probed and case.without(1) >= WORTH_A_WARNING


def _more_workers(case: Case) -> tuple[int, float] | None:
    """Return a better worker count and its predicted speed-up, or None."""
    if not _is_starved(case) or _is_locked(case):
        return None
    if not case.one(schema.Handover):
        return _more_helpers(case)
    if (
        not (model := case.model)
        or model.costs.make_s < WORTH_A_WORKER_S
        or not case.loader["type"]
    ):
        return None
    free = case.free_cores
    setting = replace(model.measured, cores=free)
    best = model.fewest_workers(setting, max(16, REACH * case.workers))
    speedup = best.samples_per_s / model.predict(setting).samples_per_s
    is_better = best.setting.workers > case.workers and speedup >= WORTH_A_WARNING
    return (best.setting.workers, speedup) if is_better else None


def _more_helpers(case: Case) -> tuple[int, float] | None:
    """Estimate a better worker count for a loader outside the model, if its work divides evenly."""
    crew = measured(case.one(schema.Crew))
    if case.make_s < WORTH_A_WORKER_S or is_gil_bound(case):
        return None
    free = case.free_cores
    busy = max(case.result["busy_cores"] or 0.0, case.crew_cores * case.local_ranks, 0.01)
    most = min(case.headroom, free / busy)
    if case.works_in_the_loop:
        at_work, least = case.waiting, 1
    elif case.workers and case.busy_share >= BUSY_CORES:
        at_work, least = case.workers * case.busy_share, case.workers + 1
        if not case.has_worker_processes and case.crew_cores >= crew["gil_share"] / 2:
            most = min(most, 1 / max(0.01, crew["gil_share"]))
    else:
        return None  # one stage of it is the limit, and not the count of its workers
    count = min(max(least, math.ceil(at_work * most)), max(16, REACH * case.workers))
    speedup = min(most, count / at_work)
    return (count, speedup) if speedup >= WORTH_A_WARNING else None


def _off_cpu(case: Case) -> float:
    """Return the share of time that a worker neither computes in any thread nor awaits a core."""
    return max(0.0, 1 - (case.cpu_share + case.queued_share))


def _is_locked(case: Case) -> bool:
    lines = (line for line in case.select(schema.HotLine) if line["share"] >= LOCKED)
    is_named = any(
        LOCKING.search(line_text(line)) or BARE_WITH.match(line["source"]) for line in lines
    )
    return is_named and _off_cpu(case) >= OFF_CPU


def _busy_cores(case: Case) -> float:
    if case.result["busy_cores"] is not None:
        return case.result["busy_cores"] + measured(case.cores_of_others)
    makers = max(1, case.workers) * case.local_ranks * case.busy_share
    return makers * case.cpu_share


def _cores_of_the_step(case: Case) -> float:
    """Return the cores that the main processes use, apart from receiving batches."""
    if not (case.model and case.batch_s):
        return 0.0
    costs = case.model.costs
    return max(0.0, costs.consumer_cpu_s - costs.handling_s) / case.batch_s * case.local_ranks


def _throttled(case: Case) -> float:
    usage = [
        u
        for u in case.select(schema.Usage)
        if u["node"] == case.loader["node"] and u["cpu_periods"]
    ]
    if len(usage) < 2:
        return 0.0
    first, last = usage[0], usage[-1]
    throttled = measured(last["throttled_periods"]) - measured(first["throttled_periods"])
    periods = measured(last["cpu_periods"]) - measured(first["cpu_periods"])
    return ratio(throttled, periods) or 0.0


def _worker_readings(case: Case) -> list[schema.Process]:
    readings = case.select(schema.Process)
    return [
        p
        for p in readings
        if p["role"] == "worker" and p["node"] == case.loader["node"] and case.workers
    ]
