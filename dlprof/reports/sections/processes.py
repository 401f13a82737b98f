"""Each process: its memory, and how busy a worker is."""

from collections.abc import Iterator

from dlprof import units
from dlprof.analysis.views import View
from dlprof.records import Json, group, highest, schema
from dlprof.reports.blocks import (
    Block,
    Chart,
    Table,
)
from dlprof.reports.charts import (
    INK,
    amounts,
    axis,
    figure,
    in_mib,
    label,
)
from dlprof.reports.section import LoaderSection

PROCESSES_DRAWN = 33


def processes(view: View) -> Iterator[Block]:
    """With several ranks, the nodes' totals stand in for the table."""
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
    return Chart(figure(traces, axis("seconds"), amounts("MiB")), caption, "Memory per process")


def _process_table(readings: list[schema.Memory], workers: list[schema.Worker]) -> Table:
    """Workers that were restarted share a row."""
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
    """The main process, the workers by number, and then each helper."""
    is_helper = reading["role"] == "helper"
    return is_helper, reading["role"], reading["pid"] if is_helper else reading["worker"] or 0


SECTION = LoaderSection("Processes", 80, processes)
