"""`dlprof.load`: stored runs as pandas tables."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import pandas as pd

from dlprof.records import Json
from dlprof.records.run import Run, read_runs


class Tables(Mapping[str, pd.DataFrame]):
    """A table per record kind: `tables["result"]`, or `tables.result`.

    Every row also has `job`, the name of its run's folder, and a column per swept key.
    """

    def __init__(self, runs: list[Run]) -> None:
        rows: dict[str, list[Json]] = {}
        for run in runs:
            labels = {"job": run.directory.name} | run.swept
            for record in run.records:
                row = {key: value for key, value in record.items() if key != "kind"}
                # A swept group such as `loader` must not hide the record's own key.
                own = {f"swept.{k}" if k in row else k: v for k, v in labels.items()}
                rows.setdefault(record["kind"], []).append(own | row)
        self._tables = {kind: pd.DataFrame(table) for kind, table in rows.items()}

    def __getitem__(self, kind: str) -> pd.DataFrame:
        return self._tables[kind]

    def __getattr__(self, kind: str) -> pd.DataFrame:
        if kind.startswith("_"):
            raise AttributeError(kind)
        if kind not in self._tables:
            raise AttributeError(f"No {kind!r} records here. There are: {', '.join(self)}.")
        return self._tables[kind]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tables)

    def __len__(self) -> int:
        return len(self._tables)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{kind}: {len(table)}" for kind, table in self.items())
        return f"Tables({sizes})"


def load(directory: str | Path) -> Tables:
    """Read the run or sweep in `directory`."""
    return Tables(read_runs(directory))
