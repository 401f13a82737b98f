"""Terminal sections about the dataset itself: its overview, and the time of single samples."""

from collections.abc import Iterator

from rich.console import RenderableType

from dlprof import units
from dlprof.analysis.result import PERCENTILES
from dlprof.analysis.views import stage_name
from dlprof.records import Record
from dlprof.records.run import Run
from dlprof.reports import words
from dlprof.reports.console import labelled, shortened, table, text


def overview(run: Run) -> Iterator[RenderableType]:
    for record in run.select("overview"):
        length, sequences = record["length"], record["sequences"]
        size = "unknown" if length is None else units.count(length, "sample")
        rows = [
            ("Dataset", record["repr"] + " (sample data)" * record["sample_data"]),
            ("Length", size + (f" from {units.count(sequences, 'sequence')}" if sequences else "")),
            ("Built in", units.seconds(record["dataset_build_s"])),
            ("A sample", units.size(record["sample_bytes"])),
        ]
        yield labelled(rows + [("Note", text(note, "yellow")) for note in record["notes"]])
        fields = list(map(words.field_row, record["fields"]))
        yield table(["Field", "type", "shape", "bytes"], shortened(fields, 40), left=(0, 1, 2))
        yield _sources(record)


def _sources(record: Record) -> RenderableType:
    if not record["sources"]:
        return text(
            "No image or video files were found; a dlprof_files() method can list them.", "dim"
        )
    rows = [
        [
            units.shape([s["height"], s["width"]]) if s["width"] else units.UNKNOWN,
            s["codec"],
            units.count(s["keyframe_spacing"], "frame") if s["keyframe_spacing"] else units.UNKNOWN,
            s["files"],
        ]
        for s in record["sources"]
    ]
    counted = f"of {record['files_inspected']} seen ({record['files']:,} in all)"
    return table(
        ["Source (HxW)", "codec", "keyframes every", counted], shortened(rows, 12), left=(0, 1)
    )


def latency(runs: dict[str, Run]) -> Iterator[RenderableType]:
    """Runs by their title, side by side."""
    records = {name: record for name, run in runs.items() for record in run.select("latency")}
    if not records:
        return
    statistics = ["mean", "std", *(f"p{percent}" for percent in PERCENTILES)]
    rows = [
        [name, *(units.seconds(r[f"{name}_s"]) for r in records.values())] for name in statistics
    ]
    rows.append(["samples", *(f"{r['samples']:,}" for r in records.values())])
    yield table(["One sample", *records], rows)

    columns = [
        {stage_name(s): s for s in runs[name].select("stage", trial=r["trial"])}
        for name, r in records.items()
    ]
    names = sorted(dict.fromkeys(n for column in columns for n in column), key="other".__eq__)
    if names:
        rows = [[name, *(_stage(column.get(name)) for column in columns)] for name in names]
        for label, key in (
            ("sum of named stages", "stages_s"),
            ("__getitem__, same samples", "staged_sample_s"),
        ):
            rows.append([label, *(units.seconds(r[key]) + " " * 6 for r in records.values())])
        yield table(["Breakdown", *records], rows)

    times = [
        {
            (s["height"], s["width"]): s["mean_s"]
            for s in runs[name].select("source_time", trial=r["trial"])
        }
        for name, r in records.items()
    ]
    if sizes := sorted({size for column in times for size in column}):
        rows = [[units.shape(size), *(units.seconds(t.get(size)) for t in times)] for size in sizes]
        yield table(["One clip, by source (HxW)", *records], rows)


def _stage(stage: Record | None) -> str:
    return f"{units.seconds(stage['mean_s'])} {units.percent(stage['share']):>5}" if stage else ""
