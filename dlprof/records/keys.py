"""Holds stored records to the keys that their types declare."""

from types import NoneType
from typing import Any, NoReturn, get_args, get_type_hints

from dlprof.errors import ConfigError
from dlprof.records import KIND_NAMES, Json


def _required(kind: Any) -> dict[str, bool]:
    """Whether each may be null."""
    hints = get_type_hints(kind)
    return {key: NoneType in get_args(hints[key]) for key in hints if key in kind.__required_keys__}


_REQUIRED = {name: _required(kind) for kind, name in KIND_NAMES.items()}


class _Damaged(dict[str, Any]):
    """A record that lacks a key which cannot be null. It is of use until that key is needed."""

    place = ""

    def __missing__(self, key: str) -> NoReturn:
        raise ConfigError(
            f"{self.place}: this {self['kind']} record lacks {key}, so the file is damaged. "
            "Restore the line, or remove it."
        )


def filled_in(record: Json, place: str = "") -> Json:
    """A measurement that is missing becomes null. `place` is the record's file and line."""
    required = _REQUIRED.get(record["kind"], {})
    if record["kind"] == "interim":
        record["records"] = [filled_in(inner, place) for inner in record.get("records", ())]
    if required.keys() <= record.keys():
        return record
    filled = record | {key: None for key in required if required[key] and key not in record}
    if required.keys() <= filled.keys():
        return filled
    damaged = _Damaged(filled)
    damaged.place = place
    return damaged
