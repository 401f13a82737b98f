"""Renders the screen of `dlprof live`: the latest rates, then as much of the report as fits."""

import time
from collections.abc import Iterator, Sequence
from datetime import datetime
from statistics import fmean

import rich.table
from rich.console import Console, Group, RenderableType
from rich.segment import Segment, SegmentLines
from rich.text import Text

from dlprof import units
from dlprof.records import schema
from dlprof.records.parts import LiveStatus, is_status_stale
from dlprof.records.run import Run
from dlprof.reports import contents, terminal, words
from dlprof.reports.blocks import Block, Facts, Findings, Lead, Sentence, Table
from dlprof.reports.console import text

# The report's sections, in the order in which they get room.
ANSWERS = ("Diagnosis", "Slowing down", "Stalls", "Notes")
DETAILS = ("Nodes", "Ranks", "Time per sample", "Processes", "Hot lines")
TWO_COLUMNS, GAP = 140, 4
ROWS = 6
LEVELS = " ▁▂▃▄▅▆▇█"
LABEL_WIDTH, FIGURE_WIDTH = 16, 18
NO_BATCH_S = 10.0


def screen(run: Run, nows: Sequence[LiveStatus], console: Console) -> RenderableType:
    """Render the screen. `nows` holds the latest status of each node that is still running."""
    width, top = console.width, [_title(run, nows), *_rates(run, nows, console.width)]
    top += [text(line, terminal.STYLES["alarm"]) for line in _alarms(run, nows)]
    room = console.height - 1 - len(console.render_lines(Group(*top), pad=False))
    sections = contents.headline_blocks(run)

    def blocks(titles: Sequence[str]) -> Iterator[Block]:
        own = (block for title in titles for block in sections.get(title, ()))
        return (short for block in own for short in _shortened(block))

    if width < TWO_COLUMNS:
        return Group(*top, _fit_blocks(console, blocks(ANSWERS + DETAILS), width, room))
    columns = rich.table.Table.grid(padding=(0, GAP))
    own_width = (width - GAP) // 2
    for _ in range(2):
        columns.add_column(width=own_width)
    columns.add_row(
        *(_fit_blocks(console, blocks(each), own_width, room) for each in (ANSWERS, DETAILS))
    )
    return Group(*top, columns)


def _shortened(block: Block) -> Iterator[Block]:
    match block:
        case Findings():
            yield block.shortened(1)
        case Table():
            yield block.shortened(ROWS)
        case Facts() if all(label != "Not checked" for label, _ in block.rows):
            yield block
        case Lead() | Sentence():
            yield block


def _fit_blocks(console: Console, blocks: Iterator[Block], width: int, room: int) -> RenderableType:
    """Render the blocks that fit in `room` lines. A small one may follow one that was skipped."""
    lines: list[list[Segment]] = []
    for block in blocks:
        own = console.render_lines(terminal.rendered([block]), console.options.update_width(width))
        if len(lines) + len(own) <= room:
            lines += own
    return SegmentLines(lines, new_lines=True)


def _title(run: Run, nows: Sequence[LiveStatus]) -> Text:
    started = datetime.fromisoformat(run.header["started"]).timestamp()
    state = words.state(run.summary["status"]) if run.summary["status"] != "ok" else "has ended"
    if nows:
        state = f"going for {units.clock(max(each['written'] for each in nows) - started)}"
    facts = [run.result["loader"] if run.result else "no batch yet", state]
    if run.result and run.result["ranks"] > 1:
        facts.append(units.count(run.result["ranks"], "rank"))
    if memory := sum(each["memory_bytes"] or 0 for each in nows):
        facts.append(f"{units.size(memory)} of memory")
    return text(", ".join(facts), "bold")


def _rates(run: Run, nows: Sequence[LiveStatus], width: int) -> Iterator[Text]:
    room = max(10, width - LABEL_WIDTH - FIGURE_WIDTH)
    if series := [each["rates"] for each in nows if each["rates"] and not is_status_stale(each)]:
        count = min(room, *map(len, series))
        rates = [sum(each[nth - count] for each in series) for nth in range(count)]
        label = f"last {units.duration(count * nows[0]['tick_s'])}"
        yield _line(label, rates, fmean(rates[-3:]), room)
    if result := run.result:
        windows = run.select(schema.Window, loader=result["loader"])
        rank = min((each["rank"] for each in windows), default=0)
        own = [each for each in windows if each["rank"] == rank and each["phase"] == "body"]
        if own and result["samples_per_s"]:
            yield _line("whole run", _resample(own, room), result["samples_per_s"], room)


def _resample(windows: list[schema.Window], count: int) -> list[float]:
    """Spread the samples over at most `count` equal spans of time, since windows widen."""
    whole_s, count = sum(each["duration_s"] for each in windows), min(count, len(windows))
    samples, passed_s = [0.0] * count, 0.0
    for window in sorted(windows, key=lambda each: each["time_s"]):
        start, end = (count * s / whole_s for s in (passed_s, passed_s + window["duration_s"]))
        for nth in range(int(start), min(count, int(end) + 1)):
            overlap = min(end, nth + 1) - max(start, nth)
            samples[nth] += window["samples"] * max(0.0, overlap) / (end - start or 1)
        passed_s += window["duration_s"]
    return samples


def _line(label: str, values: list[float], rate: float, room: int) -> Text:
    top = max(values) or 1
    stretched = (values[nth * len(values) // room] for nth in range(room))
    bars = "".join(LEVELS[round((len(LEVELS) - 1) * each / top)] for each in stretched)
    figure = f"{units.number(rate)} samples/s"
    return Text.assemble(
        text(f"{label:<{LABEL_WIDTH}}", "dim"),
        text(bars, terminal.STYLES["bar"]),
        text(f"{figure:>{FIGURE_WIDTH}}", "bold"),
    )


def _alarms(run: Run, nows: Sequence[LiveStatus]) -> Iterator[str]:
    if silent := list(filter(is_status_stale, nows)):
        since = units.duration(time.time() - max(each["written"] for each in silent))
        who = "The run" if len(silent) == len(nows) else units.count(len(silent), "node")
        yield f"{who} gave no sign for {since}: killed, or suspended."
    if (silence_s := max((each["silence_s"] for each in nows), default=0)) > NO_BATCH_S:
        yield f"No batch, and no new sample, for {units.duration(silence_s)}."
    yield from dict.fromkeys(each["message"] for each in run.select(schema.Forecast)[-2:])
    if error := run.summary["error"]:
        yield error.partition("\n")[0]
