"""The size of a batch, and what it costs to get it from its worker."""

from collections.abc import Iterator

from dlprof import units
from dlprof.analysis.views import View
from dlprof.records import schema
from dlprof.reports.blocks import (
    Block,
    Facts,
)
from dlprof.reports.section import LoaderSection


def handover(view: View) -> Iterator[Block]:
    record = view.one(schema.Handover)
    if not record or record["batch_bytes"] is None or record["batch_storages"] is None:
        return
    storages = units.count(round(record["batch_storages"]), "tensor storage")
    rows = [("Batch", f"{units.size(record['batch_bytes'])} in {storages}")]
    costs = {
        "sending": record["send_s"],
        "receiving": record["receive_s"],
        "pinning": record["pin_s"],
    }
    if paid := [f"{name} {units.seconds(seconds)}" for name, seconds in costs.items() if seconds]:
        rows.append(("Hand-over", ", ".join(paid) + " a batch"))
    if view.workers and record["queue_depth"] is not None:
        rows.append(
            ("Queue", f"{units.count(record['queue_depth'], 'batch', 'batches')} ready on average")
        )
    yield Facts(rows)


SECTION = LoaderSection("Hand-over", 70, handover)
