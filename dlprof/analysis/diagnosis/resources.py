"""Rules on what can run out: memory and shared memory."""

import re
from typing import NamedTuple

from dlprof import units
from dlprof.analysis.diagnosis.case import Case, Finding
from dlprof.analysis.diagnosis.spots import at
from dlprof.records import highest, measured, schema

MIB = 1 << 20
COPIED_BYTES = 24 * MIB
# Memory is ample until this share of it is in use.
TIGHT = 0.5
SHM_TIGHT = 0.7
SHM_ERROR = re.compile(r"Shared memory ran out")


class BatchSize(NamedTuple):
    bytes: float = 0.0
    shared_bytes: float = 0.0
    storages: float = 0.0


def copy_on_access(case: Case) -> Finding | None:
    """Any forked worker copies some of the heap, so the dataset must also have much to copy."""
    collection = case.loader["largest_collection"]
    readings = [each for each in case.select(schema.Memory) if each["role"] == "worker"]
    if case.loader["start_method"] != "fork" or not (collection and readings):
        return None
    copied = min(measured(highest(each["copied_bytes"] for each in readings)), collection["bytes"])
    if copied < COPIED_BYTES:
        return None
    workers, (used, limit) = case.workers * case.local_ranks, memory_of(case)
    eventual, is_built_in = workers * collection["bytes"], case.is_settable("dataset.serialize")
    is_tight = eventual > used / 10 and used + eventual - workers * copied > TIGHT * limit
    fix = "keep the records in one NumPy array or tensor"
    return Finding(
        "warning" if is_tight else "info",
        f"{collection['name']} holds {collection['items']:,} Python objects, and each forked "
        f"worker copies those that it reads: up to {units.size(copied)} so far, and about "
        f"{units.size(eventual)} for all workers in the end.",
        "dataset.serialize=true" if is_built_in else fix,
        {"copied_bytes": copied, "eventual_bytes": eventual, "limit_bytes": limit}
        | {"name": collection["name"]},
        overrides={"dataset.serialize": True} if is_built_in else {},
        spot=at(collection.get("frame")),
    )


def shm_shortage(case: Case) -> Finding | None:
    """Every queue fills up as soon as the consumer pauses, as for a checkpoint."""
    free, size = case.header["environment"]["shm_free_bytes"], batch_size_of(case).shared_bytes
    prefetch = case.loader["prefetch_factor"] or 2
    need = (
        size * (case.workers * prefetch + 2) * case.local_ranks if case.has_worker_processes else 0
    )
    has_run_out = bool(SHM_ERROR.search(case.error)) and (not free or not need or need > free / 4)
    if not has_run_out and (not free or need < SHM_TIGHT * free):
        return None
    message = f"/dev/shm has {units.size(free)} free."
    if need:
        message = f"Batches in flight need up to {units.size(need)} of shared memory, and {message}"
    if has_run_out:
        message = f"Shared memory ran out, which shows as a bus error or a failed write. {message}"
    fits = size and size * (case.workers + 2) * case.local_ranks < SHM_TIGHT * (free or 0)
    room = f"docker run --shm-size={max(1, round(2 * need / 2**30 + 0.5))}g"
    return Finding(
        "critical" if has_run_out or need > measured(free) else "info",
        message,
        f"give /dev/shm more room ({room}), or "
        + (case.typed(prefetch_factor=1) if fits else "use fewer workers or smaller batches"),
        {"needed_bytes": need or None, "free_bytes": free},
        overrides=case.overrides(prefetch_factor=1) if fits else {},
    )


def batch_size_of(case: Case) -> BatchSize:
    """These rules must also work before any batch is weighed, so then they allow for none."""
    if not (handover := case.one(schema.Handover)):
        return BatchSize()
    sizes = handover["batch_bytes"], handover["batch_shared_bytes"], handover["batch_storages"]
    return BatchSize(*(size or 0.0 for size in sizes))


def memory_of(case: Case) -> tuple[float, float]:
    """What is in use, and what there is: of the container, or else the machine."""
    environment, usage = case.header["environment"], case.select(schema.Usage)
    if limit := environment["memory_limit_bytes"]:
        return measured(highest(each["peak_memory_bytes"] for each in usage)), limit
    return measured(highest(each["machine_used_bytes"] for each in usage)), environment["ram_bytes"]
