"""Makes every report of a run or sweep."""

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dlprof.records.run import Run
from dlprof.reports import sweep, tensorboard, terminal, trace
from dlprof.reports.console import console, show, text


def write_run_files(run: Run) -> None:
    with _saying_if_unwritable():
        tensorboard.write_logs(run)
        trace.write_trace(run)


def render(directory: Path, runs: list[Run], rebuild: bool = False) -> None:
    """Write what needs all the runs, then print. With `rebuild`, each run's own files too."""
    is_sweep = [run.directory for run in runs] != [directory]
    for run in runs if rebuild else ():
        write_run_files(run)
    with _saying_if_unwritable():
        tensorboard.write_hparams(runs)
        if is_sweep:
            sweep.write_csv(directory / "results.csv", runs)
    show(sweep.sweep_report(runs) if is_sweep else terminal.run_report(runs[0]))
    screen = console()
    screen.print()
    for label, line in _next_steps(directory, runs, is_sweep):
        screen.print(text(f"{label:<10}", "bold") + text(line, "not bold"), soft_wrap=True)


def _next_steps(directory: Path, runs: list[Run], is_sweep: bool) -> Iterator[tuple[str, str]]:
    yield "Results", _typed(directory / "results.csv" if is_sweep else directory)
    if is_sweep:
        yield "Details", f"dlprof report {_typed((sweep.best(runs) or runs[0]).directory)}"
    elif (directory / trace.FILE).exists():
        yield "Timeline", f"open {trace.FILE} from there at https://ui.perfetto.dev"
    if (directory / "torch_trace.json.gz").exists():
        yield "Model", "torch_trace.json.gz there has torch.profiler's trace of the last steps"
    if "watched" in runs[0].header and any(
        each["dataset_type"] for each in runs[0].select("loader")
    ):
        yield "Try", f"dlprof rerun {_typed(directory)} -m loader.num_workers=2,4,8"
    yield "Charts", f"tensorboard --logdir {_typed(directory)}"


def _typed(path: Path) -> str:
    return shlex.quote(str(path).removeprefix(os.path.join(os.getcwd(), "")))


@contextmanager
def _saying_if_unwritable() -> Iterator[None]:
    """The terminal report still matters when the folder is read-only or the disk is full."""
    try:
        yield
    except OSError as error:
        print(f"dlprof: report files were not written: {error}", file=sys.stderr)
