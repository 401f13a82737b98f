"""Time by batch shape, for loaders whose batches differ."""

from collections import Counter
from collections.abc import Iterator

from dlprof.records import ratio, schema
from dlprof.wire import rows as column
from dlprof.wire.rows import NONE

MAX_SHAPES = 256


class Shapes:
    def __init__(self) -> None:
        self._sums: dict[tuple[int, ...], Counter[str]] = {}

    def add(self, description: schema.Views, row: list[int]) -> None:
        key = (description["views"], *description["shape"])
        if key in self._sums or len(self._sums) < MAX_SHAPES:
            self._sums.setdefault(key, Counter()).update(
                batches=1,
                images=description["images"],
                wait=row[column.ARRIVED] - row[column.ASKED],
                transfer=max(0, row[column.TRANSFER]),
                make=row[column.MADE] - row[column.MAKING] if row[column.MAKING] != NONE else 0,
            )

    def records(self) -> Iterator[schema.Shape]:
        for (views, *shape), sums in sorted(self._sums.items()):
            batches = sums["batches"]
            yield {
                "kind": "shape",
                "views": views,
                "shape": shape,
                "batches": batches,
                "images": sums["images"],
                "make_s": ratio(sums["make"] / 1e9 or None, batches),
                "wait_s": ratio(sums["wait"] / 1e9 or None, batches),
                "transfer_s": ratio(sums["transfer"] / 1e9 or None, batches),
            }
