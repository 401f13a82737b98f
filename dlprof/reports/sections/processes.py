"""The sections on the processes that make batches: workers, ranks and nodes."""

from collections.abc import Iterator

from dlprof import units
from dlprof.analysis.merging import format_ranges, slowest_part_first
from dlprof.analysis.ranks import lost_share, slowest_first
from dlprof.analysis.views import View
from dlprof.records import Json, group, highest, schema
from dlprof.records.run import Run
from dlprof.reports import words
from dlprof.reports.blocks import (
    Block,
    Cell,
    Chart,
    Facts,
    LoaderSection,
    RunSection,
    Sentence,
    Span,
    Table,
)
from dlprof.reports.charts import (
    COLOURS,
    INK,
    axis,
    category_axis,
    error_bars,
    figure,
    in_mib,
    label,
    zero_based_axis,
)

PROCESSES_DRAWN = 33


def processes(view: View) -> Iterator[Block]:
    """Yield each process's memory. With several ranks, node totals replace the table."""
    readings = view.select(schema.Memory)
    if drawn := [each for each in readings if not each["rank"] and each["role"] != "helper"]:
        yield _process_chart(drawn, view.select(schema.Usage))
    if readings and view.result["ranks"] == 1:
        yield _process_table(readings, view.select(schema.Worker) if view.workers else [])


def _name(reading: schema.Memory) -> str:
    return reading["role"] + ("" if reading["worker"] is None else f" {reading['worker']}")


def _process_chart(readings: list[schema.Memory], usage: list[schema.Usage]) -> Chart:
    has_pss = bool(readings[0]["pss_bytes"])
    traces: list[Json] = [
        {
            "name": label(name),
            "mode": "lines+markers",
            "x": [each["time_s"] for each in own],
            "y": [in_mib(each["pss_bytes"] if has_pss else each["rss_bytes"]) for each in own],
        }
        for name, own in list(group(readings, _name).items())[:PROCESSES_DRAWN]
    ]
    if whole := [u for u in usage if u["node"] == usage[0]["node"] and u["memory_bytes"]]:
        traces.append(
            {
                "name": "all, with queued batches",
                "mode": "lines",
                "line": {"color": INK, "dash": "dot"},
                "x": [each["time_s"] for each in whole],
                "y": [in_mib(each["memory_bytes"]) for each in whole],
            }
        )
    caption = "PSS, which divides shared pages among the processes." if has_pss else "RSS."
    return Chart(
        figure(traces, axis("seconds"), zero_based_axis("MiB")), caption, "Memory per process"
    )


def _process_table(readings: list[schema.Memory], workers: list[schema.Worker]) -> Table:
    """Tabulate each process's memory. A worker shares its row with its restarts."""
    busy: dict[int | None, float] = {each["worker"]: each["busy_share"] for each in workers}
    rows = []
    for _, own in sorted(group(readings, _order).items()):
        first, peak = own[0]["pss_bytes"], highest(each["peak_pss_bytes"] for each in own)
        sizes = [
            first,
            peak,
            None if peak is None or first is None else peak - first,
            highest(each["uss_bytes"] for each in own),
            max(each["rss_bytes"] for each in own),
        ]
        share = units.percent(busy.get(own[0]["worker"]))
        rows.append([_name(own[0]), share, *map(units.size, sizes)])
    headers = ["Process", "busy", "first PSS", "peak PSS", "increase", "peak USS", "peak RSS"]
    return Table(headers, rows, most=12)


def _order(reading: schema.Memory) -> tuple[bool, str, int]:
    """Sort the main process first, then the workers by number, then the helper processes."""
    is_helper = reading["role"] == "helper"
    return is_helper, reading["role"], reading["pid"] if is_helper else reading["worker"] or 0


PROCESSES = LoaderSection("Processes", 80, processes)


def handover(view: View) -> Iterator[Block]:
    record = view.one(schema.Handover)
    if not record or record["batch_bytes"] is None or record["batch_storages"] is None:
        return
    storages = units.count(round(record["batch_storages"]), "tensor storage")
    rows = [("Batch", f"{units.size(record['batch_bytes'])} in {storages}")]
    costs = {
        "sending": record["send_s"],
        "receiving": record["receive_s"],
        "pinning": record["pin_s"],
    }
    if paid := [f"{name} {units.seconds(seconds)}" for name, seconds in costs.items() if seconds]:
        rows.append(("Hand-over", ", ".join(paid) + " a batch"))
    if view.workers and record["queue_depth"] is not None:
        rows.append(
            ("Queue", f"{units.count(record['queue_depth'], 'batch', 'batches')} ready on average")
        )
    yield Facts(rows)


HANDOVER = LoaderSection("Hand-over", 70, handover)


PREDICTION_CAVEAT = (
    "From this one run, so blind to limits that more workers would share, such as a disk's."
)


def predictions(run: Run) -> Iterator[Block]:
    curves = group(run.select(schema.Prediction), lambda each: each["varied"])
    if "num_workers" in curves:
        chart = _curve(curves["num_workers"], _measured(run))
        yield Chart(chart, PREDICTION_CAVEAT, title="Predicted for other worker counts")
    for record in run.select(schema.WhatIf):
        assumed = f"This is an extrapolation. It assumes that {'; '.join(record['assumptions'])}."
        yield Facts([("What if", Span(record["message"], "strong"))])
        yield Sentence(assumed, "soft")
    if "what_if" in curves:
        yield Chart(_curve(curves["what_if"], []))


def _measured(run: Run) -> list[tuple[int, schema.Rate]]:
    tried = [each for each in run.select(schema.Candidate) if each["label"] == "candidate"]
    rates: list[schema.Summary | schema.Candidate] = [run.summary, *tried]
    name = run.summary["loader"]
    return [
        (run.select(schema.Loader, trial=each["trial"], loader=name)[0]["num_workers"] or 0, each)
        for each in rates
        if each["samples_per_s"]
    ]


def _curve(curve: list[schema.Prediction], measured: list[tuple[int, schema.Rate]]) -> Json:
    counts = sorted({each["num_workers"] for each in curve} | {count for count, _ in measured})
    predicted: Json = {
        "name": "predicted",
        "mode": "lines+markers",
        "line": {"dash": "dash"},
        "x": [counts.index(each["num_workers"]) for each in curve],
        "y": [each["samples_per_s"] for each in curve],
        "hovertext": [
            f"{units.number(each['samples_per_s'])} samples/s, waiting "
            f"{units.percent(each['wait_share'])}, {units.size(each['peak_memory_bytes'])}"
            for each in curve
        ],
        "hoverinfo": "text",
    }
    points = {
        "name": "measured",
        "mode": "markers",
        "marker": {"color": INK, "size": 9},
        "x": [counts.index(count) for count, _ in measured],
        "y": [rate["samples_per_s"] for _, rate in measured],
        "error_y": error_bars([rate for _, rate in measured]),
    }
    traces = [predicted, points] if measured else [predicted]
    return figure(traces, category_axis(counts, "workers a rank"), zero_based_axis("samples/s"))


PREDICTIONS = RunSection("What if (extrapolated)", 160, predictions)


SLOWEST_SHOWN = 3
ALL_SHOWN_UP_TO = 8
NODES_SHOWN = 2


def ranks(view: View) -> Iterator[Block]:
    if found := view.select(schema.Rank):
        ordered = slowest_first(found)
        yield _rank_chart(found, ordered[0]["rank"])
        yield _rank_table(ordered)
        yield _nodes(view.select(schema.Node), ordered[0]["node"])


def _rank_chart(found: list[schema.Rank], slowest: int) -> Chart:
    """Chart each rank's waiting, since ranks that share gradients all have the same rate."""
    trace = {
        "type": "bar",
        "x": [each["rank"] for each in found],
        "y": [round(100 * lost_share(each), 1) for each in found],
        "hovertext": [
            f"{label(each['node'])}, {words.rate(each, each['steady'])} samples/s" for each in found
        ],
        "marker": {"color": [COLOURS[1 if each["rank"] == slowest else 0] for each in found]},
    }
    x = axis("rank", dtick=max(1, len(found) // 8))
    return Chart(
        figure([trace], x, zero_based_axis("waiting for data, %")),
        f"Rank {slowest} is the slowest.",
    )


def _rank_table(ordered: list[schema.Rank]) -> Table:
    roles = {0: "slowest"}
    shown = list(range(len(ordered)))
    if len(ordered) > ALL_SHOWN_UP_TO:
        roles |= {len(ordered) // 2: "median", len(ordered) - 1: "fastest"}
        shown = sorted({*range(SLOWEST_SHOWN), *roles})
    rows = [[f"{ordered[n]['rank']} {roles.get(n, '')}", *_cells(ordered[n])] for n in shown]
    figures = ["samples/s", "waiting", "first batch", "wait p50", "p95", "p99"]
    return Table([f"Rank, of {len(ordered)}", *figures], rows)


def _cells(rank: schema.Rank) -> list[str]:
    times = rank["first_batch_s"], rank["wait_p50_s"], rank["wait_p95_s"], rank["wait_p99_s"]
    rate = words.rate(rank, rank["steady"])
    waiting = units.percent(lost_share(rank) if rank["samples_per_s"] else None)
    return [rate, waiting, *map(units.seconds, times)]


def _nodes(nodes: list[schema.Node], slowest: str) -> Facts:
    fullest = sorted(nodes, key=lambda node: -(node["peak_memory_bytes"] or 0))
    rows = [
        (
            "Node",
            f"{node['node']}: peak {units.size(node['peak_memory_bytes'])}; the machine used "
            f"{units.size(node['machine_used_bytes'])} of "
            f"{units.size(node['machine_total_bytes'])}",
        )
        for node in fullest[:NODES_SHOWN]
    ]
    if len(nodes) > 1:
        others = f"{len(nodes) - NODES_SHOWN} more used less. " if len(nodes) > NODES_SHOWN else ""
        rows.append(("", f"{others}The slowest rank is on {slowest}."))
    return Facts(rows)


RANKS = LoaderSection("Ranks", 20, ranks, is_wide=True)


SLOWER, FIRST = 1.15, 6


def nodes(run: Run) -> Iterator[Block]:
    if not (parts := slowest_part_first(run.select(schema.Part))):
        return
    rows: list[list[Cell]] = [
        [
            each["node"],
            format_ranges(each["ranks"]),
            units.percent(each["wait_share"]),
            units.seconds(each["make_mean_s"]),
            f"{'no end yet; ' if each['status'] == 'unfinished' else ''}"
            f"{units.clock(each['last_heard_s'])}",
        ]
        for each in parts
    ]
    headers = [f"Node, of {len(parts)}", "ranks", "waiting", "making a batch", "recorded until"]
    yield Table(headers, rows, left=(0, 1), first=FIRST)
    if len(parts) > 1:
        slowest, usual = parts[0], parts[len(parts) // 2]
        own_s, usual_s = slowest["make_mean_s"], usual["make_mean_s"]
        said = "No node is clearly the slowest."
        if own_s and usual_s and own_s > SLOWER * usual_s:
            said = (
                f"The slow node is {slowest['node']}: it takes {units.times(own_s / usual_s)} as "
                "long to make a batch."
            )
        yield Sentence(f"{said} The report's stages and lines are those of {slowest['node']}.")


NODES = RunSection("Nodes", 125, nodes, is_wide=True)
