"""A sweep's winner."""

from collections.abc import Iterator

from dlprof import units
from dlprof.records.run import Run
from dlprof.reports import sweep, words
from dlprof.reports.blocks import (
    Block,
    Lead,
)
from dlprof.reports.section import SweepSection


def best_job(runs: list[Run]) -> Iterator[Block]:
    if winner := sweep.best(runs):
        which = words.settings(winner.swept) or f"job {winner.directory.name}"
        jobs = units.count(len(runs), "job")
        yield Lead(f"The best of {jobs} is {which}, at {sweep.rate(winner)} samples/s.")


SECTION = SweepSection("The best job", 50, best_job)
