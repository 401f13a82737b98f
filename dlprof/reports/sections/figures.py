"""The headline loader at a glance. The terminal has these under its title."""

from collections.abc import Iterator

from dlprof import units
from dlprof.analysis.loss import loss_of
from dlprof.analysis.views import view_of
from dlprof.records import schema
from dlprof.records.run import Run
from dlprof.reports import words
from dlprof.reports.blocks import (
    Block,
    Figure,
    Figures,
)
from dlprof.reports.section import RunSection


def figures(run: Run) -> Iterator[Block]:
    result = run.result
    if not (result and result["batches"]):
        return
    interval, step_s = result["samples_per_s_ci95"], loss_of(view_of(run, result)).step_s
    bounds = units.interval(interval) if interval else ""
    added = result["memory_increase_bytes"]
    rate = "samples/s before tuning" if run.select(schema.Candidate) else "samples/s"
    yield Figures(
        [
            Figure(
                units.number(result["samples_per_s"]),
                rate,
                bounds if result["steady"] else "not a steady rate",
            ),
            Figure(
                words.lost_share(run) if step_s else units.UNKNOWN,
                "lost to data",
                f"a step takes {units.seconds(step_s)}" if step_s else "there is no step",
            ),
            Figure(
                units.seconds(result["first_batch_s"]),
                "first batch",
                f"iter() takes {units.seconds(result['iter_s'])}",
            ),
            Figure(
                units.size(result["peak_memory_bytes"]),
                "peak memory",
                f"{units.size(added)} for the loader" if added else "",
            ),
        ]
    )


SECTION = RunSection("At a glance", 190, figures, terminal=(), is_conclusion=True)
