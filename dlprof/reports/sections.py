"""The terminal's sections on one loader. Each is a function that may have nothing to say."""

from collections.abc import Callable
from typing import Any

from rich.console import RenderableType

from dlprof import units
from dlprof.analysis.diagnosis.case import place as place_of
from dlprof.analysis.result import PERCENTILES, TIMES
from dlprof.analysis.views import View
from dlprof.records import Record, group, highest, ratio
from dlprof.reports import words
from dlprof.reports.console import labelled, shortened, table, text
from dlprof.reports.ranks import ranks_section

ROWS = 5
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


def title(view: View) -> RenderableType:
    return text(words.loader_title(view), "bold underline")


def headline(view: View) -> RenderableType:
    result, seconds, size = view.result, units.seconds, units.size
    rate = text(f"{units.number(result['samples_per_s'])} samples/s", "bold green")
    if interval := result["samples_per_s_ci95"]:
        rate.append(text(f"  {units.interval(interval)}", "not bold default"))
    basis = "steady" if result["steady"] else "NOT STEADY"
    basis += f" over {seconds(result['measured_s'])}" if result["measured_s"] else ""
    basis += f", {STOP_REASONS.get(result['stop_reason'], result['stop_reason'])}"
    basis += f"; mean of {result['repeats']} repeats" if result["repeats"] > 1 else ""
    waiting = f"{units.percent(result['wait_share'])} of the time"
    if result["step_mean_s"] is None and result["transfer_mean_s"] is not None:
        waiting += ", as there is no step (see workload.step_time)"
    start = {"dataset": "dataset_build_s", "iter()": "iter_s", "first batch": "first_batch_s"}
    rows = [
        ("Throughput", rate),
        *[("", f"{units.number(result['images_per_s'])} images/s")] * bool(result["images_per_s"]),
        ("", basis),
        ("Waiting", waiting),
        (
            "Start-up",
            ", ".join(
                f"{name} {seconds(result[key])}"
                for name, key in start.items()
                if result[key] is not None
            ),
        ),
    ]
    if result["peak_memory_bytes"]:
        keys = ("peak_memory", "memory_increase", "memory_before", "memory_started", "peak_shm")
        peak, increase, before, started, shm = (size(result[f"{key}_bytes"]) for key in keys)
        if result["memory_before_bytes"]:
            rows.append(("Memory", f"peak {peak}, {increase} more than before the loader"))
            rows.append(("", f"before {before}, started {started}, shared memory up to {shm}"))
        else:
            rows.append(("Memory", f"peak {peak} in the whole command, shared memory up to {shm}"))
    for pause in (pause for pause in view.select("pause") if not pause["rank"]):
        cause = (
            f"while {pause['other_loader']} ran" if pause["other_loader"] else "such as checkpoints"
        )
        rows.append(
            ("Pauses", f"{pause['count']} {cause}, {seconds(pause['duration_s'])} in all, left out")
        )
    return labelled(rows)


def ranks(view: View) -> RenderableType | None:
    each_rank = view.select("rank")
    return ranks_section(each_rank, view.select("node")) if each_rank else None


def batch_times(view: View) -> RenderableType:
    statistics = ["mean", *(f"p{percent}" for percent in PERCENTILES)]
    rows = [
        [name, *(units.seconds(view.result[f"{name}_{each}_s"]) for each in statistics)]
        for name in TIMES
        if view.result[f"{name}_mean_s"] is not None
    ]
    return table(["Per batch", *statistics], rows)


def shapes(view: View) -> RenderableType | None:
    rows = [
        [
            shape["views"],
            units.shape(shape["shape"]),
            shape["batches"],
            *(units.seconds(shape[f"{name}_s"]) for name in ("make", "wait", "transfer")),
            units.seconds(ratio(shape["make_s"], shape["images"] / shape["batches"])),
        ]
        for shape in view.select("shape")
        if not shape["rank"]
    ]
    headers = ["Views", "each", "batches", "make", "wait", "transfer", "make per image"]
    return table(headers, shortened(rows, 16), left=(0, 1)) if rows else None


def stages(view: View) -> RenderableType | None:
    rows = [
        [
            "  " * len(stage["parents"]) + stage["name"],
            units.seconds(stage["mean_s"]),
            units.seconds(stage["cpu_s"]),
            units.percent(stage["share"]),
            text("█" * round(24 * stage["share"]), "cyan"),
        ]
        for stage in view.select("stage")
    ]
    return table(["Per sample", "wall", "CPU", "share", ""], rows, left=(0, 4)) if rows else None


def hot_lines(view: View) -> RenderableType | None:
    rows: list[list[Any]] = []
    for line in view.select("hot_line")[:ROWS]:
        place = text(place_of(line))
        place.append(text(f"\n  {line['source']}" if line["source"] else "", "dim"))
        place.append(text(f"\n  calls {line['calls']}" if line["calls"] else "", "dim"))
        if line["share"] >= 0.03 or not rows:
            rows.append([place, units.percent(line["share"])])
    return table(["Hot lines", "share"], rows) if rows else None


def slow_samples(view: View) -> RenderableType | None:
    rows = list(map(words.slow_sample_row, view.select("slow_sample")[:ROWS]))
    headers = ["Slowest samples", "time", "file" * any(row[2] for row in rows)]
    return table(headers, rows, left=(0, 2)) if rows else None


def handover(view: View) -> RenderableType | None:
    record = view.one("handover")
    if record.get("batch_bytes") is None:
        return None
    storages = units.count(round(record["batch_storages"]), "tensor storage")
    rows = [("Batch", f"{units.size(record['batch_bytes'])} in {storages}")]
    costs = {"sending": "send_s", "receiving": "receive_s", "pinning": "pin_s"}
    if known := [
        f"{name} {units.seconds(record[key])}" for name, key in costs.items() if record[key]
    ]:
        rows.append(("Hand-over", ", ".join(known) + " a batch"))
    if view.loader["num_workers"] and record["queue_depth"] is not None:
        rows.append(("Queue", f"{units.brief(record['queue_depth'])} batches ready on average"))
    return labelled(rows)


def processes(view: View) -> RenderableType | None:
    """Workers that were restarted share a row. With several ranks, the nodes' totals stand in."""
    readings = view.select("memory") if view.result["ranks"] == 1 else []
    has_workers = view.loader["num_workers"]
    busy = {
        w["worker"]: w["busy_share"] for w in view.select("worker") if not w["rank"] and has_workers
    }
    named = (reading | {"order": _order(reading)} for reading in readings)
    rows = []
    for _, own in sorted(group(named, "order").items()):
        first, peak, worker = own[0]["pss_bytes"], highest(own, "peak_pss_bytes"), own[0]["worker"]
        sizes = [
            first,
            peak,
            peak and peak - first,
            highest(own, "uss_bytes"),
            highest(own, "rss_bytes"),
        ]
        rows.append(
            [words.process(own[0]), units.percent(busy.get(worker)), *map(units.size, sizes)]
        )
    headers = ["Process", "busy", "first PSS", "peak PSS", "increase", "peak USS", "peak RSS"]
    return table(headers, shortened(rows, 12)) if rows else None


def _order(reading: Record) -> tuple[bool, str, int]:
    """The main process, the workers by number, and then each helper."""
    is_helper = reading["role"] == "helper"
    return is_helper, reading["role"], reading["pid"] if is_helper else reading["worker"] or 0


def epochs(view: View) -> RenderableType | None:
    complete = [epoch for epoch in view.select("epoch") if epoch["complete"] and not epoch["rank"]]
    if view.result["stop_reason"] not in ("epochs", "too_small", "exhausted", "command_ended"):
        return None
    rows = [
        [
            epoch["epoch"],
            f"{epoch['samples']:,}",
            units.seconds(epoch["first_batch_s"]),
            units.seconds(epoch["duration_s"]),
            units.number(epoch["samples_per_s"]),
            units.size(epoch["memory_bytes"]),
            units.size(epoch["machine_used_bytes"]),
        ]
        for epoch in complete
    ]
    first = "Epoch" + " (rank 0)" * (view.result["ranks"] > 1)
    ram = highest(complete, "machine_total_bytes")
    headers = [first, "samples", "first batch", "duration", "samples/s"]
    headers += ["memory", f"used of {units.size(ram)}"] if ram else []
    return table(headers, shortened([row[: len(headers)] for row in rows], 24)) if rows else None


def notes(view: View) -> RenderableType | None:
    rows = [("Note", text(note["message"], "yellow")) for note in view.select("note")]
    return labelled(rows) if rows else None


Section = Callable[[View], RenderableType | None]

FULL: tuple[Section, ...] = (
    title,
    headline,
    ranks,
    batch_times,
    shapes,
    stages,
    hot_lines,
    slow_samples,
    handover,
    processes,
    epochs,
    notes,
)
BRIEF = (title, headline, batch_times, stages, notes)
