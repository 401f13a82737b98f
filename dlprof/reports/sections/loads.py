"""The result of `workload=tensor_load`."""

from collections.abc import Iterator

from dlprof import units
from dlprof.analysis.loads import Loads, medians
from dlprof.records import group, known, schema
from dlprof.records.run import Run
from dlprof.reports.blocks import (
    Block,
    Cell,
    Chart,
    Facts,
    Heading,
    Lead,
    Span,
    Table,
)
from dlprof.reports.charts import (
    amounts,
    figure,
    label,
    named,
)
from dlprof.reports.section import EVERYWHERE, RunSection
from dlprof.tensorfiles import CEILING

SLOW_PRIMING, SLOW_PRIMING_S = 10, 0.1  # times the best, and at least this long
NOT_AS_WANTED = {
    "cold": "the cache could not be dropped (tmpfs, a file in use, or not Linux)",
    "warm": "the file does not stay in the page cache",
}
MAPS_ONLY = "Only maps the page cache: nothing is copied, and the tensors depend on the file."


def loads(run: Run) -> Iterator[Block]:
    cells = medians(run.select(schema.Load))
    if not cells:
        return
    first, repeats = cells[0].first, max(cell.repeats for cell in cells)
    pinned = ", through pinned memory" if first["pin_memory"] else ""
    yield Heading(
        f"Loading from {first['fs_name']} to {first['device']}{pinned}: median of {repeats}"
    )
    for cache, own in group(cells, lambda cell: cell.cache).items():
        yield _chart(cache, own)
    for state, own in group(cells, _state).items():
        yield _by_size(state, own)
        yield _largest(own)
    notes: list[tuple[str, Cell]] = [("ready", "Every byte is in memory. Rates are by this time.")]
    if slow := _slow_priming(run.select(schema.Load)):
        notes.append(("Note", Span(slow, "caution")))
    if any(cell.maps_page_cache for cell in cells):
        notes.append(("*", MAPS_ONLY))
    yield Facts(notes)
    yield from _winners(cells)


def _winners(cells: list[Loads]) -> Iterator[Lead]:
    """The fastest reader of the largest checkpoint, for each state of the cache."""
    size = max(cell.size_bytes for cell in cells)
    largest = group((cell for cell in cells if cell.size_bytes == size), lambda cell: cell.cache)
    winners = [
        f"{best.reader} in {units.seconds(best.ready_s)} ({cache} cache)"
        for cache, own in largest.items()
        if (best := _fastest(own))
    ]
    if winners:
        yield Lead(f"The fastest copy of {units.size(size)} is by {', '.join(winners)}.")


def _fastest(cells: list[Loads]) -> Loads | None:
    """Of the readers that give tensors with memory of their own."""
    copying = (cell for cell in cells if not cell.maps_page_cache and cell.reader != CEILING)
    return max(copying, key=lambda cell: cell.bytes_per_s, default=None)


def _slow_priming(records: list[schema.Load]) -> str | None:
    size = max(load["size_bytes"] for load in records)
    times = known(load["priming_s"] for load in records if load["size_bytes"] == size)
    if not times or max(times) < max(SLOW_PRIMING_S, SLOW_PRIMING * min(times)):
        return None
    return (
        f"Touching idle memory took this machine up to {units.seconds(max(times))}, against "
        f"{units.seconds(min(times))} at best, as on a virtual machine that gives it back to its "
        "host. That is left out above. A real load may pay it, most of all with huge pages."
    )


def _state(cell: Loads) -> str:
    wanted, cache = cell.first["cache_wanted"], cell.cache
    if cache == wanted:
        return f"{cache.capitalize()} cache"
    why = "this system does not say what it caches" if cache == "unknown" else NOT_AS_WANTED[wanted]
    return f"Not {wanted}: {why}"


def _name(cell: Loads) -> str:
    return f"{cell.reader}*" if cell.maps_page_cache else cell.reader


def _by_size(state: str, cells: list[Loads]) -> Table:
    names = {cell.reader: _name(cell) for cell in cells}
    rows: list[list[Cell]] = []
    for size, own in group(cells, lambda cell: cell.size_bytes).items():
        best = _fastest(own)
        rates = {
            cell.reader: Span(
                units.number(cell.bytes_per_s / 2**30), "good" if cell is best else "plain"
            )
            for cell in own
        }
        rows.append([units.size(size), *(rates.get(name, units.UNKNOWN) for name in names)])
    return Table(["GiB/s", *names.values()], rows, title=state)


def _largest(cells: list[Loads]) -> Table:
    size = max(cell.size_bytes for cell in cells)
    rows = [
        [
            _name(cell),
            units.seconds(cell.returned_s),
            units.seconds(cell.ready_s),
            units.span(cell.ready_range_s, units.seconds),
            units.percent(cell.ceiling_share),
            units.size(cell.peak_memory_bytes),
        ]
        for cell in sorted(cells, key=lambda cell: cell.ready_s)
        if cell.size_bytes == size
    ]
    headers = [f"At {units.size(size)}", "returned", "ready", "range", "of raw", "peak memory"]
    return Table(headers, rows)


def _chart(cache: str, cells: list[Loads]) -> Chart:
    sizes = sorted({cell.size_bytes for cell in cells})
    traces = (
        {
            "name": label(reader),
            "mode": "lines+markers",
            "line": {"dash": "dot" if own[0].maps_page_cache else "solid"},
            "x": [sizes.index(cell.size_bytes) for cell in own],
            "y": [cell.bytes_per_s / 2**30 for cell in own],
        }
        for reader, own in group(cells, lambda cell: cell.reader).items()
    )
    return Chart(
        figure(traces, named([units.size(size) for size in sizes]), amounts("GiB/s"), 340),
        "Until every byte is in memory. Dotted readers only map the page cache.",
        title=f"Loading checkpoints, {cache} cache",
    )


SECTION = RunSection("Readers", 20, loads, terminal=EVERYWHERE, is_wide=True, jobs="each")
