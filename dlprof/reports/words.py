"""Phrases that more than one report uses."""

from typing import Any

from dlprof import units
from dlprof.analysis.interval import half_width
from dlprof.records import Record


def rate(result: Record) -> str:
    """Such as `452 ±2.4%`. A rate that is not steady starts with `~`."""
    value = result.get("samples_per_s")
    width = half_width(value, result.get("samples_per_s_ci95"))
    mark = "~" if value and not result.get("steady") else ""
    return mark + units.number(value) + (f" ±{units.percent(width)}" if width else "")


def setting(value: Any) -> str:
    """A config value as it is typed."""
    return (
        "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    )


def first_line(error: str | None) -> str:
    return (error or "").partition("\n")[0]


def short_type(name: str | None) -> str:
    return (name or "a function").rpartition(".")[2]
