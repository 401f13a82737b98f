"""Names and ranks a sweep's jobs, and writes `results.csv` and `tuned.yaml`."""

import csv
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, Final

from omegaconf import OmegaConf

from dlprof import units
from dlprof.config import recipe
from dlprof.errors import first_line
from dlprof.records import schema
from dlprof.records.run import Run
from dlprof.records.writer import atomic_path
from dlprof.reports import words
from dlprof.reports.console import console, printable, text


def job_title(number: int, jobs: int | None, swept: dict[str, Any]) -> str:
    return f"[{number + 1}/{jobs or '?'}] {words.settings(swept)}".strip()


def announce(title: str, run: Run) -> None:
    """Print one line for a job that has ended, and its whole error if it has one."""
    summary, screen = run.summary, console(sys.stderr)
    ending = f"{rate(run)} samples/s" if run.rate else summary["status"]
    with suppress(OSError):
        screen.print(text(f"{title}: {ending}"), soft_wrap=True)
        if summary["error"]:
            screen.print(text(summary["error"], "red"), soft_wrap=True)


def rate(run: Run) -> str:
    return words.rate(run.summary, run.summary["steady"])


def best(runs: list[Run]) -> Run | None:
    """Return the fastest job. Any steady rate beats one that is not steady."""
    rated = [run for run in runs if run.rate]
    return max(rated, key=lambda run: (run.summary["steady"], run.rate), default=None)


def short_title(run: Run, without: str = "") -> str:
    names = dict(zip(run.swept, short_names(list(run.swept)), strict=True))
    return ",".join(
        f"{names[key]}={units.setting(v)}" for key, v in run.swept.items() if key != without
    )


def swept_keys(runs: list[Run]) -> list[str]:
    return list(dict.fromkeys(key for run in runs for key in run.swept))


def short_names(keys: list[str]) -> list[str]:
    """Shorten `loader.num_workers` to `num_workers`, unless another key ends the same way."""
    endings = Counter(key.rpartition(".")[2] for key in keys)
    return [
        key if endings[end := key.rpartition(".")[2]] > 1 or end[0] == "_" else end for key in keys
    ]


def overlaps(run: Run, winner: Run) -> bool:
    ours, theirs = (each.summary["samples_per_s_ci95"] for each in (run, winner))
    is_alike = run.summary["status"] == "ok" and run.summary["steady"] == winner.summary["steady"]
    return bool(is_alike and ours and theirs and ours[1] >= theirs[0])


def is_sweep(directory: Path, runs: list[Run]) -> bool:
    return [run.directory for run in runs] != [directory]


CSV_FILE = "results.csv"
MARK = "samples_per_s_ci95_low"  # a column that identifies the file as dlprof's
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
    keys, winner = swept_keys(runs), best(runs)
    rates = ("samples_per_s", MARK, "samples_per_s_ci95_high")
    headers = ["job", *keys, "status", "best", *rates, *RESULT_KEYS, "error", "sample_data"]
    with (
        atomic_path(directory / CSV_FILE) as draft,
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
    """Escape control characters, and quote text that a spreadsheet would run as a formula."""
    value = printable(value) if isinstance(value, str) else value
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r\n"))
    return f"'{value}" if is_formula else value


TUNED_FILE = "tuned.yaml"


def write_experiment(run: Run) -> None:
    """Write the recommended config as `tuned.yaml`, and copy it to where Hydra looks.

    The config is complete, so that it does not depend on the config groups' defaults.
    """
    for record in run.select(schema.Recommendation):
        config = run.header["config"]
        step_time = config["workload"]["step_time"]
        if (size := record["changes"].get("loader.batch_size")) and not isinstance(step_time, list):
            step_time *= size / config["loader"]["batch_size"]
        workload = {"_target_": "dlprof.workloads.data.Data", "step_time": step_time}
        tuned = recipe.editable_config(
            config, run.header["links"], record["changes"] | {"workload": workload}
        )
        for key in recipe.withheld_keys(tuned):
            OmegaConf.update(tuned, key, "???")
        content = recipe.as_yaml(tuned, [{f"override /{group}": None} for group in recipe.GROUPS])
        (run.directory / "experiment").mkdir(exist_ok=True)
        for folder in (run.directory, run.directory / "experiment"):
            with atomic_path(folder / TUNED_FILE) as draft:
                draft.write_text(content, encoding="utf-8")
