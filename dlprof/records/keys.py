"""Holds stored records to the keys that their types declare."""

from types import NoneType
from typing import Any, get_args, get_type_hints

from dlprof.records import KIND_NAMES, Json


def _required(kind: Any) -> dict[str, bool]:
    """Whether each may be null."""
    hints = get_type_hints(kind)
    return {key: NoneType in get_args(hints[key]) for key in hints if key in kind.__required_keys__}


_REQUIRED = {name: _required(kind) for kind, name in KIND_NAMES.items()}


def fill_in(record: Json) -> list[str]:
    """A measurement that is missing becomes null. Returns the missing keys that cannot be."""
    required = _REQUIRED.get(record["kind"], {})
    missing = sorted(required.keys() - record.keys())
    record.update({key: None for key in missing if required[key]})
    lacking = [key for key in missing if not required[key]]
    if record["kind"] == "interim" and not lacking:
        return [key for inner in record["records"] for key in fill_in(inner)]
    return lacking
