"""Makes every report of a run or sweep."""

import math
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dlprof.analysis.pairs import MARGIN
from dlprof.config.script import why_not_borrowed
from dlprof.config.what_if import WhatIf
from dlprof.records import TORCH_TRACE_FILE, schema
from dlprof.records.run import Run
from dlprof.reports import (
    contents,
    glance,
    page,
    spreadsheet,
    sweep,
    tensorboard,
    terminal,
    trace,
    tuning,
)
from dlprof.reports.console import console, show, text

HEAD_CHARACTERS = 4096


def write_run_files(run: Run) -> None:
    if not run.origin.has_timeline:
        return
    with saying_if_unwritable():
        tuning.write_experiment(run)
        tensorboard.write_logs(run)
        trace.write_trace(run)


def write_summary_files(directory: Path, runs: list[Run], what_if: WhatIf | None = None) -> None:
    """Those that need all the runs. A sweep's runs may be outlines."""
    with saying_if_unwritable():
        tensorboard.write_hparams([run for run in runs if run.origin.has_timeline])
        if _is_sweep(directory, runs):
            tensorboard.gather(directory, runs)
    with saying_if_unwritable():
        if _is_sweep(directory, runs):
            _require_ours(directory / spreadsheet.FILE, spreadsheet.MARK)
            spreadsheet.write_csv(directory, runs)
    with saying_if_unwritable():
        _require_ours(directory / page.FILE, page.MARK)
        page.write_page(directory, runs, _is_sweep(directory, runs), what_if)


def render(
    directory: Path, runs: list[Run], what_if: WhatIf | None = None, is_full: bool = False
) -> None:
    write_summary_files(directory, runs, what_if)
    screen, is_sweep = console(), _is_sweep(directory, runs)
    is_short = not (is_full or is_sweep) and glance.is_enough_for(runs[0])
    steps = _next_step(directory, runs[0]) if is_short else _next_steps(directory, runs)
    ending = [text(f"{label:<10}", "bold") + text(line, "not bold") for label, line in steps]
    if is_short:
        ending_lines = sum(math.ceil(len(line) / screen.width) for line in ending)
        show(glance.screen(runs[0], screen, glance.LINES - ending_lines - 1))
    elif is_sweep:
        show(terminal.report(contents.of_sweep(runs, sweep.best(runs))))
    else:
        show(terminal.report(contents.of_run(runs[0])))
    screen.print()
    for line in ending:
        screen.print(line, soft_wrap=True)


def _require_ours(path: Path, mark: str) -> None:
    """Any folder with runs in it can be reported on, and it may have such a file of its own."""
    head = ""
    with suppress(FileNotFoundError), path.open(errors="replace") as file:
        head = file.read(HEAD_CHARACTERS)
    if head and mark not in head:
        raise FileExistsError(f"{path} is not dlprof's, so it stays. Move it, and report again")


def _is_sweep(directory: Path, runs: list[Run]) -> bool:
    return [run.directory for run in runs] != [directory]


def _next_step(directory: Path, run: Run) -> Iterator[tuple[str, str]]:
    """The one command that is worth running next, and where the rest of the report is."""
    steps = dict(_next_steps(directory, [run]))
    if command := steps.get("Fix") or steps.get("Tune"):
        yield "Next", command
    yield "More", f"dlprof report --full {typed(directory)}"
    if "Report" in steps:
        yield "Charts", steps["Report"]


def _next_steps(directory: Path, runs: list[Run]) -> Iterator[tuple[str, str]]:
    is_sweep, first, here = _is_sweep(directory, runs), runs[0], typed(directory)
    if (directory / page.FILE).exists():
        yield "Report", typed(directory / page.FILE)
    yield "Results", typed(directory / spreadsheet.FILE) if is_sweep else here
    if is_sweep:
        yield "Details", f"dlprof report {typed((sweep.best(runs) or first).directory)}"
    elif (directory / trace.FILE).exists():
        yield "Timeline", f"open {trace.FILE} from there at https://ui.perfetto.dev"
    if (directory / TORCH_TRACE_FILE).exists():
        yield "Model", f"{TORCH_TRACE_FILE} there has torch.profiler's trace of the last steps"
    if any((directory / tensorboard.FOLDER).glob("*")):
        yield "Charts", f"tensorboard --logdir {typed(directory / tensorboard.FOLDER)}"
    if (directory / tuning.FILE).exists():
        yield "What if", f"dlprof report {here} what_if.cores=64 what_if.ranks=8"
        if any(each["overrides"] for each in first.select(schema.Recommendation)):
            yield "Tuned", f"dlprof --config-dir {here} experiment=tuned"
    elif not is_sweep and _is_worth_tuning(first):
        yield "Tune", f"dlprof rerun {here} workload=tune"
    if not is_sweep and _is_worth_fixing(first):
        yield "Fix", f"dlprof fix {here}"


def _has_room(run: Run) -> bool:
    return any((each["headroom"] or math.inf) > 1 + MARGIN for each in run.select(schema.Verdict))


def _is_worth_fixing(run: Run) -> bool:
    loaders = (each for each in run.select(schema.Loader) if not why_not_borrowed(each))
    is_unfixed = run.origin.can_rerun and not run.header["config"].get("fixes")
    return is_unfixed and _has_room(run) and any(loaders) and run.summary["status"] == "ok"


def _is_worth_tuning(run: Run) -> bool:
    is_data = run.header["config"]["workload"].get("_target_", "").endswith(".Data")
    is_healthy = any(verdict["healthy"] for verdict in run.select(schema.Verdict))
    return is_data and _has_room(run) and not is_healthy and bool(run.select(schema.Prediction))


def typed(path: Path) -> str:
    return shlex.quote(str(path).removeprefix(os.path.join(os.getcwd(), "")))


@contextmanager
def saying_if_unwritable() -> Iterator[None]:
    """The terminal report still matters when the folder is read-only or the disk is full."""
    try:
        yield
    except OSError as error:
        print(f"dlprof: report files were not written: {error}", file=sys.stderr)
