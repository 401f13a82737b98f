"""Where the whole run's time went, and why its rate is not the steady one."""

from collections.abc import Iterator

from dlprof import units
from dlprof.records import schema
from dlprof.records.run import Run
from dlprof.reports.blocks import Bar, Block, Facts
from dlprof.reports.section import RunSection

# Rates that differ by more than this are given a reason.
APART = 0.03


def wall_time(run: Run) -> Iterator[Block]:
    for whole in run.select(schema.WallTime):
        outside = {
            "start-up": whole["start_up_s"],
            "epoch restarts": whole["restarts_s"],
            "evaluation": whole["evaluation_s"],
            "other pauses": whole["pauses_s"],
        }
        rate, seconds = units.number(whole["samples_per_s"]), units.seconds(whole["total_s"])
        said = f"{rate} samples/s over {seconds}{_against_steady(whole, outside, run)}"
        yield Facts([("Whole run", said)])
        yield Bar(
            {
                "start-up": whole["start_up_s"],
                "waiting for data": whole["waiting_s"],
                "data work in the loop": whole["data_work_s"],
                "the step": whole["step_s"],
            }
            | outside
        )


def _against_steady(whole: schema.WallTime, outside: dict[str, float], run: Run) -> str:
    if not (steady := run.summary["samples_per_s"]):
        return "."
    kind = "a steady" if run.summary["steady"] else "a measured"
    said = f", against {kind} {units.number(steady)}."
    share = sum(outside.values()) / whole["total_s"]
    if share > APART:
        causes = [name for name in outside if outside[name] >= APART / 4 * whole["total_s"]]
        causes.sort(key=lambda name: -outside[name])
        said += f" {units.percent(share)} of the time went to {units.listed(causes)}."
    training = whole["training_samples_per_s"]
    if training and abs(training / steady - 1) > APART:
        said += f" Counting all of its batches, training ran at {units.number(training)}."
    return said


SECTION = RunSection("Where the time went", 145, wall_time, terminal=("full",), is_conclusion=True)
