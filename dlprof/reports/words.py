"""Phrases that more than one report uses."""

from dlprof import units
from dlprof.analysis.interval import half_width
from dlprof.records import Record
from dlprof.records.run import Run


def rate(result: Record) -> str:
    """Such as `452 ±2.4%`. A rate that is not steady starts with `~`."""
    value = result.get("samples_per_s")
    width = half_width(value, result.get("samples_per_s_ci95"))
    mark = "~" if value and not result.get("steady") else ""
    return mark + units.number(value) + (f" ±{units.percent(width)}" if width else "")


def first_line(error: str | None) -> str:
    return (error or "").partition("\n")[0]


def short_type(name: str | None) -> str:
    return (name or "a function").rpartition(".")[2]


def weight(finding: Record, run: Run) -> str:
    """Such as `warning, about 2.6x to gain`."""
    parts = [finding["severity"]]
    if (finding["speedup"] or 1) >= 1.05:
        parts.append(f"about {units.times(finding['speedup'])} to gain")
    if finding["loader"] != run.summary.get("loader"):
        parts.append(f"in {finding['loader']}")
    return ", ".join(parts)


def gap(unchecked: Record) -> str:
    codes = f"{' and '.join(unchecked['codes'])}: " * bool(unchecked["codes"])
    return f"{codes}{unchecked['reason']}. To check: {unchecked['fix']}"
