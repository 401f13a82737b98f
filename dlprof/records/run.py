"""Reads stored runs and sweeps."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import cast

from typing_extensions import Unpack

from dlprof.errors import ConfigError
from dlprof.records import (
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
from dlprof.records.keys import filled_in
from dlprof.records.origin import Origin, origin_of

DETAIL = {"window", "batch", "span", "memory", "usage", "process", "interim", "fingerprint"}


@dataclass(frozen=True)
class Run:
    """One Hydra job."""

    directory: Path
    records: list[Record]
    is_outline: bool = False

    @cached_property
    def _kinds(self) -> dict[str, list[Record]]:
        return by_label(self.records, "kind")

    def select(self, kind: type[Kind], **labels: Unpack[Labels]) -> list[Kind]:
        return select(self._kinds.get(name_of(kind), ()), kind, **labels)

    def outline(self) -> "Run":
        """Without the kinds that grow with its length, so that a large sweep fits in memory."""
        return Run(
            self.directory, [r for r in self.records if r["kind"] not in DETAIL], is_outline=True
        )

    @property
    def header(self) -> schema.Header:
        return cast(schema.Header, self.records[0])

    @property
    def origin(self) -> Origin:
        return origin_of(self.header)

    @property
    def swept(self) -> Json:
        """The values that tell this job from the others of its sweep."""
        return dict(self.header.get("swept") or {})

    @property
    def summary(self) -> schema.Summary:
        """The last word on the run. One that was killed, or is still going, is `unfinished`."""
        summaries = self.select(schema.Summary)
        return summaries[-1] if summaries else summary_of(None, "unfinished")

    @property
    def result(self) -> schema.Result | None:
        """The headline loader's, which the summary repeats."""
        if "loader" not in self.summary:
            return None
        return cast(schema.Result, filled_in({**self.summary, "kind": "result"}))

    @property
    def rate(self) -> float | None:
        """Samples a second, of a run that went well."""
        return self.summary["samples_per_s"] if self.summary["status"] == "ok" else None


def summary_of(
    result: schema.Result | None,
    status: schema.Status,
    error: str | None = None,
    config_error: bool = False,
    ended: str | None = None,
) -> schema.Summary:
    ending = {"status": status, "error": error, "config_error": config_error, "ended": ended}
    summary = filled_in({"kind": "summary", **ending})
    return cast(schema.Summary, {**summary, **(result or {}), "kind": "summary"})


def read_run(directory: Path) -> Run:
    path = directory / STATS_FILE
    lines = [line for line in _text(path).split("\n") if line.strip()]
    records = []
    for number, line in enumerate(lines, start=1):
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        if isinstance(record, dict) and isinstance(record.get("kind"), str):
            records.append(filled_in(record, f"{path}, line {number}"))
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
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    return data.decode(json.detect_encoding(data), errors="replace")


def run_directories(directory: Path) -> list[Path]:
    """The folder itself for a run, or the job folders of a sweep in their order."""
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
