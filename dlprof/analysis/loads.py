"""Sums up repeated loads of checkpoints."""

from dataclasses import dataclass
from statistics import median

from dlprof.records import group, highest, known, schema


@dataclass(frozen=True)
class Loads:
    """The repeated loads of one reader, at one size and page cache state. Times are medians."""

    first: schema.Load
    repeats: int
    returned_s: float
    ready_s: float
    ready_range_s: tuple[float, float]
    bytes_per_s: float
    ceiling_share: float | None
    peak_memory_bytes: int | None

    @property
    def reader(self) -> str:
        return self.first["reader"]

    @property
    def size_bytes(self) -> int:
        return self.first["size_bytes"]

    @property
    def cache(self) -> str:
        return self.first["cache"]

    @property
    def maps_page_cache(self) -> bool:
        return bool(self.first["maps_page_cache"])


def medians(loads: list[schema.Load]) -> list[Loads]:
    """Sum up the repeats of each reader, size and cache state, in the order of their first load."""
    sound = (
        each for each in loads if each["ready_s"] and each["returned_s"] and each["bytes_per_s"]
    )
    cells = group(sound, lambda e: (e["cache_wanted"], e["cache"], e["size_bytes"], e["reader"]))
    return [_summed_up(repeats) for repeats in cells.values()]


def _summed_up(repeats: list[schema.Load]) -> Loads:
    ready = known(each["ready_s"] for each in repeats)
    shares = known(each["ceiling_share"] for each in repeats)
    return Loads(
        first=repeats[0],
        repeats=len(repeats),
        returned_s=median(known(each["returned_s"] for each in repeats)),
        ready_s=median(ready),
        ready_range_s=(min(ready), max(ready)),
        bytes_per_s=median(known(each["bytes_per_s"] for each in repeats)),
        ceiling_share=median(shares) if shares else None,
        peak_memory_bytes=highest(each["peak_memory_bytes"] for each in repeats),
    )
