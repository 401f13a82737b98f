"""Writes TensorBoard logs without importing torch."""

import math
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Final

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.plugins.custom_scalar import layout_pb2, metadata
from tensorboard.plugins.hparams.summary_v2 import HParam, Metric, hparams_config_pb, hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto

from dlprof import units
from dlprof.analysis.loads import medians
from dlprof.analysis.times import histogram_of, seconds_in
from dlprof.analysis.views import stage_name
from dlprof.config.options import flattened
from dlprof.errors import first_line
from dlprof.records import Record, by_label, ratio, schema, select
from dlprof.records.histogram import Histogram
from dlprof.records.run import Run
from dlprof.records.writer import atomic_path
from dlprof.reports import sweep, words
from dlprof.reports.console import printable

FOLDER = "tensorboard"
RESULT_KEYS: Final = ("samples_per_s", "wait_share", "first_batch_s", "peak_memory_bytes")
ALWAYS_COMPARED = ("loader.batch_size", "loader.num_workers")
EPOCH_KEYS: Final = (
    "samples_per_s",
    "images_per_s",
    "first_batch_s",
    "duration_s",
    "memory_bytes",
    "machine_used_bytes",
)
USAGE_KEYS: Final = ("memory_bytes", "shm_bytes", "machine_used_bytes")
HISTOGRAM_STEPS = 10
NAME_LENGTH = 100
# The Custom Scalars tab: each category's charts, and the tags that each one draws.
LAYOUT = {
    "Throughput": {"samples/s": r"(?!result/|.*/(epoch|result)/).*/samples_per_s$"},
    "Seconds a batch": {
        "in the consumer": r".*/(wait|transfer|step)_s$",
        "in a worker": r".*/make_s$",
    },
    "Memory": {"bytes": r".*/memory/(memory|shm)_bytes$"},
}

Point = tuple[Any, int, float]  # a summary, its step, and seconds into the run


class LiveLog:
    """Appends scalars to an event file while a run is in progress."""

    def __init__(self, directory: Path) -> None:
        self._file = directory / FOLDER / f"events.out.tfevents.{int(time.time())}.running"

    def add(self, scalars: dict[str, float | None], step: int) -> None:
        self._file.parent.mkdir(exist_ok=True)
        with self._file.open("ab") as file:
            writer, now = RecordWriter(file), time.time()
            if not file.tell():
                writer.write(Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
            for summary, _, _ in (e for item in scalars.items() for e in _scalar(*item, step, 0)):
                writer.write(Event(wall_time=now, step=step, summary=summary).SerializeToString())

    def copy_to(self, directory: Path) -> None:
        if self._file.exists() and self._file.parent != directory / FOLDER:
            (directory / FOLDER).mkdir(parents=True, exist_ok=True)
            shutil.copy(self._file, directory / FOLDER)


def write_logs(run: Run) -> None:
    _write(run, "measurements", _points(run))


def write_hparams(runs: list[Run]) -> None:
    """Log the same keys and types for every run, or the HParams tab would hide some."""
    keys = dict.fromkeys([*(key for run in runs for key in run.swept), *ALWAYS_COMPARED])
    columns = {printable(key): [_setting(run, key) for run in runs] for key in keys}
    for key, values in columns.items():
        if not all(type(value) in (int, float) for value in values):
            columns[key] = [printable(units.setting(value)) for value in values]
    metrics = [Metric(f"result/{key}", display_name=key) for key in RESULT_KEYS]
    table = hparams_config_pb(
        [HParam(key) for key in (*columns, "status")], metrics, time_created_secs=0
    )
    for nth, run in enumerate(runs):
        hparams = {key: values[nth] for key, values in columns.items()}
        hparams["status"] = run.summary["status"]
        name = "/".join(run.directory.absolute().parts[-2:])
        _write(
            run,
            "hparams",
            iter([(table, 0, 0.0), (hparams_pb(hparams, trial_id=printable(name)), 0, 0.0)]),
        )


def copy_job_logs(directory: Path, runs: list[Run]) -> None:
    """Copy each job's logs into the sweep's folder, named by the job's swept values."""
    _remove_gathered(directory / FOLDER)
    for run in runs:
        name = re.sub(r"[^\w=,.+-]+", "_", sweep.short_title(run))[:NAME_LENGTH]
        if not name or (directory / FOLDER / name).exists():
            name = f"{name},job={run.directory.name}".lstrip(",")
        shutil.copytree(run.directory / FOLDER, directory / FOLDER / name)


def _remove_gathered(folder: Path) -> None:
    """Remove only dlprof's event files, since the folder may also hold a training's logs."""
    for name in ("measurements", "hparams"):
        for file in list(folder.glob(f"*/events.out.tfevents.*.{name}")):
            file.unlink()
            with suppress(OSError):
                file.parent.rmdir()


def _setting(run: Run, key: str) -> Any:
    return (flattened(run.header["config"]) | run.swept).get(key)


def _write(run: Run, name: str, points: Iterator[Point]) -> None:
    folder = run.directory / FOLDER
    folder.mkdir(exist_ok=True)
    started = datetime.fromisoformat(run.header["started"]).timestamp()
    path = folder / f"events.out.tfevents.{int(started)}.{name}"
    with atomic_path(path) as draft, draft.open("wb") as file:
        writer = RecordWriter(file)
        writer.write(Event(wall_time=started, file_version="brain.Event:2").SerializeToString())
        for summary, step, time_s in points:
            writer.write(
                Event(wall_time=started + time_s, step=step, summary=summary).SerializeToString()
            )


def _layout() -> Any:
    categories = [
        layout_pb2.Category(
            title=title,
            chart=[
                layout_pb2.Chart(title=name, multiline=layout_pb2.MultilineChartContent(tag=[tags]))
                for name, tags in charts.items()
            ],
        )
        for title, charts in LAYOUT.items()
    ]
    content = make_tensor_proto(layout_pb2.Layout(category=categories).SerializeToString())
    about = metadata.create_summary_metadata()
    return Summary(
        value=[Summary.Value(tag=metadata.CONFIG_SUMMARY_TAG, metadata=about, tensor=content)]
    )


def _findings(run: Run) -> str:
    plain = words.markdown
    lines = [f"**{plain(each['message'])}**" for each in run.select(schema.Verdict)]
    lines += [f"**{plain(each['message'])}**" for each in run.select(schema.Recommendation)]
    lines += [
        f"{nth}. **{each['code']}** ({plain(words.finding_weight(each, run))}): "
        f"{plain(each['message'])}{each['fix'] and ' Fix: '}{plain(each['fix'])}"
        for nth, each in enumerate(run.select(schema.Finding), start=1)
    ]
    if run.summary["error"]:
        lines.append(plain(first_line(run.summary["error"])))
    return "\n\n".join(lines)


def _points(run: Run) -> Iterator[Point]:
    yield _layout(), 0, 0.0
    if findings := _findings(run):
        yield text_pb("findings", findings), 0, 0.0
    for key in RESULT_KEYS:
        yield from _scalar(f"result/{key}", run.summary[key], 0, 0.0)
    for load in medians(run.select(schema.Load)):  # against the size's power of two
        figures = {
            "bytes_per_s": load.bytes_per_s,
            "ready_s": load.ready_s,
            "returned_s": load.returned_s,
        }
        for name, value in figures.items():
            tag = f"load/{load.cache}/{name}/{load.reader}"
            yield from _scalar(tag, value, round(math.log2(load.size_bytes)), 0.0)
    for rung in run.select(schema.Rung):
        yield from _scalar(f"ladder/{rung['name']}", rung["samples_per_s"], 0, 0.0)
    for ceiling in run.select(schema.Ceiling):
        yield from _scalar("result/headroom", ceiling["headroom"], 0, 0.0)
    trials = by_label(run.records, "trial")
    trials.pop(None, None)
    labels = {t["trial"]: t["label"] for t in run.select(schema.Trial)}
    for number, records in trials.items():
        trial = f"{number}_{labels.get(number, 'trial')}/" if len(trials) > 1 else ""
        for loader, own in by_label(records, "loader").items():
            prefix = trial + (loader or "command")
            yield from _window_points(prefix, select(own, schema.Window, rank=0))
            yield from _loader_points(prefix, own)


def _window_points(prefix: str, windows: list[schema.Window]) -> Iterator[Point]:
    """Yield rates and batch times, with the count of batches as TensorBoard's step."""
    windows = sorted(windows, key=lambda window: window["time_s"])
    batches, stride = 0, max(1, len(windows) // HISTOGRAM_STEPS)
    for nth, window in enumerate(windows):
        batches += window["batches"]
        at = batches, window["time_s"]
        if window["phase"] == "body":
            rate = window["samples"] / window["duration_s"]
            yield from _scalar(f"{prefix}/samples_per_s", rate, *at)
        for name, histogram in window["histograms"].items():
            mean_s = ratio(seconds_in(window, name), sum(histogram["counts"]))
            yield from _scalar(f"{prefix}/{name}_s", mean_s, *at)
            if nth % stride == 0:
                merged = histogram_of(windows[nth : nth + stride], name)
                yield _histogram(f"{prefix}/histograms/{name}_s", merged), *at


def _loader_points(prefix: str, records: list[Record]) -> Iterator[Point]:
    """Yield a loader's other scalars. Epochs are plotted by number, and memory by seconds."""
    for epoch in select(records, schema.Epoch, rank=0):
        for key in EPOCH_KEYS if epoch["complete"] else ():
            yield from _scalar(f"{prefix}/epoch/{key}", epoch[key], epoch["epoch"], epoch["time_s"])
    readings = select(records, schema.Usage)
    for usage in (each for each in readings if each["node"] == readings[0]["node"]):
        at = round(usage["time_s"]), usage["time_s"]
        for size in USAGE_KEYS:
            yield from _scalar(f"{prefix}/memory/{size}", usage[size], *at)
    for result in select(records, schema.Result):
        for figure in RESULT_KEYS:
            yield from _scalar(f"{prefix}/result/{figure}", result[figure], 0, 0.0)
        yield from _scalar(f"{prefix}/result/images_per_s", result["images_per_s"], 0, 0.0)
    for stage in select(records, schema.Stage):
        yield from _scalar(f"{prefix}/stage_share/{stage_name(stage)}", stage["share"], 0, 0.0)


def _scalar(tag: str, value: float | None, step: int, time_s: float) -> Iterator[Point]:
    if value is not None:
        yield Summary(value=[Summary.Value(tag=printable(tag), simple_value=value)]), step, time_s


def _histogram(tag: str, histogram: Histogram) -> Any:
    buckets = histogram.buckets()
    # A bucket reaches back to the limit before it, so each gets an empty one as its left edge.
    limits = [seconds * edge for seconds, _ in buckets for edge in (0.991, 1.009)]
    proto = HistogramProto(
        min=limits[0],
        max=limits[-1],
        num=histogram.count,
        sum=sum(seconds * count for seconds, count in buckets),
        sum_squares=sum(seconds**2 * count for seconds, count in buckets),
        bucket_limit=limits,
        bucket=[each for _, count in buckets for each in (0, count)],
    )
    return Summary(value=[Summary.Value(tag=printable(tag), histo=proto)])
