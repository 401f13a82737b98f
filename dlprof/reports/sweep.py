"""What the reports on a sweep share: the names of its jobs, and the best of them."""

import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from dlprof import units
from dlprof.records.run import Run
from dlprof.reports import words
from dlprof.reports.console import console, text


def job_title(number: int, jobs: int | None, swept: dict[str, Any]) -> str:
    return f"[{number + 1}/{jobs or '?'}] {words.settings(swept)}".strip()


def announce(title: str, run: Run) -> None:
    """One line as a job ends, and its whole error if it has one."""
    summary, screen = run.summary, console(sys.stderr)
    ending = f"{rate(run)} samples/s" if run.rate else summary["status"]
    with suppress(OSError):
        screen.print(text(f"{title}: {ending}"), soft_wrap=True)
        if summary["error"]:
            screen.print(text(summary["error"], "red"), soft_wrap=True)


def rate(run: Run) -> str:
    return words.rate(run.summary, run.summary["steady"])


def best(runs: list[Run]) -> Run | None:
    """A rate that is not steady competes only where none is."""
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
    """`loader.num_workers` is `num_workers`, unless another key ends alike."""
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
