"""Rules on starting the workers. That time is lost whether or not there is a step."""

from statistics import median

from dlprof import units
from dlprof.analysis.diagnosis.case import WORTH_A_WARNING, Case, Finding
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
    )


def worker_restart(case: Case) -> Finding | None:
    later = [epoch for epoch in case.select(schema.Epoch) if epoch["epoch"]]
    if (
        not (later and case.workers and case.epoch_batches)
        or case.loader["persistent_workers"] is not False
    ):
        return None
    # Workers that stayed would also need one batch's time to begin an epoch.
    lost_s = median(epoch["first_batch_s"] for epoch in later) - (case.result["make_p50_s"] or 0)
    longest = max(case.select(schema.Epoch), key=lambda epoch: epoch["batches"])
    each_s = (longest["duration_s"] - longest["first_batch_s"]) / longest["batches"]
    epoch_s = max(0.0, lost_s) + (case.result["make_p50_s"] or 0) + each_s * case.epoch_batches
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
    )
