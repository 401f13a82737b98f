"""Rules on workers that cannot all work at once."""

import math

from dlprof import units
from dlprof.analysis.diagnosis.case import WORTH_A_WARNING, Case, Finding
from dlprof.analysis.diagnosis.spots import at, where_built
from dlprof.records import schema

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
        spot=at(case.loader.get("dataset_at")) or where_built(case),
    )
