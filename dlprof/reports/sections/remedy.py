"""The answer of `dlprof fix`."""

from collections.abc import Iterator

from dlprof.records import schema
from dlprof.records.run import Run
from dlprof.reports.blocks import Block, Code, Facts, Lead
from dlprof.reports.section import RunSection

ADVICE = ("Cause", "Change")


def remedy_answer(run: Run) -> Iterator[Block]:
    for remedy in run.select(schema.Remedy):
        steps = remedy["next_steps"]
        yield Lead(remedy["message"], is_good=remedy["confirmed"] or not steps)
        if advice := [(label, steps[label]) for label in ADVICE if label in steps]:
            yield Facts(advice)
        yield from (Code(line, f"{label}:") for label, line in steps.items() if label not in ADVICE)


SECTION = RunSection("Answer", 184, remedy_answer, ("fix",), is_conclusion=True)
