"""A loader's rate, its waiting, its start and its memory."""

from collections.abc import Iterator

from dlprof import units
from dlprof.analysis.loss import loss_of
from dlprof.analysis.spelling import FLAGS, built_at, flag_for
from dlprof.analysis.views import View
from dlprof.records import schema
from dlprof.reports.blocks import (
    Block,
    Cell,
    Facts,
    Span,
)
from dlprof.reports.section import LoaderSection

STOP_REASONS = {
    "precise": "stopped when precise",
    "max_seconds": "stopped at the time limit",
    "too_small": "the dataset is too small to settle",
    "epochs": "ran its epochs",
    "exhausted": "the loader ran out",
    "command_ended": "until the command ended",
    "unfinished": "the run has not ended",
    "stop_after": "until --stop-after",
}


def headline(view: View) -> Iterator[Block]:
    result = view.result
    rate = [Span(f"{units.number(result['samples_per_s'])} samples/s", "good")]
    if interval := result["samples_per_s_ci95"]:
        rate.append(Span(f"  {units.interval(interval)}"))
    rows: list[tuple[str, Cell]] = [("Throughput", rate)]
    if result["images_per_s"]:
        rows.append(("", f"{units.number(result['images_per_s'])} images/s"))
    rows += [("", _basis(result)), ("Waiting", _waiting(view)), ("Start-up", _start_up(result))]
    yield Facts([*_source(view.loader), *rows, *_memory(view), *_pauses(view)])


def _source(loader: schema.Loader) -> list[tuple[str, str]]:
    if "built_at" not in loader:
        return []
    flags = [f"{flag}{loader.get(key)}" for key in FLAGS if (flag := flag_for(loader, key))]
    given = f", with {' '.join(flags)}" if flags else ""
    return [("Built at" if loader["type"] else "Defined at", built_at(loader) + given)]


def _basis(result: schema.Result) -> str:
    basis = "steady" if result["steady"] else "NOT STEADY"
    if result["measured_s"]:
        basis += f" over {units.seconds(result['measured_s'])}"
    basis += f", {STOP_REASONS.get(result['stop_reason'], result['stop_reason'])}"
    return f"{basis}; mean of {result['repeats']} repeats" if result["repeats"] > 1 else basis


def _waiting(view: View) -> str:
    result = view.result
    waiting = f"{units.percent(result['wait_share'])} of the time"
    if result["device_idle_share"] is not None:
        idle = units.percent(result["device_idle_share"])
        return f"the host {waiting}, which leaves the GPU idle for {idle}"
    if loss_of(view).is_behind_a_thread:
        return f"{waiting}, in a side thread, which is not the training's wait"
    if result["ranks"] > 1:
        waiting += ", on the average rank"
    if result["step_mean_s"] is None and result["transfer_mean_s"] is not None:
        waiting += ", as there is no step (see workload.step_time)"
    return waiting


def _start_up(result: schema.Result) -> str:
    times = {
        "dataset": result["dataset_build_s"],
        "iter()": result["iter_s"],
        "first batch": result["first_batch_s"],
    }
    return ", ".join(f"{name} {units.seconds(s)}" for name, s in times.items() if s is not None)


def _memory(view: View) -> list[tuple[str, str]]:
    result = view.result
    if not result["peak_memory_bytes"]:
        return []
    is_estimate = any(each.get("is_estimate") for each in view.select(schema.Usage))
    peak = f"peak {'about ' if is_estimate else ''}{units.size(result['peak_memory_bytes'])}"
    shm = result["peak_shm_bytes"]
    shared = f", shared memory up to {units.size(shm)}" if shm else ""
    if not result["memory_before_bytes"]:
        return [("Memory", f"{peak} in the whole command{shared}")]
    increase = units.size(result["memory_increase_bytes"])
    before = units.size(result["memory_before_bytes"])
    started = units.size(result["memory_started_bytes"])
    return [
        ("Memory", f"{peak}, {increase} more than before the loader"),
        ("", f"before {before}, started {started}{shared}"),
    ]


def _pauses(view: View) -> Iterator[tuple[str, str]]:
    for pause in view.select(schema.Pause):
        if not pause["rank"]:
            other, seconds = pause["other_loader"], units.seconds(pause["duration_s"])
            cause = f"while {other} ran" if other else "such as checkpoints"
            yield "Pauses", f"{pause['count']} {cause}, {seconds} in all, left out"


SECTION = LoaderSection("Result", 10, headline, terminal=("full", "minor", "tuning"))
