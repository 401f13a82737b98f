"""Builds charts as Plotly JSON, with users' text escaped."""

import html
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dlprof.records import Json, schema
from dlprof.reports.console import printable

# Safe for colour-blind readers.
COLOURS = ("#2563c9", "#e08a1e", "#1f9d7a", "#c2519a", "#6fb5e6", "#c9452c", "#8a7be0", "#a89b2d")
GREY, GRID, INK = "#a3acba", "#e8ebf0", "#273142"
MIB = 1 << 20
LABEL_LENGTH = 44


def label(value: object) -> str:
    """Shorten and escape a label, since Plotly reads HTML tags in any text that it draws."""
    text = printable(value)
    text = text if len(text) <= LABEL_LENGTH else f"{text[: LABEL_LENGTH - 15]}…{text[-14:]}"
    return html.escape(text, quote=False)


def axis(title: str = "", **options: Any) -> Json:
    style = {"gridcolor": GRID, "zeroline": False, "automargin": True, "linecolor": GRID}
    return style | {"title": {"text": label(title), "standoff": 10}} | options


def zero_based_axis(title: str, **options: Any) -> Json:
    return axis(title, rangemode="tozero", **options)


def category_axis(names: Sequence[object], title: str = "", **options: Any) -> Json:
    """Return an axis with `names` at 0, 1, 2 and so on, so they may repeat or look like dates."""
    stride = 1 + len(names) // 40
    ticks = {
        "tickvals": list(range(len(names)))[::stride],
        "ticktext": [label(n) for n in names][::stride],
    }
    return axis(title, showgrid=False, ticklabeloverflow="allow", **ticks, **options)


def figure(traces: Iterable[Json], x: Json, y: Json, height: int = 300, **layout: Any) -> Json:
    data = list(traces)
    style = {
        "height": height,
        "margin": {"l": 10, "r": 16, "t": 26, "b": 10},
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": INK},
        "colorway": COLOURS,
        "showlegend": 1 < len(data) <= 16,
        "legend": {
            "orientation": "h",
            "x": 0,
            "y": 1.02,
            "yanchor": "bottom",
            "traceorder": "normal",
        },
        "hovermode": "closest",
    }
    return {"data": data, "layout": style | {"xaxis": x, "yaxis": y} | layout}


def bars(
    names: Sequence[object], series: Mapping[str, Sequence[float | None]], unit: str, **trace: Any
) -> Json:
    """Return a horizontal bar chart, with the first name on top. Several series are stacked."""
    positions, texts = list(range(len(names))), [label(name) for name in names]
    has_legend = len(series) > 1
    traces = (
        {"type": "bar", "orientation": "h", "name": label(name), "x": list(values), "y": positions}
        | {"hovertext": texts, "hoverinfo": "x+text+name" if has_legend else "x+text"}
        | trace
        for name, values in series.items()
    )
    height = min(760, 80 + 26 * len(names) + (24 if has_legend else 0))
    return figure(
        traces,
        zero_based_axis(unit),
        category_axis(names, autorange="reversed"),
        height,
        barmode="stack",
    )


def error_bars(results: Sequence[schema.Rate]) -> Json:
    """Return error bars for the 95% intervals of the rates."""
    rates = [each["samples_per_s"] or 0 for each in results]
    ends = [
        each["samples_per_s_ci95"] or [rate, rate]
        for each, rate in zip(results, rates, strict=True)
    ]
    return {
        "array": [high - rate for rate, (_, high) in zip(rates, ends, strict=True)],
        "arrayminus": [rate - low for rate, (low, _) in zip(rates, ends, strict=True)],
        "thickness": 1.3,
        "width": 4,
    }


def in_mib(size: float | None) -> float | None:
    return None if size is None else round(size / MIB, 1)
