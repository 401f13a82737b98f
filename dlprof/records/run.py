"""Reads stored runs and sweeps, and works out which command made each."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from types import NoneType
from typing import Any, NoReturn, cast, get_args, get_type_hints

from typing_extensions import Unpack

from dlprof.errors import ConfigError, DataError
from dlprof.records import (
    KIND_NAMES,
    SCHEMA,
    STATS_FILE,
    Json,
    Kind,
    Labels,
    Record,
    by_label,
    name_of,
    schema,
    select,
)
from dlprof.system.text import read_bytes


def _required(kind: Any) -> dict[str, bool]:
    """Return the required keys of a record type, and whether each may be null."""
    hints = get_type_hints(kind)
    return {key: NoneType in get_args(hints[key]) for key in hints if key in kind.__required_keys__}


_REQUIRED = {name: _required(kind) for kind, name in KIND_NAMES.items()}


class _Damaged(dict[str, Any]):
    """A record that lacks a non-nullable key. It is usable until that key is read."""

    place = ""

    def __missing__(self, key: str) -> NoReturn:
        raise ConfigError(
            f"{self.place}: this {self['kind']} record lacks {key}, so the file is damaged. "
            "Restore the line, or remove it."
        )


def fill_missing(record: Json, place: str = "") -> Json:
    """Return `record` with missing measurements as null. `place` is its file and line."""
    required = _REQUIRED.get(record["kind"], {})
    if record["kind"] == "interim":
        record["records"] = [fill_missing(inner, place) for inner in record.get("records", ())]
    if required.keys() <= record.keys():
        return record
    filled = record | {key: None for key in required if required[key] and key not in record}
    if required.keys() <= filled.keys():
        return filled
    damaged = _Damaged(filled)
    damaged.place = place
    return damaged


@dataclass(frozen=True)
class Origin:
    """How a run was made, which decides what its report can show and suggest."""

    # The user's own loop took the batches, so its loaders share their processes and their time.
    is_real_training: bool
    # What the user types before a key of `measure`, or None if those keys cannot be set.
    measure_prefix: str | None
    can_rerun: bool
    has_timeline: bool = True
    made_by: str = ""  # what to call again, where it cannot be rerun


CONFIG = Origin(is_real_training=False, measure_prefix="measure.", can_rerun=True)
WATCH = Origin(is_real_training=True, measure_prefix=None, can_rerun=True)
PROFILE = replace(CONFIG, measure_prefix="", can_rerun=False, made_by="dlprof.profile()")
PROOF = replace(WATCH, can_rerun=False, has_timeline=False, made_by="dlprof prove")
FIX = replace(PROOF, made_by="dlprof fix")
ATTACH = replace(PROOF, made_by="dlprof attach")


def origin_of(header: schema.Header) -> Origin:
    if "fixed" in header:
        return FIX
    if "proved" in header:
        return PROOF
    if "attached" in header:
        return ATTACH
    if "watched" in header:
        return WATCH
    return CONFIG if "dataset" in header["config"] else PROFILE


DETAIL_KINDS = {"window", "batch", "span", "memory", "usage", "process", "interim", "fingerprint"}


@dataclass(frozen=True)
class Run:
    """The records of one Hydra job, and the folder that holds them."""

    directory: Path
    records: list[Record]
    is_outline: bool = False

    @cached_property
    def _kinds(self) -> dict[str, list[Record]]:
        return by_label(self.records, "kind")

    def select(self, kind: type[Kind], **labels: Unpack[Labels]) -> list[Kind]:
        return select(self._kinds.get(name_of(kind), ()), kind, **labels)

    def outline(self) -> "Run":
        """Drop the kinds that grow with a run's length, so that a large sweep fits in memory."""
        return Run(
            self.directory,
            [r for r in self.records if r["kind"] not in DETAIL_KINDS],
            is_outline=True,
        )

    @property
    def header(self) -> schema.Header:
        return cast(schema.Header, self.records[0])

    @property
    def origin(self) -> Origin:
        return origin_of(self.header)

    @property
    def swept(self) -> Json:
        """Return the config values that distinguish this job from the others of its sweep."""
        return dict(self.header.get("swept") or {})

    @property
    def summary(self) -> schema.Summary:
        """Return the last summary, or an `unfinished` one if the run was killed or is going."""
        summaries = self.select(schema.Summary)
        return summaries[-1] if summaries else summary_of(None, "unfinished")

    @property
    def result(self) -> schema.Result | None:
        """Return the headline loader's result, which the summary repeats."""
        if "loader" not in self.summary:
            return None
        return cast(schema.Result, fill_missing({**self.summary, "kind": "result"}))

    @property
    def rate(self) -> float | None:
        """Return samples a second, or None unless the run succeeded."""
        return self.summary["samples_per_s"] if self.summary["status"] == "ok" else None


def summary_of(
    result: schema.Result | None,
    status: schema.Status,
    error: str | None = None,
    config_error: bool = False,
    ended: str | None = None,
) -> schema.Summary:
    ending = {"status": status, "error": error, "config_error": config_error, "ended": ended}
    summary = fill_missing({"kind": "summary", **ending})
    return cast(schema.Summary, {**summary, **(result or {}), "kind": "summary"})


def read_run(directory: Path) -> Run:
    path = directory / STATS_FILE
    lines = [line for line in _text(path).split("\n") if line.strip()]
    records = []
    for number, line in enumerate(lines, start=1):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if isinstance(record, dict) and isinstance(record.get("kind"), str):
            records.append(fill_missing(record, f"{path}, line {number}"))
        elif number < len(lines):  # only the last line can be torn by a kill
            raise ConfigError(f"{path}: line {number} is not a dlprof record; the file is damaged.")
    if not records or records[0]["kind"] != "run":
        raise ConfigError(f"{path} does not start with a run record, so it is not dlprof's.")
    if records[0].get("schema") != SCHEMA:
        raise ConfigError(
            f"{path} has schema {records[0].get('schema')!r}, and this dlprof reads schema "
            f"{SCHEMA}. Upgrade dlprof."
        )
    return Run(directory, cast(list[Record], records))


def _text(path: Path) -> str:
    try:
        data = read_bytes(path)
    except DataError as error:
        raise ConfigError(f"{error}.") from None
    return data.decode(json.detect_encoding(data), errors="replace")


def run_directories(directory: Path) -> list[Path]:
    """Return `directory` itself for a run, or a sweep's job folders in order."""
    if (directory / STATS_FILE).is_file():
        return [directory]
    jobs = [path.parent for path in directory.glob(f"*/{STATS_FILE}") if path.stat().st_size]
    return sorted(jobs, key=lambda job: (len(job.name), job.name))


def read_runs(directory: str | Path) -> list[Run]:
    return [read_run(path) for path in find_runs(directory)]


def find_runs(directory: str | Path) -> list[Path]:
    directory = Path(directory).expanduser()
    found = run_directories(directory.parent if directory.name == STATS_FILE else directory)
    if not found:
        raise ConfigError(
            f"No {STATS_FILE} in {directory} or the folders directly below it. "
            "Give the folder of a run or a sweep, such as outputs/<date>/<time>-<id>."
        )
    return found
