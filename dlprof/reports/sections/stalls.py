"""The worst stalls of a run, and whether they recur."""

from collections.abc import Iterator

from dlprof import units
from dlprof.analysis.diagnosis.case import place
from dlprof.analysis.views import View
from dlprof.records import schema
from dlprof.reports.blocks import Block, Cell, Sentence, Span, Table
from dlprof.reports.section import LoaderSection

SHOWN_STALLS, FIRST, FRAMES = 20, 3, 3


def stalls(view: View) -> Iterator[Block]:
    worst = sorted(view.select(schema.LongWait), key=lambda each: -each["duration_s"])[
        :SHOWN_STALLS
    ]
    if not worst:
        return
    if together := view.one(schema.LongWaits):
        yield Sentence(_summary(together), "caution")
    rows: list[list[Cell]] = [
        [
            units.seconds(each["duration_s"]),
            units.clock(each["time_s"]),
            _who(each, view),
            _doing(each),
        ]
        for each in worst
    ]
    yield Table(["Worst stalls", "at", "waiting for", "which was in"], rows, (2, 3), first=FIRST)


def _summary(found: schema.LongWaits) -> str:
    said = f"{units.count(found['count'], 'stall')} cost {units.seconds(found['lost_s'])}."
    if found["period_s"] is None:
        return said
    whose = "Those of one worker" if found["is_per_worker"] else "They"
    every = units.seconds(found["period_s"])
    if batches := found["period_batches"]:
        every = f"{units.count(batches, 'batch', 'batches')} ({every})"
        return f"{said} {whose} recur every {every}, as when a new shard or file is opened."
    return f"{said} {whose} recur every {every}, as when something runs on a timer."


def _who(stall: schema.LongWait, view: View) -> str:
    rank = [f"rank {stall['rank']}"] if view.result["ranks"] > 1 else []
    has_worker = view.workers and stall["worker"] is not None
    return ", ".join([*rank, f"worker {stall['worker']}" if has_worker else "the loader"])


def _doing(stall: schema.LongWait) -> Cell:
    lines = [f"{place(frame)}: {frame['source']}" for frame in stall["path"][-FRAMES:]]
    lines += [f"in {stall['inside']}"] if stall["inside"] else []
    file = f" ({units.short_path(stall['file'])})" if stall["file"] else ""
    if stall["sample"] is None:
        what = "no one sample" if lines else "nothing that was seen"
    else:
        what = f"sample {stall['sample']}{file}"
    return [Span(what), *(Span(f"\n{line}", "soft") for line in lines)]


SECTION = LoaderSection("Stalls", 66, stalls, terminal=("full", "minor"), is_wide=True)
