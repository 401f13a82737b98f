"""Each whole epoch, of a run that went by epochs."""

from collections.abc import Iterator

from dlprof import units
from dlprof.analysis.views import View
from dlprof.records import highest, schema
from dlprof.reports.blocks import (
    Block,
    Table,
)
from dlprof.reports.section import LoaderSection

BY_EPOCHS = ("epochs", "too_small", "exhausted", "command_ended")


def epochs(view: View) -> Iterator[Block]:
    complete = [each for each in view.select(schema.Epoch) if each["complete"] and not each["rank"]]
    if not complete or view.result["stop_reason"] not in BY_EPOCHS:
        return
    rows = [
        [
            str(epoch["epoch"]),
            f"{epoch['samples']:,}",
            units.seconds(epoch["first_batch_s"]),
            units.seconds(epoch["duration_s"]),
            units.number(epoch["samples_per_s"]),
            units.size(epoch["memory_bytes"]),
            units.size(epoch["machine_used_bytes"]),
        ]
        for epoch in complete
    ]
    first = "Epoch (rank 0)" if view.result["ranks"] > 1 else "Epoch"
    headers = [first, "samples", "first batch", "duration", "samples/s"]
    if ram := highest(epoch["machine_total_bytes"] for epoch in complete):
        headers += ["memory", f"used of {units.size(ram)}"]
    yield Table(headers, [row[: len(headers)] for row in rows], most=24)


SECTION = LoaderSection("Epochs", 85, epochs)
