"""The two commands of a proof, and how fast each was."""

from collections.abc import Iterator

from dlprof.records import schema
from dlprof.records.run import Run
from dlprof.reports import proof
from dlprof.reports.blocks import Block, Facts
from dlprof.reports.section import RunSection


def speed(run: Run) -> Iterator[Block]:
    for found in run.select(schema.Proof):
        yield Facts(proof.commands(run))
        if found["figures"]:
            yield proof.table(found)
        if facts := list(proof.speed_facts(found)):
            yield Facts(facts)


SECTION = RunSection("Speed", 90, speed, is_wide=True)
