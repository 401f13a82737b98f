"""Appends records to a new stats.jsonl, as strict JSON."""

import json
import math
from pathlib import Path
from typing import Any

from dlprof.errors import ConfigError
from dlprof.records import STATS_FILE, Record


def occupied(directory: Path) -> ConfigError:
    return ConfigError(
        f"{directory} already holds results, which dlprof never overwrites. Choose another "
        "folder with hydra.run.dir (hydra.sweep.dir for a sweep), or move this one."
    )


class Writer:
    """Writes each record at once, so that a killed run keeps what it measured."""

    def __init__(self, directory: Path) -> None:
        self.records: list[Record] = []
        directory.mkdir(parents=True, exist_ok=True)
        try:
            self._file = (directory / STATS_FILE).open("x", encoding="utf-8", buffering=1)
        except FileExistsError:
            raise occupied(directory) from None

    def write(self, record: Record) -> None:
        record = _strict(record)
        self.records.append(record)
        self._file.write(json.dumps(record, allow_nan=False, separators=(",", ":")) + "\n")

    def close(self) -> None:
        self._file.close()


def _strict(value: Any) -> Any:
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, dict):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return value if value is None or isinstance(value, int | str) else str(value)
