"""The terminal's section on ranks and machines, which stays short however many there are."""

from rich.console import Group, RenderableType

from dlprof import units
from dlprof.analysis.ranks import slowest_first
from dlprof.records import Record
from dlprof.reports import words
from dlprof.reports.console import labelled, table

SLOWEST_SHOWN = 3
ALL_SHOWN_UP_TO = 8
NODES_SHOWN = 2


def ranks_section(ranks: list[Record], nodes: list[Record]) -> RenderableType:
    ordered = slowest_first(ranks)
    roles = {0: "slowest"}
    shown: list[int] = list(range(len(ordered)))
    if len(ordered) > ALL_SHOWN_UP_TO:
        roles |= {len(ordered) // 2: "median", len(ordered) - 1: "fastest"}
        shown = sorted({*range(SLOWEST_SHOWN), *roles})
    rows = [[f"{ordered[n]['rank']} {roles.get(n, '')}", *_cells(ordered[n])] for n in shown]
    headers = [
        f"Rank, of {len(ranks)}",
        "samples/s",
        "waiting",
        "first batch",
        "wait p50",
        "p95",
        "p99",
    ]
    return Group(table(headers, rows), labelled(_node_rows(nodes, ordered[0]["node"])))


def _cells(rank: Record) -> list[str]:
    times = (rank[key] for key in ("first_batch_s", "wait_p50_s", "wait_p95_s", "wait_p99_s"))
    return [words.rate(rank), units.percent(rank["wait_share"]), *map(units.seconds, times)]


def _node_rows(nodes: list[Record], slowest: str) -> list[tuple[str, str]]:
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
    others = f"{len(nodes) - NODES_SHOWN} more used less. " * (len(nodes) > NODES_SHOWN)
    return rows + [("", f"{others}The slowest rank is on {slowest}.")] * (len(nodes) > 1)
