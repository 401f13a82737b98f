"""The verdict and the findings, with which a terminal report ends."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Table

from dlprof.records.run import Run
from dlprof.reports import words
from dlprof.reports.console import labelled, text

SHOWN = 6
STYLES = {"critical": "bold red", "warning": "bold yellow", "info": "bold cyan"}


def diagnosis(run: Run) -> Iterator[RenderableType]:
    for verdict in run.select("verdict"):
        yield text(verdict["message"], "bold green" if verdict["healthy"] else "bold")
    found = run.select("finding")
    rows = Table.grid(padding=(0, 1))
    rows.add_column(no_wrap=True)
    rows.add_column(overflow="fold")
    for number, finding in enumerate(found[:SHOWN], start=1):
        title = text(finding["code"], STYLES[finding["severity"]])
        title.append(text(f"  {words.weight(finding, run)}", "not bold default dim"))
        rows.add_row(f"{number}.", title)
        rows.add_row("", text(finding["message"]))
        rows.add_row("", text("Fix: ", "bold") + text(finding["fix"], "not bold green"))
    if len(found) > SHOWN:
        rows.add_row("", text("Also: " + ", ".join(each["code"] for each in found[SHOWN:])))
    if found:
        yield rows
    if gaps := [("Not checked", text(words.gap(gap), "dim")) for gap in run.select("unchecked")]:
        yield labelled(gaps)
