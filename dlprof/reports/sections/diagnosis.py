"""The verdict, the findings, and what went unchecked."""

from collections.abc import Iterator

from dlprof.analysis.diagnosis.case import place
from dlprof.records import schema
from dlprof.records.run import Run
from dlprof.reports import words
from dlprof.reports.blocks import (
    Block,
    Facts,
    Finding,
    Findings,
    Lead,
    Span,
)
from dlprof.reports.section import EVERYWHERE, RunSection


def diagnosis(run: Run) -> Iterator[Block]:
    for verdict in run.select(schema.Verdict):
        yield Lead(verdict["message"], is_good=verdict["healthy"])
    found = [
        Finding(
            each["code"],
            each["severity"],
            words.weight(each, run),
            each["message"],
            each["fix"],
            _path(each),
        )
        for each in run.select(schema.Finding)
    ]
    if found:
        yield Findings(found)
    if gaps := run.select(schema.Unchecked):
        yield Facts([("Not checked", Span(_gap(each), "soft")) for each in gaps])


def _path(finding: schema.Finding) -> list[str]:
    return [f"{place(frame)}: {frame['source']}" for frame in finding.get("path", ())]


def _gap(unchecked: schema.Unchecked) -> str:
    codes = f"{', '.join(unchecked['codes'])}: " if unchecked["codes"] else ""
    remedy = f" To check: {unchecked['fix']}" if unchecked["fix"] else ""
    return f"{codes}{unchecked['reason']}.{remedy}"


SECTION = RunSection("Diagnosis", 150, diagnosis, terminal=EVERYWHERE, is_conclusion=True)
