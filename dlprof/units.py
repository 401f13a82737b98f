"""Formats numbers, times and paths for people. A value that was not measured is a dash."""

import math
import os
from collections.abc import Callable, Iterable

UNKNOWN = "-"


def number(value: float | None) -> str:
    """Format with three significant digits, or more if the whole part is longer."""
    if value is None:
        return UNKNOWN
    if value == 0:
        return "0"
    magnitude = math.floor(math.log10(abs(float(f"{value:.3g}"))))
    return f"{value:,.{max(0, 2 - magnitude)}f}"


def rounded(value: float) -> float:
    """Keep four significant digits, for a number that a program reads."""
    return float(f"{value:.4g}")


def brief(value: float) -> str:
    """Format a mean or a rough count for use in a sentence: 0.9, 2, 37."""
    return f"{value:,.{1 if abs(value) < 9.95 else 0}f}".removesuffix(".0")


def error(value: float) -> str:
    """Format a pixel error in grey levels, where less than a hundredth is negligible."""
    return "under 0.01" if value < 0.01 else f"{value:.2f}" if value < 0.095 else brief(value)


def ratio(value: float, digits: int = 2) -> str:
    return f"{value:.{digits}f}"


def span(ends: Iterable[float], write: Callable[[float], str] = number) -> str:
    return " to ".join(map(write, ends))


def interval(ends: Iterable[float], write: Callable[[float], str] = number) -> str:
    return f"95% interval {span(ends, write)}"


def shape(sides: Iterable[int]) -> str:
    return "x".join(map(str, sides))


def seconds(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    for unit, scale in (("s", 1.0), ("ms", 1e-3)):
        if abs(value) >= 0.9995 * scale:
            return f"{number(value / scale)} {unit}"
    return f"{number(round(value * 1e6, 2))} µs"


def size(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    for unit, scale in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(value) >= scale:
            return f"{number(value / scale)} {unit}"
    return f"{value:.0f} B"


def percent(share: float | None) -> str:
    if share is None:
        return UNKNOWN
    return f"{share:.1%}" if 0 < abs(share) < 0.0995 else f"{share:.0%}"


def count(value: float, noun: str, plural: str | None = None) -> str:
    return f"{brief(value)} {noun if brief(value) == '1' else plural or noun + 's'}"


def setting(value: object) -> str:
    """Format a config value as a user would type it."""
    return "null" if value is None else str(value).lower() if type(value) is bool else str(value)


def times(factor: float) -> str:
    return f"{factor:.{2 if factor < 1.25 else 1 if factor < 9.95 else 0}f}x"


def duration(value: float) -> str:
    """Format a long time that is only roughly known."""
    for unit, scale in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if value >= 2 * scale:
            return f"{value / scale:,.0f} {unit}"
    return f"{value:.0f} s"


def clock(value: float) -> str:
    """Format the seconds since a run's start as H:MM:SS."""
    minutes, whole_seconds = divmod(round(value), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{whole_seconds:02}"


def listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def relative(path: object, folder: str | None = None) -> str:
    """Return `path` relative to `folder` (default: the working directory) if it is inside."""
    return str(path).removeprefix(os.path.join(folder or os.getcwd(), ""))


def short_path(path: str) -> str:
    """Return at most three last parts of `path`, below the working directory or site-packages."""
    parts = relative(path).rpartition("site-packages" + os.sep)[2].split(os.sep)
    return os.sep.join(parts if len(parts) <= 3 else ["...", *parts[-3:]])
