"""The answer of `dlprof prove`."""

from collections.abc import Iterator

from dlprof.records import schema
from dlprof.records.origin import FIX
from dlprof.records.run import Run
from dlprof.reports.blocks import Block, Lead
from dlprof.reports.section import RunSection


def answer(run: Run) -> Iterator[Block]:
    for proof in () if run.origin is FIX else run.select(schema.Proof):
        is_same = proof["sameness"] in ("identical", "equivalent")
        yield Lead(proof["message"], is_good=is_same and proof["outcome"] == "faster")


SECTION = RunSection("Proof", 185, answer, is_conclusion=True)
