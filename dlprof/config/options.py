"""Types for config values. Built-in targets annotate their arguments with these, and the
command line checks a config against the annotations before anything starts."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

Config = dict[str, Any]


@dataclass(frozen=True)
class Rule:
    expected: str
    holds: Callable[[Any], bool]


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _is_dotted(value: Any) -> bool:
    parts = value.split(".") if isinstance(value, str) else []
    return len(parts) > 1 and all(part.isidentifier() for part in parts)


def parse_resolution(value: int | str) -> tuple[int, int] | None:
    """Return the height and width, or None for `native`."""
    if value == "native":
        return None
    height, _, width = str(value).lower().partition("x")
    return int(height), int(width or height)


def _is_resolution(value: Any) -> bool:
    return bool(re.fullmatch(r"native|[1-9]\d*([xX][1-9]\d*)?", str(value)))


PATH_KEY = re.compile(r"(root|path|dir|index|file|\.images|annotations|checkpoint)$")
DOTTED_PATH = Rule("a dotted path such as my_module.my_function", _is_dotted)

MOST_WORKERS = 1024  # or threads, or batches ahead. More is a slip that would stop the machine


def whole_number(least: int, most: int) -> Rule:
    expected = f"a whole number from {least} to {most}"
    return Rule(expected, lambda v: type(v) is int and least <= v <= most)


Count = Annotated[int, Rule("a whole number, 0 or more", lambda v: type(v) is int and v >= 0)]
WorkerCount = Annotated[int, whole_number(0, MOST_WORKERS)]
Positive = Annotated[int, Rule("a whole number, 1 or more", lambda v: type(v) is int and v >= 1)]
Seconds = Annotated[float, Rule("seconds, 0 or more", lambda v: _is_number(v) and v >= 0)]
Duration = Annotated[float, Rule("seconds, more than 0", lambda v: _is_number(v) and v > 0)]
Share = Annotated[float, Rule("a share between 0 and 1", lambda v: _is_number(v) and 0 < v < 1)]
Scale = Annotated[float, Rule("a number, 1 or more", lambda v: _is_number(v) and v >= 1)]
DottedPath = Annotated[str, DOTTED_PATH]
PathText = Annotated[
    str,
    Rule("a path (quote one that looks like a number)", lambda v: isinstance(v, str) and v != ""),
]
Resolution = Annotated[
    int | str, Rule("a size such as 224, 376x512 (height x width) or native", _is_resolution)
]
Target = Annotated[
    Any,
    Rule(
        "a mapping with a _target_, such as {_target_:my_module.MyClass}",
        lambda v: isinstance(v, dict) and "_target_" in v,
    ),
]
Callback = DottedPath | Target | None


def _is_view_range(value: Any) -> bool:
    ends = value if isinstance(value, list) and len(value) == 2 else [value, value]
    return all(type(end) is int for end in ends) and 1 <= ends[0] <= ends[1]


ViewRange = Annotated[Any, Rule("a view count such as 4, or a range such as [2,4]", _is_view_range)]


_SIZE = re.compile(r"(\d+\.?\d*|\.\d+) ?(?:([kmgt])i?)?b?", re.IGNORECASE)


def parse_bytes(value: int | float | str) -> int:
    """Return a size in bytes, or 0 if it is not a size. KB and KiB are both 1024 bytes."""
    match = _SIZE.fullmatch(str(value).strip())
    return round(float(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower())) if match else 0


ByteSize = Annotated[
    Any, Rule("a size such as 1048576, 64KB or 1.5GiB", lambda v: parse_bytes(v) > 0)
]


def flattened(config: Config, prefix: str = "") -> Config:
    """Return the config's values by dotted key. Lists stay whole."""
    flat: Config = {}
    for key, value in config.items():
        is_branch = isinstance(value, dict) and value
        flat |= flattened(value, f"{prefix}{key}.") if is_branch else {f"{prefix}{key}": value}
    return flat
