"""Sums up repeated loads of checkpoints."""

from statistics import median

from dlprof.records import Record, highest, known

KEYS = ("cache_wanted", "cache", "size_bytes", "reader")
MEDIANS = ("returned_s", "ready_s", "bytes_per_s", "ceiling_share")


def medians(loads: list[Record]) -> list[Record]:
    """One record for each cache state, size and reader, in the order of their first load."""
    cells: dict[tuple[object, ...], list[Record]] = {}
    for load in loads:
        if not load["error"]:
            cells.setdefault(tuple(load[key] for key in KEYS), []).append(load)
    return [
        repeats[0]
        | {key: median(values) if (values := known(repeats, key)) else None for key in MEDIANS}
        | {"peak_memory_bytes": highest(repeats, "peak_memory_bytes"), "repeats": len(repeats)}
        | {"ready_range_s": (min(known(repeats, "ready_s")), highest(repeats, "ready_s"))}
        for repeats in cells.values()
    ]
