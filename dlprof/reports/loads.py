"""The terminal report of `workload=tensor_load`."""

from collections.abc import Iterator

from rich.console import Group, RenderableType

from dlprof import units
from dlprof.analysis.loads import medians
from dlprof.records import Record, group, highest, known
from dlprof.records.run import Run
from dlprof.reports.console import labelled, table, text
from dlprof.tensorfiles import CEILING

SLOW_PRIMING, SLOW_PRIMING_S = 10, 0.1  # times the best, and at least this long
NOT_AS_WANTED = {
    "cold": "the cache could not be dropped (tmpfs, a file in use, or not Linux)",
    "warm": "the file does not stay in the page cache",
}


def loads(run: Run) -> Iterator[RenderableType]:
    cells = medians(run.select("load"))
    if not cells:
        return
    first, repeats = cells[0], max(cell["repeats"] for cell in cells)
    pinned = ", through pinned memory" * first["pin_memory"]
    title = f"Loading from {first['fs_name']} to {first['device']}{pinned}: median of {repeats}"
    yield text(title, "bold underline")
    states = [cell | {"state": _state(cell)} for cell in cells]
    for state, own in group(states, "state").items():
        yield Group(text(state, "bold"), _by_size(own))
        yield _largest(own)
    notes: list[tuple[str, object]] = []
    if slow := _slow_priming(run.select("load")):
        notes.append(("Note", text(slow, "yellow")))
    if any(cell["maps_page_cache"] for cell in cells):
        notes.append(
            (
                "*",
                "Only maps the page cache: nothing is copied, and the tensors depend on the file.",
            )
        )
    yield labelled([("ready", "Every byte is in memory. Rates are by this time."), *notes])
    if sentence := lead(run):
        yield text(sentence, "bold")


def lead(run: Run) -> str | None:
    """The fastest reader of the largest checkpoint, for each state of the cache."""
    cells = medians(run.select("load"))
    size = highest(cells, "size_bytes")
    largest = group((cell for cell in cells if cell["size_bytes"] == size), "cache")
    winners = [
        f"{best['reader']} in {units.seconds(best['ready_s'])} ({cache} cache)"
        for cache, own in largest.items()
        if (best := _fastest(own))
    ]
    return (
        f"The fastest copy of {units.size(size)} is by {', '.join(winners)}." if winners else None
    )


def _fastest(cells: list[Record]) -> Record:
    """Of the readers that give tensors with memory of their own."""
    copying = (c for c in cells if not c["maps_page_cache"] and c["reader"] != CEILING)
    return max(copying, key=lambda cell: cell["bytes_per_s"], default={})


def _slow_priming(records: list[Record]) -> str | None:
    size = max(load["size_bytes"] for load in records)
    times = known((load for load in records if load["size_bytes"] == size), "priming_s")
    if not times or max(times) < max(SLOW_PRIMING_S, SLOW_PRIMING * min(times)):
        return None
    return (
        f"Touching idle memory took this machine up to {units.seconds(max(times))}, against "
        f"{units.seconds(min(times))} at best, as on a virtual machine that gives it back to its "
        "host. That is left out above. A real load may pay it, most of all with huge pages."
    )


def _state(cell: Record) -> str:
    wanted, cache = cell["cache_wanted"], cell["cache"]
    if cache == wanted:
        return f"{cache.capitalize()} cache"
    why = "this system does not say what it caches" if cache == "unknown" else NOT_AS_WANTED[wanted]
    return f"Not {wanted}: {why}"


def _name(cell: Record) -> str:
    return str(cell["reader"] + "*" * bool(cell["maps_page_cache"]))


def _by_size(cells: list[Record]) -> RenderableType:
    names = {cell["reader"]: _name(cell) for cell in cells}
    rows = []
    for size, own in group(cells, "size_bytes").items():
        rates = {cell["reader"]: cell["bytes_per_s"] / 2**30 for cell in own}
        best = _fastest(own).get("reader")
        figures = (
            text(units.number(rates.get(name)), "bold green" * (name == best)) for name in names
        )
        rows.append([units.size(size), *figures])
    return table(["GiB/s", *names.values()], rows)


def _largest(cells: list[Record]) -> RenderableType:
    size = max(cell["size_bytes"] for cell in cells)
    rows = [
        [
            _name(cell),
            units.seconds(cell["returned_s"]),
            units.seconds(cell["ready_s"]),
            units.span(cell["ready_range_s"], units.seconds),
            units.percent(cell["ceiling_share"]),
            units.size(cell["peak_memory_bytes"]),
        ]
        for cell in sorted(cells, key=lambda cell: cell["ready_s"])
        if cell["size_bytes"] == size
    ]
    return table(
        [f"At {units.size(size)}", "returned", "ready", "range", "of raw", "peak memory"], rows
    )
