"""Why a run did not end well."""

from collections.abc import Iterator

from dlprof.records.run import Run
from dlprof.reports import words
from dlprof.reports.blocks import (
    Block,
    Failure,
)
from dlprof.reports.section import SINGLE_RUNS, RunSection


def failure(run: Run) -> Iterator[Block]:
    if run.summary["status"] != "ok":
        headline, _, evidence = (run.summary["error"] or "").partition("\n")
        job = f"{run.directory.name} ({words.settings(run.swept)})" if run.swept else ""
        yield Failure(run.summary["status"], job, headline, evidence)


SECTION = RunSection(
    "Failure", 140, failure, (*SINGLE_RUNS, "fix"), is_conclusion=True, jobs="each"
)
