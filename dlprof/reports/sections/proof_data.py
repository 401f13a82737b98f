"""Whether a proof's two commands got the same batches, and where they did not."""

from collections.abc import Iterator

from dlprof.records import schema
from dlprof.records.run import Run
from dlprof.reports import proof
from dlprof.reports.blocks import Block, Facts
from dlprof.reports.section import RunSection


def data(run: Run) -> Iterator[Block]:
    for found in run.select(schema.Proof):
        yield Facts(list(proof.data_facts(found)))
        yield from proof.example_blocks(run)
        yield Facts([("Note", remark) for remark in found["remarks"]])


SECTION = RunSection("Data", 91, data)
