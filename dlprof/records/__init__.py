"""The records of a run: their shape, and how they are written and read."""

from collections.abc import Iterable
from typing import Any

SCHEMA = 1
STATS_FILE = "stats.jsonl"
TORCH_TRACE_FILE = "torch_trace.json.gz"

Record = dict[str, Any]


def select(records: Iterable[Record], kind: str, **values: Any) -> list[Record]:
    """The records of one kind that have all the given values."""
    return [
        record
        for record in records
        if record["kind"] == kind and all(record.get(k) == v for k, v in values.items())
    ]


def group(records: Iterable[Record], key: str) -> dict[Any, list[Record]]:
    groups: dict[Any, list[Record]] = {}
    for record in records:
        groups.setdefault(record.get(key), []).append(record)
    return groups


def total(records: Iterable[Record], key: str) -> Any:
    """The sum over the records that measured `key`, or None when none did."""
    values = known(records, key)
    return sum(values) if values else None


def highest(records: Iterable[Record], key: str) -> Any:
    return max(known(records, key), default=None)


def known(records: Iterable[Record], key: str) -> list[Any]:
    return [record[key] for record in records if record.get(key) is not None]


def ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None
