"""Rules on the main process: data work in the loop, a slow sampler, and a wait that never ends."""

import re
from statistics import median

from dlprof import units
from dlprof.analysis.diagnosis.capacity import GENERIC_CODES
from dlprof.analysis.diagnosis.case import WORTH_A_WARNING, Case, Finding
from dlprof.analysis.diagnosis.spots import Paths, Spot, place, spot_at, where_built
from dlprof.errors import first_line
from dlprof.records import measured, schema

NOTICEABLE_IN_LOOP = 0.08
DOINGS = {
    "data_work": "works on the data",
    "freeing": "frees its batches",
    "copy": "copies each batch to the device",
}
FIXES = {
    "data_work": "move it into the dataset or collate_fn, where the workers do it in parallel, or "
    "run it on the device",
    "freeing": "send fewer and smaller tensors",
    "copy": "pin_memory=True with .to(device, non_blocking=True), and send smaller types",
}


def work_in_loop(case: Case) -> Finding | None:
    share, lines = case.loss.in_loop, case.select(schema.LoopLine)
    line = next((each for each in lines if each["activity"] in FIXES), None)
    if share < NOTICEABLE_IN_LOOP or line is None:
        return None
    seconds = share * measured(case.batch_s)
    what = DOINGS[line["activity"]]
    calls = f" ({line['calls']})" if line["calls"] else ""
    speedup = case.without_loop_work
    return Finding(
        "warning" if speedup >= WORTH_A_WARNING else "info",
        f"The training loop {what} for {units.percent(share)} of its time, "
        f"{units.seconds(seconds)} a batch, mostly at {place(line)}{calls}.",
        FIXES[line["activity"]],
        {"share": share, "seconds": seconds, "file": line["file"], "line": line["line"]},
        speedup,
        spot=spot_at(line),
    )


NOTICEABLE_IN_SAMPLER, NOTICEABLE_S = 0.1, 0.0005
SLOW_START_S, LARGE_START_BYTES = 2.0, 512 << 20
SYMPTOMS = (*GENERIC_CODES, "tiny_samples", "head_of_line", "worker_restart", "slow_start")


def slow_sampler(case: Case) -> Finding | None:
    sampler = case.one(schema.Sampler)
    if sampler is None or case.loader["is_stream"]:
        return None
    return _each_batch(case, sampler) or _at_the_start(case, sampler)


def _each_batch(case: Case, sampler: schema.Sampler) -> Finding | None:
    drawing_s = sampler["batch_s"]
    if not (drawing_s and case.batch_s) or drawing_s < max(
        NOTICEABLE_S, NOTICEABLE_IN_SAMPLER * case.batch_s
    ):
        return None
    share = min(drawing_s / case.batch_s, case.waiting)
    speedup = 1 / (1 - share)
    if case.workers and case.result["make_mean_s"]:
        making_s = case.result["make_mean_s"] * (1 - case.queued_share) / case.workers
        speedup = min(speedup, case.batch_s / making_s)
    if speedup < WORTH_A_WARNING:
        return None
    spot, where = _spot(case, "sampler")
    return case.slowdown(
        speedup,
        f"The sampler takes {units.seconds(drawing_s)} to draw each batch's indices{where}. That "
        f"is {units.percent(share)} of the time, in the main process, where no worker can help.",
        "work out the order once for each epoch, and yield slices of it",
        {"batch_s": drawing_s, "share": share},
        explains=SYMPTOMS,
        spot=spot,
    )


def _at_the_start(case: Case, sampler: schema.Sampler) -> Finding | None:
    start_s, size = sampler["start_s"], sampler["start_bytes"] or 0
    epochs = [each["duration_s"] for each in case.select(schema.Epoch) if each["complete"]]
    speedup = 1 / (1 - min(0.99, start_s / median(epochs))) if len(epochs) > 1 else None
    is_costly = (speedup or 1) >= WORTH_A_WARNING and start_s >= 100 * NOTICEABLE_S
    if not (is_costly or start_s >= SLOW_START_S or size >= LARGE_START_BYTES):
        return None
    spot, where = _spot(case, "sampler_start")
    memory = f" and {units.size(size)}" if size >= LARGE_START_BYTES / 8 else ""
    fix = "do in __init__ what is the same for each epoch, and order indices as one NumPy array"
    if (case.loader["sampler"] or "").startswith("torch."):
        fix = "use a sampler that draws its indices as it goes, without a list of them all"
    return Finding(
        "warning" if is_costly or speedup is None or size >= LARGE_START_BYTES else "info",
        f"The sampler takes {units.seconds(start_s)}{memory} in the main process before an "
        f"epoch's first batch{where}.",
        fix,
        {"start_s": start_s, "start_bytes": sampler["start_bytes"]},
        speedup if is_costly else None,
        explains=("worker_restart", "slow_start"),
        spot=spot,
    )


def _spot(case: Case, work: schema.Work) -> tuple[Spot | None, str]:
    if spot := Paths(case, work).costliest():
        return spot, f", mostly at {spot.place}"
    return where_built(case), ""


STUCK = re.compile(
    r"((?:Worker \d+|The main process) \(pid \d+\)) is (idle|spinning) while (.*?)\. No progress"
)
REOPEN = (
    "open readers, locks and connections inside the worker, not before it is forked; or use spawn"
)


def worker_hang(case: Case) -> Finding | None:
    if stalls := case.select(schema.Stall):
        stall = stalls[-1]
        if not stall["has_ended"] and case.status == "ok":
            return None  # it was only slow
        who = "The main process" if stall["worker"] is None else f"Worker {stall['worker']}"
        return Finding(
            "critical",
            f"{who} (pid {stall['pid']}) has been {stall['activity']} for "
            f"{units.duration(stall['duration_s'])}.",
            f"check that sample's file; {REOPEN}",
            {
                "rank": stall["rank"],
                "worker": stall["worker"],
                "activity": stall["activity"],
                "duration_s": stall["duration_s"],
            },
        )
    stuck = STUCK.search(first_line(case.error))
    if case.status != "hung" or not stuck:
        return None
    who, state, activity = stuck.groups()
    is_idle = state == "idle"
    return Finding(
        "critical",
        f"{who} {'is deadlocked, with no use of the CPU,' if is_idle else 'spins without end'} "
        f"while {activity}.",
        REOPEN if is_idle else "mend or remove that sample; its stack shows the loop",
        {"state": state, "activity": activity},
    )
