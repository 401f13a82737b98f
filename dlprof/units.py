"""The one way that numbers are written for people. What was not measured is a dash."""

import math

UNKNOWN = "-"


def number(value: float | None) -> str:
    """Three significant digits, but never fewer than the whole part has."""
    if value is None:
        return UNKNOWN
    if value == 0:
        return "0"
    magnitude = math.floor(math.log10(abs(float(f"{value:.3g}"))))
    return f"{value:,.{max(0, 2 - magnitude)}f}"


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


def count(value: int, noun: str, plural: str | None = None) -> str:
    return f"{value:,} {noun if value == 1 else plural or noun + 's'}"
