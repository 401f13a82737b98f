"""A sweep's results.csv."""

import csv
from pathlib import Path
from typing import Any, Final

from dlprof.errors import first_line
from dlprof.records import schema
from dlprof.records.files import drafted
from dlprof.records.run import Run
from dlprof.reports import sweep

CSV_FILE = "results.csv"
MARK = "samples_per_s_ci95_low"  # a column by which the file is known again
RESULT_KEYS: Final = (
    "images_per_s",
    "steady",
    "stop_reason",
    "samples",
    "batches",
    "wait_share",
    "dataset_build_s",
    "iter_s",
    "first_batch_s",
    "peak_pss_bytes",
    "peak_shm_bytes",
    "peak_memory_bytes",
    "memory_increase_bytes",
)


def write_csv(directory: Path, runs: list[Run]) -> None:
    keys, winner = sweep.swept_keys(runs), sweep.best(runs)
    rates = ("samples_per_s", MARK, "samples_per_s_ci95_high")
    headers = ["job", *keys, "status", "best", *rates, *RESULT_KEYS, "error", "sample_data"]
    with (
        drafted(directory / CSV_FILE) as draft,
        draft.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(_cell, headers))
        for run in runs:
            summary, result = run.summary, run.result
            row: list[Any] = [run.directory.name, *(run.swept.get(key, "") for key in keys)]
            row += [summary["status"], run is winner, summary["samples_per_s"]]
            row += summary["samples_per_s_ci95"] or [None, None]
            row += [result[key] if result else None for key in RESULT_KEYS]
            row.append(first_line(summary["error"]))
            row.append(any(loader["sample_data"] for loader in run.select(schema.Loader)))
            writer.writerow(map(_cell, row))


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r\n"))
    return f"'{value}" if is_formula else value
