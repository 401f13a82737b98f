"""The sections on where in the code the time goes: stages, lines, call paths and slow samples."""

from collections.abc import Iterator
from pathlib import PurePath
from typing import NamedTuple

from dlprof import units
from dlprof.analysis.frames import frames_of
from dlprof.analysis.views import View, stage_name
from dlprof.records import group, known, schema
from dlprof.records.run import Run
from dlprof.reports import words
from dlprof.reports.blocks import (
    Block,
    Cell,
    Chart,
    LoaderSection,
    RunSection,
    Sentence,
    Span,
    Table,
)
from dlprof.reports.charts import (
    COLOURS,
    GREY,
    axis,
    bars,
    figure,
    label,
)

BAR_WIDTH, ACCOUNTED = 24, 5


def account(run: Run) -> Iterator[Block]:
    """List where a sample's time goes: first what might be avoided, then what has to be done."""
    costs = run.select(schema.Cost)
    making = [each for each in costs if each["work"] != "loop"]
    if not costs:
        return
    loop = [each for each in costs if each not in making]
    shown = sorted([*making[: ACCOUNTED - len(loop)], *loop], key=lambda each: each["is_needed"])
    rows = [
        [
            _cost_spans(each),
            "in the loop" if each["work"] == "loop" else "needed" * each["is_needed"],
            units.seconds(each["mean_s"]) if each in loop else units.percent(each["share"]),
            units.times(each["speedup"]) if each["speedup"] else "",
        ]
        for each in shown
    ]
    sample_s = next((each["mean_s"] / each["share"] for each in making), None)
    title = f"A sample takes {units.seconds(sample_s)}" if sample_s else "For each sample"
    gains = "if gone" * any(each["speedup"] for each in shown)
    yield Table([title, "", "share", gains], rows, left=(0, 1), is_cut=True)


def _cost_spans(cost: schema.Cost) -> Cell:
    if not cost["lines"] or cost["name"] == "collate":
        return cost["name"] or ""
    first = cost["lines"][0]
    numbers = sorted(each["line"] for each in cost["lines"] if each["file"] == first["file"])
    is_a_run = len(numbers) > 2 and numbers[-1] - numbers[0] < 2 * len(numbers)
    lines = f"{numbers[0]}-{numbers[-1]}" if is_a_run else ",".join(map(str, numbers[:3]))
    what = cost["name"] or first["source"].partition("  #")[0] or first["function"]
    return [Span(f"{PurePath(first['file']).name}:{lines}  "), Span(what, "soft")]


ACCOUNT = RunSection("The account", 147, account, is_conclusion=True)


def stages(view: View) -> Iterator[Block]:
    found = view.select(schema.Stage)
    if not found:
        return
    series = {"on the CPU or waiting": [1e3 * stage["mean_s"] for stage in found]}
    if len(cpu := known(stage["cpu_s"] for stage in found)) == len(found):
        pairs = list(zip((stage["mean_s"] for stage in found), cpu, strict=True))
        series = {
            "on the CPU": [1e3 * min(cpu_s, wall_s) for wall_s, cpu_s in pairs],
            "waiting": [1e3 * max(0.0, wall_s - cpu_s) for wall_s, cpu_s in pairs],
        }
    names = [f"{stage_name(stage)}  {units.percent(stage['share'])}" for stage in found]
    caption = "Where a sample's time goes. Waiting is for storage, a lock, a core or other threads."
    yield Chart(bars(names, series, "milliseconds a sample"), caption, title="Stages")
    rows: list[list[Cell]] = [
        [
            "  " * len(stage["parents"]) + stage["name"],
            units.seconds(stage["mean_s"]),
            units.seconds(stage["cpu_s"]),
            units.percent(stage["share"]),
            Span("█" * round(BAR_WIDTH * stage["share"]), "bar"),
        ]
        for stage in found
    ]
    yield Table(["Per sample", "wall", "CPU", "share", ""], rows, left=(0, 4))
    for effort in view.select(schema.Effort):
        frames, kept = frames_of(effort, view.select(schema.Video)), effort["kept_frames"]
        if frames and kept:
            each = units.brief(frames.decoded / kept)
            yield Sentence(f"Frames decoded for each frame that is used: {each}.")


STAGES = LoaderSection("Time per sample", 50, stages, terminal=("full", "minor", "tuning"))


SHOWN_LINES, LEAST_LINE_SHARE = 8, 0.01
FIRST_LINES, NOTABLE_SHARE = 5, 0.03


def hot_lines(view: View) -> Iterator[Block]:
    if not (lines := view.select(schema.HotLine)):
        return
    shown = [line for line in lines[:SHOWN_LINES] if line["share"] >= LEAST_LINE_SHARE] or lines[:1]
    notable = [line for line in lines[:FIRST_LINES] if line["share"] >= NOTABLE_SHARE]
    rows: list[list[Cell]] = [
        [words.line_spans(line), units.percent(line["share"])] for line in shown
    ]
    yield Table(["Hot lines", "share"], rows, first=max(1, len(notable)))


HOT_LINES = LoaderSection("Hot lines", 60, hot_lines, terminal=("full", "sample"))


SHOWN_LOOP_LINES, FIRST_LOOP_LINES, LEAST_LOOP_SHARE = 8, 3, 0.02
ACTIVITIES = {
    "step": "",
    "data_work": "data work",
    "freeing": "freeing a batch",
    "copy": "a copy",
    "waiting": "waiting",
}


def loop_lines(view: View) -> Iterator[Block]:
    rows: list[list[Cell]] = [
        [words.line_spans(line), ACTIVITIES[line["activity"]], units.seconds(line["mean_s"])]
        for line in view.select(schema.LoopLine)[:SHOWN_LOOP_LINES]
        if line["share"] >= LEAST_LOOP_SHARE
    ]
    if rows:
        yield Table(
            ["Lines of the training loop", "", "a batch"], rows, left=(0, 1), first=FIRST_LOOP_LINES
        )


LOOP_LINES = LoaderSection("The training loop", 62, loop_lines)


LEAST_FLAME_SHARE, ROW_PIXELS = 0.003, 26
WORKS: dict[schema.Work, str] = {
    "making": "Making batches",
    "sampler": "The sampler, for each batch",
    "sampler_start": "The sampler's start",
    "start": "The first batch",
    "set_up": "The script before its first loader, without imports",
}


class _Call(NamedTuple):
    name: str
    source: str | None  # None for a library's function


class _Box(NamedTuple):
    call: _Call
    depth: int
    left: float
    share: float


def flame_graph(view: View) -> Iterator[Block]:
    by_work = group(view.select(schema.CallPath), lambda path: path["work"])
    for work, paths in ((work, by_work[work]) for work in WORKS if work in by_work):
        boxes = list(_boxes([(_calls(path), path["share"]) for path in paths], 0, 0.0))
        rows = 1 + max((box.depth for box in boxes), default=0)
        trace = {
            "type": "bar",
            "orientation": "h",
            "y": [box.depth for box in boxes],
            "base": [round(box.left, 4) for box in boxes],
            "x": [round(box.share, 4) for box in boxes],
            "text": [label(box.call.name) for box in boxes],
            "textposition": "inside",
            "insidetextanchor": "start",
            "textangle": 0,
            "hovertext": list(map(_hover, boxes)),
            "hoverinfo": "text",
            "marker": {
                "color": [GREY if box.call.source is None else COLOURS[1] for box in boxes],
                "line": {"color": "white", "width": 1},
            },
        }
        x = axis("share of the time", range=[0, 1], tickformat=".0%")
        y = axis(autorange="reversed", visible=False, fixedrange=True)
        small_is_hidden = {"mode": "hide", "minsize": 11}
        yield Chart(
            figure([trace], x, y, 80 + ROW_PIXELS * rows, bargap=0, uniformtext=small_is_hidden),
            f"{WORKS[work]}, from {units.seconds(paths[0]['sampled_s'])} of samples. Each line is "
            "above what it calls, and grey is inside a library. Drag to zoom.",
        )


def _calls(path: schema.CallPath) -> list[_Call]:
    lines = [
        _Call(f"{each['function']} ({PurePath(each['file']).name}:{each['line']})", each["source"])
        for each in path["frames"]
    ]
    inner = dict.fromkeys(filter(None, (path["frames"][-1]["calls"], path["inside"])))
    return lines + [_Call(name, None) for name in inner]


def _boxes(stacks: list[tuple[list[_Call], float]], depth: int, left: float) -> Iterator[_Box]:
    by_call = group((each for each in stacks if len(each[0]) > depth), lambda each: each[0][depth])
    shares = {call: sum(share for _, share in own) for call, own in by_call.items()}
    for call in sorted(shares, key=shares.__getitem__, reverse=True):
        if shares[call] >= LEAST_FLAME_SHARE:
            yield _Box(call, depth, left, shares[call])
            yield from _boxes(by_call[call], depth + 1, left)
            left += shares[call]


def _hover(box: _Box) -> str:
    lines = (box.call.name, box.call.source, units.percent(box.share))
    return "<br>".join(label(line) for line in lines if line)


FLAME_GRAPH = LoaderSection("Flame graph", 61, flame_graph, terminal=(), is_wide=True)


SHOWN_SAMPLES, FIRST_SAMPLES = 8, 5


def slow_samples(view: View) -> Iterator[Block]:
    if samples := view.select(schema.SlowSample)[:SHOWN_SAMPLES]:
        has_files = any(each["file"] for each in samples)
        headers = ["Slowest samples", "time", "file" if has_files else ""]
        yield Table(headers, list(map(_row, samples)), left=(0, 2), first=FIRST_SAMPLES)


def _row(sample: schema.SlowSample) -> list[str]:
    remark = " (a worker's first)" if sample["first_in_worker"] else ""
    file = units.short_path(sample["file"] or "")
    return [f"{sample['index']}{remark}", units.seconds(sample["duration_s"]), file]


SLOW_SAMPLES = LoaderSection("Slowest samples", 65, slow_samples, terminal=("full", "sample"))
