"""Appends records to a new stats.jsonl, as strict JSON."""

import json
import math
from pathlib import Path
from typing import Any

from dlprof.records import STATS_FILE, Record
from dlprof.records.folder import occupied
from dlprof.records.secrets import Secrets

# The kinds that hold a config or a command's arguments.
WITH_ARGUMENTS = ("run", "loader", "recommendation")


class Writer:
    """Writes each record at once, so that a killed run keeps what it measured."""

    def __init__(self, directory: Path, secrets: Secrets | None = None) -> None:
        self.records: list[Record] = []
        self.failure: OSError | None = None
        self._secrets = secrets or Secrets()
        self._unwritten = b""
        directory.mkdir(parents=True, exist_ok=True)
        try:
            self._file = (directory / STATS_FILE).open("xb", buffering=0)
        except FileExistsError:
            raise occupied(directory) from None

    def as_stored(self, record: Record) -> Any:
        """Without its secrets."""
        kind = record["kind"]
        stored = self._strict(self._secrets.out_of(record) if kind in WITH_ARGUMENTS else record)
        stored["kind"] = kind
        return stored

    def write(self, record: Record) -> None:
        """On a full disk the record waits, and is written once there is room."""
        self.records.append(stored := self.as_stored(record))
        self._unwritten += as_line(stored)
        try:
            while self._unwritten:
                self._unwritten = self._unwritten[self._file.write(self._unwritten) :]
            self.failure = None
        except OSError as error:
            self.failure = error

    def close(self) -> None:
        self._file.close()

    def _strict(self, value: Any) -> Any:
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else None
        if isinstance(value, dict):
            return {str(key): self._strict(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._strict(item) for item in value]
        return (
            value
            if value is None or isinstance(value, int)
            else self._secrets.out_of_text(str(value))
        )


def as_line(record: Record) -> bytes:
    return json.dumps(record, allow_nan=False, separators=(",", ":")).encode() + b"\n"
