"""The panels on one loader. Each is a function that may have nothing to show."""

from collections.abc import Callable

from dlprof import units
from dlprof.analysis.diagnosis.case import place
from dlprof.analysis.views import View, stage_name
from dlprof.records import Record, group
from dlprof.reports import words
from dlprof.reports.page.panels import (
    COLOURS,
    GREY,
    INK,
    Panel,
    amounts,
    axis,
    bars,
    errors,
    figure,
    in_mib,
    label,
    named,
)

BATCHES_IN_VIEW = 24
LINES_SHOWN = 8
PROCESSES_SHOWN = 33


def throughput(view: View) -> Panel | None:
    windows = [w for w in view.select("window") if not w["rank"] and w["duration_s"]]
    if len(windows) < 3:
        return None
    traces = []
    for name, colour, is_body in (("measured", COLOURS[0], True), ("left out", GREY, False)):
        own = [w for w in windows if (w["phase"] == "body") == is_body]
        rates = [w["samples"] / w["duration_s"] for w in own]
        traces.append(
            {
                "name": name,
                "mode": "markers",
                "x": [w["time_s"] for w in own],
                "y": rates,
                "marker": {"color": colour, "size": 5},
            }
        )
    # A batch that was waiting arrives at once, and would flatten the rest.
    top = 1.2 * max(traces[0]["y"] or traces[1]["y"])
    whose = " on rank 0" * (view.result["ranks"] > 1)
    return Panel(
        "Throughput over time",
        f"Each point is a stretch of batches{whose}. Start-up, the ends of epochs and line "
        "sampling are left out of the rate.",
        figure(traces, axis("seconds"), axis("samples/s", range=[0, top])),
    )


def start_up(view: View) -> Panel | None:
    parts = start_up_parts(view.result)
    if view.result["first_batch_s"] is None:
        return None
    seconds = {"seconds": list(parts.values())}
    return Panel(
        "Start-up",
        "One after another, up to the first batch.",
        bars(list(parts), seconds, "seconds"),
    )


def start_up_parts(result: Record) -> dict[str, float | None]:
    building, starting, whole = (
        result.get(f"{key}_s") for key in ("loader_build", "iter", "first_batch")
    )
    waiting = whole and max(0.0, whole - (building or 0) - (starting or 0))
    return {
        "building the dataset": result.get("dataset_build_s"),
        "building the loader": building,
        "iter()": starting,
        "waiting for the first batch": waiting,
    }


def stages(view: View) -> Panel | None:
    found = view.select("stage")
    if not found:
        return None
    series: dict[str, list[float]] = {
        "on the CPU": [1e3 * min(stage["cpu_s"], stage["mean_s"]) for stage in found],
        "waiting": [1e3 * max(0.0, stage["mean_s"] - stage["cpu_s"]) for stage in found],
    }
    names = [f"{stage_name(stage)}  {units.percent(stage['share'])}" for stage in found]
    caption = "Where a sample's time goes. Waiting is for storage, a lock, a core or other threads."
    return Panel("Stages", caption, bars(names, series, "milliseconds a sample"))


def hot_lines(view: View) -> Panel | None:
    rows = [
        [units.percent(line["share"]), place(line), line["source"], line["calls"] or ""]
        for line in view.select("hot_line")[:LINES_SHOWN]
        if line["share"] >= 0.01
    ]
    headers = ["Share", "Line", "Source", "Calls"]
    return (
        Panel("Hot lines", headers=headers, rows=rows, left=(1, 2, 3), is_wide=True)
        if rows
        else None
    )


def slow_samples(view: View) -> Panel | None:
    rows = list(map(words.slow_sample_row, view.select("slow_sample")[:LINES_SHOWN]))
    headers = ["Index", "Time", "File"]
    return Panel("Slowest samples", headers=headers, rows=rows, left=(0, 2)) if rows else None


def timeline(view: View) -> Panel | None:
    batches, spans = ([r for r in view.select(kind) if not r["rank"]] for kind in ("batch", "span"))
    if not batches:
        return None
    traces = [
        _slices(
            "making",
            COLOURS[0],
            [(s, s["worker"] + 1, s["time_s"], s["duration_s"]) for s in spans],
        )
    ]
    starts = [batch["time_s"] for batch in batches]
    for part, name, colour in (
        ("wait", "waiting", COLOURS[5]),
        ("transfer", "transfer", COLOURS[1]),
        ("step", "step", COLOURS[2]),
    ):
        lengths = [batch[f"{part}_s"] or 0.0 for batch in batches]
        traces.append(
            _slices(
                name, colour, list(zip(batches, [0] * len(batches), starts, lengths, strict=True))
            )
        )
        starts = [start + length for start, length in zip(starts, lengths, strict=True)]
    makers = max((span["worker"] + 1 for span in spans), default=0)
    tracks = [
        "consumer",
        *(f"worker {n}" if view.loader["num_workers"] else "loader" for n in range(makers)),
    ]
    first = min(record["time_s"] for record in (batches[0], *spans[:1]))
    last = starts[min(len(starts) - 1, max(BATCHES_IN_VIEW, 5 * makers))]
    x = axis("seconds", range=[first, last], rangeslider={"visible": True, "thickness": 0.12})
    y = named(tracks, autorange="reversed", fixedrange=True)
    return Panel(
        "Timeline",
        f"The first {units.count(len(batches), 'batch', 'batches')}. Drag to zoom, or move the "
        "strip below.",
        figure(
            [t for t in traces if t["x"]], x, y, min(760, 170 + 30 * len(tracks)), barmode="overlay"
        ),
        is_wide=True,
    )


def _slices(name: str, colour: str, slices: list[tuple[Record, int, float, float]]) -> Record:
    shown = [each for each in slices if each[3] > 0]
    return {
        "type": "bar",
        "orientation": "h",
        "name": name,
        "y": [track for _, track, _, _ in shown],
        "base": [round(start, 6) for _, _, start, _ in shown],
        "x": [round(length, 6) for *_, length in shown],
        "hovertext": [
            f"batch {r['index']}: {name} {units.seconds(length)}" for r, _, _, length in shown
        ],
        "hoverinfo": "text",
        "marker": {"color": colour, "line": {"color": "white", "width": 0.5}},
    }


def memory(view: View) -> Panel | None:
    readings = [r for r in view.select("memory") if not r["rank"] and r["role"] != "helper"]
    if not readings:
        return None
    key = "pss_bytes" if readings[0]["pss_bytes"] else "rss_bytes"
    own = group((r | {"name": words.process(r)} for r in readings), "name")
    traces = [
        {
            "name": label(name),
            "mode": "lines+markers",
            "x": [r["time_s"] for r in each],
            "y": [in_mib(r[key]) for r in each],
        }
        for name, each in list(own.items())[:PROCESSES_SHOWN]
    ]
    usage = [
        u for u in next(iter(group(view.select("usage"), "node").values()), []) if u["memory_bytes"]
    ]
    whole = {
        "name": "all, with queued batches",
        "mode": "lines",
        "line": {"color": INK, "dash": "dot"},
    }
    whole |= {"x": [u["time_s"] for u in usage], "y": [in_mib(u["memory_bytes"]) for u in usage]}
    caption = (
        "PSS, which divides shared pages among the processes." if key == "pss_bytes" else "RSS."
    )
    return Panel(
        "Memory per process",
        caption,
        figure(traces + [whole] * bool(usage), axis("seconds"), amounts("MiB")),
    )


def ranks(view: View) -> Panel | None:
    found = view.select("rank")
    if not found:
        return None
    trace = {
        "type": "bar",
        "x": [r["rank"] for r in found],
        "y": [r["samples_per_s"] for r in found],
        "error_y": errors(found),
    }
    trace["hovertext"] = [
        f"{label(r['node'])}, waiting {units.percent(r['wait_share'])}" for r in found
    ]
    trace["marker"] = {"color": [COLOURS[r["rank"] == view.result["slowest_rank"]] for r in found]}
    x = axis("rank", dtick=max(1, len(found) // 8))
    return Panel(
        "Ranks",
        f"Rank {view.result['slowest_rank']} is the slowest.",
        figure([trace], x, amounts("samples/s")),
    )


PANELS: tuple[Callable[[View], Panel | None], ...] = (
    throughput,
    stages,
    hot_lines,
    timeline,
    memory,
    start_up,
    ranks,
    slow_samples,
)
