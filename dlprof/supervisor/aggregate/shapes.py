"""Time by batch shape, for loaders whose batches differ."""

from collections import Counter
from collections.abc import Iterator

from dlprof.records import Record, ratio
from dlprof.wire import rows as column
from dlprof.wire.rows import NONE

MAX_SHAPES = 256


class Shapes:
    def __init__(self) -> None:
        self._sums: dict[tuple[int, ...], Counter[str]] = {}

    def add(self, description: Record, row: list[int]) -> None:
        key = (description["views"], *description["shape"])
        if key in self._sums or len(self._sums) < MAX_SHAPES:
            self._sums.setdefault(key, Counter()).update(
                batches=1,
                images=description["images"],
                wait=row[column.ARRIVED] - row[column.ASKED],
                transfer=max(0, row[column.TRANSFER]),
                make=row[column.MADE] - row[column.MAKING] if row[column.MAKING] != NONE else 0,
            )

    def records(self) -> Iterator[Record]:
        for (views, *shape), sums in sorted(self._sums.items()):
            batches = sums["batches"]
            yield {"views": views, "shape": shape, "batches": batches, "images": sums["images"]} | {
                f"{name}_s": ratio(sums[name] / 1e9 or None, batches)
                for name in ("make", "wait", "transfer")
            }
