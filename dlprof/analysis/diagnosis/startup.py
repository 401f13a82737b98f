"""Rules on starting the workers. That time is lost whether or not there is a step."""

from statistics import median

from dlprof import units
from dlprof.analysis.diagnosis.case import WORTH_A_WARNING, Case, Finding
from dlprof.analysis.diagnosis.late_start import slow_line
from dlprof.analysis.diagnosis.spots import at, where_built
from dlprof.analysis.loss import restart_cost
from dlprof.records import measured, schema

LARGE_PICKLE_BYTES = 4 << 20
SLOW_START_S = 1.0
NOTICEABLE_RESTART_S, COSTLY_RESTART_S, NOTICEABLE_SPEEDUP = 0.1, 0.2, 1.05
# Without a steady state, the waiting that these rules see is that of the restarts.
SYMPTOMS_OF_RESTARTS = ("too_few_workers", "hot_spot", "io_bound", "tiny_samples")


def large_pickle(case: Case) -> Finding | None:
    pickled, first_batch_s = case.one(schema.Pickle), case.result["first_batch_s"]
    if not pickled or pickled["size_bytes"] < LARGE_PICKLE_BYTES:
        return None
    name, size = next(iter(pickled["attributes"].items()), (None, 0))
    largest = case.loader["largest_collection"]
    most = f", about {units.size(size)} of it {name}" if name else ""
    return Finding(
        "warning" if measured(case.result["iter_s"]) >= SLOW_START_S else "info",
        f"Under {case.loader['start_method']}, each worker is sent a pickle of "
        f"{units.size(pickled['size_bytes'])}{most}. So they start one after another, and the "
        f"first batch takes {units.seconds(first_batch_s)}.",
        f"keep {name or 'the large attributes'} in a torch tensor, which is shared, or load it in "
        "the worker",
        {
            "size_bytes": pickled["size_bytes"],
            "dump_s": pickled["dump_s"],
            "attributes": pickled["attributes"],
            "first_batch_s": first_batch_s,
        },
        spot=at(largest.get("frame")) if largest and name and name in largest["name"] else None,
    )


def worker_restart(case: Case) -> Finding | None:
    if any("restarted" in epoch for epoch in case.select(schema.Epoch)):
        return _new_iterators(case)
    if (cost := restart_cost(case)) is None:
        return None
    lost_s, epoch_s = cost
    speedup = epoch_s / max(1e-3, epoch_s - lost_s)
    if lost_s < NOTICEABLE_RESTART_S or speedup < NOTICEABLE_SPEEDUP:
        return None
    is_costly = lost_s >= COSTLY_RESTART_S and speedup >= WORTH_A_WARNING
    return Finding(
        "warning" if is_costly else "info",
        f"The workers start again for each epoch, which takes {units.seconds(lost_s)} of its "
        f"{units.seconds(epoch_s)}.",
        case.typed(persistent_workers=True),
        {"restart_s": lost_s, "epoch_s": epoch_s},
        speedup,
        case.overrides(persistent_workers=True),
        explains=() if case.result["steady"] else SYMPTOMS_OF_RESTARTS,
        spot=slow_line(case, lost_s) or where_built(case),
    )


def _new_iterators(case: Case) -> Finding | None:
    epochs = [epoch for epoch in case.select(schema.Epoch) if "restarted" in epoch]
    batches, lost_s = epochs[0]["batches"], median(epoch["wait_s"] for epoch in epochs)
    if not case.workers or case.headroom < WORTH_A_WARNING:
        return None
    making_s = (case.result["make_mean_s"] or 0.0) / case.workers
    when = "at every step" if batches == 1 else f"every {batches} steps"
    return case.slowdown(
        measured(case.batch_s) / making_s if making_s else case.headroom,
        f"The loop makes a new iterator {when}, as next(iter(loader)) does. The workers start "
        f"again each time, which costs {units.seconds(lost_s)}.",
        "call iter(loader) once, and next() on that at each step",
        {"restart_s": lost_s, "batches": batches},
        explains=(*SYMPTOMS_OF_RESTARTS, "cpu_saturated"),
        spot=at(sampler["frame"]) if (sampler := case.one(schema.Sampler)) else None,
    )
