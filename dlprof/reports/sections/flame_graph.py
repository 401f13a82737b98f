"""The call paths, as a flame graph that hangs from the outermost line."""

from collections.abc import Iterator
from pathlib import PurePath
from typing import NamedTuple

from dlprof import units
from dlprof.analysis.views import View
from dlprof.records import group, schema
from dlprof.reports.blocks import Block, Chart
from dlprof.reports.charts import COLOURS, GREY, axis, figure, label
from dlprof.reports.section import LoaderSection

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


SECTION = LoaderSection("Flame graph", 61, flame_graph, terminal=(), is_wide=True)
