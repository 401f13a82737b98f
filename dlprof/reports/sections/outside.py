"""What `dlprof attach` saw of a job, and what it could not."""

from collections.abc import Iterator

from dlprof import units
from dlprof.records import group, highest, schema
from dlprof.records.run import Run
from dlprof.reports import words
from dlprof.reports.blocks import Block, Cell, Facts, Span, Table
from dlprof.reports.section import RunSection

LINES, LEAST_SHARE = 8, 0.01
UNKNOWN = (
    "samples/s, stages, stalls and causes; whether a GPU is at work while the host waits; "
    "data work in the loop itself. dlprof watch measures those."
)


def outside(run: Run) -> Iterator[Block]:
    for seen in run.select(schema.Outside):
        yield Facts([*_facts(run, seen), ("Not known", Span(UNKNOWN, "soft"))])
        lines = [each for each in run.select(schema.HotLine) if each["share"] >= LEAST_SHARE]
        if rows := [[words.described(e), Span(units.percent(e["share"]))] for e in lines[:LINES]]:
            yield Table(["Hot lines, in making samples", "share"], rows)  # type: ignore[arg-type]
        if readings := run.select(schema.Memory):
            yield _processes(readings)


def _facts(run: Run, seen: schema.Outside) -> Iterator[tuple[str, Cell]]:
    trainers = units.count(seen["trainers"], "training process", "training processes")
    yield "Job", " ".join(run.header.get("attached", []))[:200]
    yield "Seen", f"{trainers} for {units.seconds(seen['duration_s'])}, in {seen['looks']:,} looks"
    if seen["workers"]:
        busy = units.percent(seen["worker_busy_share"])
        yield "Workers", f"{seen['workers']:,} seen, making samples {busy} of the time"
    if seen["busy_cores"] is not None:
        cores = units.count(run.header["environment"]["usable_cores"], "core")
        yield "CPU", f"{units.brief(seen['busy_cores'])} of {cores}"
    if seen["peak_memory_bytes"]:
        yield "Memory", f"peak {units.size(seen['peak_memory_bytes'])} in the whole job"


def _processes(readings: list[schema.Memory]) -> Table:
    by_process = sorted(
        group(readings, lambda each: each["pid"]).items(),
        key=lambda item: (("main", "worker", "helper").index(item[1][0]["role"]), item[0]),
    )
    rows = [
        [
            f"{own[0]['role']} (pid {pid})",
            units.size(highest(each["pss_bytes"] for each in own)),
            units.size(highest(each["uss_bytes"] for each in own)),
            units.size(max(each["rss_bytes"] for each in own)),
        ]
        for pid, own in by_process
    ]
    return Table(["Process", "peak PSS", "peak USS", "peak RSS"], rows, most=12)


SECTION = RunSection("From outside", 30, outside, is_wide=True)
