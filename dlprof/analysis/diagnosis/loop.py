"""The rule on data work that the training loop does itself."""

from dataclasses import replace

from dlprof import units
from dlprof.analysis.diagnosis.case import WORTH_A_WARNING, Case, Finding, place
from dlprof.analysis.diagnosis.spots import at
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
    speedup = _speedup(case, seconds)
    return Finding(
        "warning" if speedup >= WORTH_A_WARNING else "info",
        f"The training loop {what} for {units.percent(share)} of its time, "
        f"{units.seconds(seconds)} a batch, mostly at {place(line)}{calls}.",
        FIXES[line["activity"]],
        {"share": share, "seconds": seconds, "file": line["file"], "line": line["line"]},
        speedup,
        spot=at(line),
    )


def _speedup(case: Case, saved_s: float) -> float:
    """A quicker loop may then wait for its loader."""
    most = 1 / (1 - min(0.99, case.loss.in_loop))
    if not (model := case.model):
        return most
    quicker = replace(model.measured, step_s=max(0.0, model.measured.step_s - saved_s))
    gain = model.gain(replace(model.costs, consumer_cpu_s=model.costs.handling_s), quicker)
    return max(1.0, min(most, gain))
