"""The records of a run: their types, and how they are written, read and selected."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Literal, TypeVar, cast, get_args

from typing_extensions import TypedDict, Unpack

from dlprof.records.schema import Json as Json
from dlprof.records.schema import Record as Record

SCHEMA = 1
STATS_FILE = "stats.jsonl"
TORCH_TRACE_FILE = "torch_trace.json.gz"

Kind = TypeVar("Kind", bound=Record)
Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
Number = TypeVar("Number", int, float)

KIND_NAMES: dict[Any, str] = {
    each: get_args(each.__annotations__["kind"])[0] for each in get_args(Record)
}


class Unmeasured(Exception):
    """Raised when a needed figure is null. A diagnosis rule that raises it is skipped."""


class Labels(TypedDict, total=False):
    trial: int | None
    loader: str | None
    rank: int | None
    node: str


def name_of(kind: type[Kind]) -> str:
    """Return a record type's `kind`. Untyped code may pass a name, even an undeclared one."""
    return kind if isinstance(kind, str) else KIND_NAMES[kind]


def select(records: Iterable[Record], kind: type[Kind], **labels: Unpack[Labels]) -> list[Kind]:
    """Return the records of one kind that have all the given labels."""
    name = name_of(kind)
    found = [record for record in records if record["kind"] == name]
    return cast(list[Kind], [r for r in found if has_labels(r, **labels)] if labels else found)


def has_labels(record: Mapping[str, object], **labels: Unpack[Labels]) -> bool:
    """Return whether `record` has all the given labels. A missing label counts as None."""
    return all(record.get(key) == value for key, value in labels.items())


def by_label(
    records: Iterable[Record], label: Literal["kind", "trial", "loader", "rank"]
) -> dict[Any, list[Record]]:
    """Group records by the value of `label`. Those without it are under None."""
    loose: Iterable[Any] = records
    return group(loose, lambda record: record.get(label))


def labelled(record: Kind, **labels: Unpack[Labels]) -> Kind:
    """Return a copy of `record` with `labels` added. Labels that it already has are kept."""
    return cast(Kind, {"kind": record["kind"], **labels, **record})


def group(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def measured(value: Item | None) -> Item:
    """Return `value`, or raise `Unmeasured` if it is None."""
    if value is None:
        raise Unmeasured
    return value


def known(values: Iterable[Item | None]) -> list[Item]:
    return [value for value in values if value is not None]


def total(values: Iterable[Number | None]) -> Number | None:
    """Return the sum of the values that are not None, or None if there are none."""
    measured = known(values)
    return sum(measured) if measured else None


def highest(values: Iterable[Number | None]) -> Number | None:
    return max(known(values), default=None)


def ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None
