"""Ranks and machines, in a table that stays short however many there are."""

from collections.abc import Iterator

from dlprof import units
from dlprof.analysis.ranks import lost_share, slowest_first
from dlprof.analysis.views import View
from dlprof.records import schema
from dlprof.reports import words
from dlprof.reports.blocks import (
    Block,
    Chart,
    Facts,
    Table,
)
from dlprof.reports.charts import (
    COLOURS,
    amounts,
    axis,
    figure,
    label,
)
from dlprof.reports.section import LoaderSection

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
    """Ranks that share gradients have one rate, so it is their waiting that tells them apart."""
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
        figure([trace], x, amounts("waiting for data, %")), f"Rank {slowest} is the slowest."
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


SECTION = LoaderSection("Ranks", 20, ranks, is_wide=True)
