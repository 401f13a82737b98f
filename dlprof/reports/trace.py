"""Writes a Perfetto trace: a track per worker and one for the consumer, linked by arrows."""

import gzip
import itertools
import json
from collections.abc import Iterator
from typing import Any

from dlprof.records import Json, schema
from dlprof.records.run import Run
from dlprof.records.writer import atomic_path

TRACE_FILE = "trace.json.gz"
MAX_BATCHES = 20_000
CONSUMER = 0


def write_trace(run: Run) -> None:
    batches = run.select(schema.Batch)[:MAX_BATCHES]
    if batches:
        trace = json.dumps({"displayTimeUnit": "ms", "traceEvents": list(_events(run, batches))})
        with atomic_path(run.directory / TRACE_FILE) as draft:
            draft.write_bytes(gzip.compress(trace.encode(), compresslevel=3))


def _events(run: Run, batches: list[schema.Batch]) -> Iterator[Json]:
    spans = {_identity(span): span for span in run.select(schema.Span)}
    labels = {trial["trial"]: trial["label"] for trial in run.select(schema.Trial)}
    processes: dict[tuple[Any, ...], int] = {}
    tracks: set[tuple[int, int]] = set()
    links = itertools.count(1)
    for batch in batches:
        trial, loader, rank = owner = _identity(batch)[:3]
        if owner not in processes:
            processes[owner] = len(processes) + 1
            name = (
                f"trial {trial} ({labels.get(trial, 'unfinished')}), loader {loader}, rank {rank}"
            )
            yield {
                "ph": "M",
                "name": "process_name",
                "pid": processes[owner],
                "args": {"name": name},
            }
        pid, span = processes[owner], spans.get(_identity(batch))
        details = {"epoch": batch["epoch"], "index": batch["index"], "samples": batch["samples"]}
        start = batch["time_s"]
        parts = {"wait": batch["wait_s"], "transfer": batch["transfer_s"], "step": batch["step_s"]}
        for part, seconds in parts.items():
            if seconds is not None:
                last = _slice(part, pid, CONSUMER, start, seconds, details)
                yield last
                start += seconds
        if span:
            made = _slice(
                f"batch {batch['index']}",
                pid,
                span["worker"] + 1,
                span["time_s"],
                span["duration_s"],
                details,
            )
            link = {"name": "batch", "cat": "batch", "id": next(links), "pid": pid}
            yield made
            yield link | {"ph": "s", "tid": made["tid"], "ts": made["ts"] + made["dur"] / 2}
            yield link | {"ph": "f", "bp": "e", "tid": CONSUMER, "ts": last["ts"] + last["dur"] / 2}
        tracks |= {(pid, CONSUMER), (pid, span["worker"] + 1 if span else CONSUMER)}
    for pid, tid in sorted(tracks):
        name = "consumer" if tid == CONSUMER else f"worker {tid - 1}"
        yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}}


def _identity(record: schema.Batch | schema.Span) -> tuple[int, str, int, int, int]:
    return record["trial"], record["loader"], record["rank"], record["epoch"], record["index"]


def _slice(name: str, pid: int, tid: int, start_s: float, seconds: float, args: Json) -> Json:
    # Rounded inwards, since slices that overlap by a nanosecond would nest.
    start, duration = round(start_s * 1e6 + 0.001, 3), round(max(0.002, seconds * 1e6 - 0.003), 3)
    return {
        "ph": "X",
        "name": name,
        "pid": pid,
        "tid": tid,
        "ts": start,
        "dur": duration,
        "args": args,
    }
