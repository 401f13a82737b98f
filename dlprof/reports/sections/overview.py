"""The result of `workload=overview`."""

from collections.abc import Iterator

from dlprof import units
from dlprof.records import schema
from dlprof.records.run import Run
from dlprof.reports.blocks import (
    Block,
    Cell,
    Facts,
    Sentence,
    Span,
    Table,
)
from dlprof.reports.section import EVERYWHERE, RunSection


def overview(run: Run) -> Iterator[Block]:
    for record in run.select(schema.Overview):
        length, sequences = record["length"], record["sequences"]
        size = "unknown" if length is None else units.count(length, "sample")
        rows: list[tuple[str, Cell]] = [
            ("Dataset", record["repr"] + (" (sample data)" if record["sample_data"] else "")),
            ("Length", size + (f" from {units.count(sequences, 'sequence')}" if sequences else "")),
            ("Built in", units.seconds(record["dataset_build_s"])),
            ("A sample", units.size(record["sample_bytes"])),
        ]
        yield Facts([*rows, *(("Note", Span(note, "caution")) for note in record["notes"])])
        fields = list(map(_field, record["fields"]))
        yield Table(["Field", "type", "shape", "bytes"], fields, left=(0, 1, 2), most=40)
        yield _sources(record)


def _field(field: schema.Field) -> list[str]:
    shape = units.shape(field["shape"] or ())
    return [field["path"], field["dtype"] or field["type"], shape, units.size(field["bytes"])]


def _sources(record: schema.Overview) -> Block:
    if not record["sources"]:
        missing = "No local image or video files were found; a dlprof_files() method can list them."
        return Sentence(missing, "soft")
    counted = f"of {record['files_inspected']} seen ({record['files']:,} in all)"
    headers = ["Source (HxW)", "codec", "keyframes every", counted]
    return Table(headers, list(map(_source, record["sources"])), left=(0, 1), most=12)


def _source(source: schema.Source) -> list[str]:
    height, width, spacing = source["height"], source["width"], source["keyframe_spacing"]
    return [
        units.shape([height, width]) if height and width else units.UNKNOWN,
        source["codec"],
        units.count(spacing, "frame") if spacing else units.UNKNOWN,
        str(source["files"]),
    ]


SECTION = RunSection("The dataset", 10, overview, terminal=EVERYWHERE, jobs="each")
