"""Makes every report of a run or sweep."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dlprof.config.sections import WhatIf
from dlprof.records.run import Run
from dlprof.reports import answer, contents, glance, page, sweep, tensorboard, terminal, trace
from dlprof.reports.console import console, show, text
from dlprof.reports.next_steps import all_steps, best_step

HEAD_CHARACTERS = 4096


def write_run_files(run: Run) -> None:
    if not run.origin.has_timeline:
        return
    with warn_if_unwritable():
        sweep.write_experiment(run)
        tensorboard.write_logs(run)
        trace.write_trace(run)


def write_summary_files(directory: Path, runs: list[Run], what_if: WhatIf | None = None) -> None:
    """Write the files that need all the runs. A sweep's runs may be `Run.outline` copies."""
    logged = [run for run in runs if run.origin.has_timeline]
    with warn_if_unwritable():
        tensorboard.write_hparams(logged)
        if sweep.is_sweep(directory, runs):
            tensorboard.copy_job_logs(directory, logged)
    with warn_if_unwritable():
        if sweep.is_sweep(directory, runs):
            _require_ours(directory / sweep.CSV_FILE, sweep.MARK)
            sweep.write_csv(directory, runs)
    with warn_if_unwritable():
        _require_ours(directory / page.FILE, page.MARK)
        page.write_page(directory, runs, sweep.is_sweep(directory, runs), what_if)


def render(
    directory: Path,
    runs: list[Run],
    what_if: WhatIf | None = None,
    is_full: bool = False,
    is_json: bool = False,
) -> None:
    write_summary_files(directory, runs, what_if)
    if is_json:
        return print(answer.as_json(directory, runs))
    screen, is_sweep = console(), sweep.is_sweep(directory, runs)
    is_short = not (is_full or is_sweep) and glance.fits_one_screen(runs[0])
    steps = best_step(directory, runs[0]) if is_short else all_steps(directory, runs)
    ending = [text(f"{label:<10}", "bold") + text(line, "not bold") for label, line in steps]
    if is_short:
        ending_lines = sum(math.ceil(len(line) / screen.width) for line in ending)
        show(glance.screen(runs[0], screen, glance.LINES - ending_lines - 1))
    elif is_sweep:
        show(terminal.report(contents.sweep_chapters(runs, sweep.best(runs))))
    else:
        show(terminal.report(contents.run_chapters(runs[0])))
    screen.print()
    for line in ending:
        screen.print(line, soft_wrap=True)


def _require_ours(path: Path, mark: str) -> None:
    """Refuse to overwrite a file that lacks `mark`: the user may have one of the same name."""
    head = ""
    with suppress(FileNotFoundError), path.open(errors="replace") as file:
        head = file.read(HEAD_CHARACTERS)
    if head and mark not in head:
        raise FileExistsError(f"{path} is not dlprof's, so it stays. Move it, and report again")


@contextmanager
def warn_if_unwritable() -> Iterator[None]:
    """Warn of an OSError and go on, so that a read-only or full disk still gets a report."""
    try:
        yield
    except OSError as error:
        print(f"dlprof: report files were not written: {error}", file=sys.stderr)
