"""Multi-view batches, by their shape."""

from collections.abc import Iterator

from dlprof import units
from dlprof.analysis.views import View
from dlprof.records import ratio, schema
from dlprof.reports.blocks import (
    Block,
    Table,
)
from dlprof.reports.section import LoaderSection


def shapes(view: View) -> Iterator[Block]:
    rows = [
        [
            str(shape["views"]),
            units.shape(shape["shape"]),
            str(shape["batches"]),
            units.seconds(shape["make_s"]),
            units.seconds(shape["wait_s"]),
            units.seconds(shape["transfer_s"]),
            units.seconds(ratio(shape["make_s"], shape["images"] / shape["batches"])),
        ]
        for shape in view.select(schema.Shape)
        if not shape["rank"]
    ]
    headers = ["Views", "each", "batches", "make", "wait", "transfer", "make per image"]
    if rows:
        yield Table(headers, rows, left=(0, 1), most=16)


SECTION = LoaderSection("Batch shapes", 35, shapes)
