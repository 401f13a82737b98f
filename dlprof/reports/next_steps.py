"""The last lines of a report: where its files are, and what to run next."""

import math
import shlex
from collections.abc import Iterator
from pathlib import Path

from dlprof import units
from dlprof.analysis.pairs import MARGIN
from dlprof.config.script import why_not_borrowed
from dlprof.records import TORCH_TRACE_FILE, schema
from dlprof.records.run import Run
from dlprof.reports import page, sweep, tensorboard, trace


def best_step(directory: Path, run: Run) -> Iterator[tuple[str, str]]:
    """Yield the one command that is worth running next, and where to find the full report."""
    steps = dict(all_steps(directory, [run]))
    if command := steps.get("Fix") or steps.get("Tune"):
        yield "Next", command
    yield "More", f"dlprof report --full {shell_path(directory)}"
    if "Report" in steps:
        yield "Charts", steps["Report"]


def all_steps(directory: Path, runs: list[Run]) -> Iterator[tuple[str, str]]:
    is_sweep, first, here = sweep.is_sweep(directory, runs), runs[0], shell_path(directory)
    if (directory / page.FILE).exists():
        yield "Report", shell_path(directory / page.FILE)
    yield "Results", shell_path(directory / sweep.CSV_FILE) if is_sweep else here
    if is_sweep:
        yield "Details", f"dlprof report {shell_path((sweep.best(runs) or first).directory)}"
    elif (directory / trace.TRACE_FILE).exists():
        yield "Timeline", f"open {trace.TRACE_FILE} from there at https://ui.perfetto.dev"
    if (directory / TORCH_TRACE_FILE).exists():
        yield "Model", f"{TORCH_TRACE_FILE} there has torch.profiler's trace of the last steps"
    if any((directory / tensorboard.FOLDER).glob("*")):
        yield "Charts", f"tensorboard --logdir {shell_path(directory / tensorboard.FOLDER)}"
    if (directory / sweep.TUNED_FILE).exists():
        yield "What if", f"dlprof report {here} what_if.cores=64 what_if.ranks=8"
        if any(each["overrides"] for each in first.select(schema.Recommendation)):
            yield "Tuned", f"dlprof --config-dir {here} experiment=tuned"
    elif not is_sweep and _is_worth_tuning(first):
        yield "Tune", f"dlprof rerun {here} workload=tune"
    if not is_sweep and _is_worth_fixing(first):
        yield "Fix", f"dlprof fix {here}"


def _has_headroom(run: Run) -> bool:
    return any((each["headroom"] or math.inf) > 1 + MARGIN for each in run.select(schema.Verdict))


def _is_worth_fixing(run: Run) -> bool:
    loaders = (each for each in run.select(schema.Loader) if not why_not_borrowed(each))
    is_unfixed = run.origin.can_rerun and not run.header["config"].get("fixes")
    return is_unfixed and _has_headroom(run) and any(loaders) and run.summary["status"] == "ok"


def _is_worth_tuning(run: Run) -> bool:
    is_data = run.header["config"]["workload"].get("_target_", "").endswith(".Data")
    is_healthy = any(verdict["healthy"] for verdict in run.select(schema.Verdict))
    return is_data and _has_headroom(run) and not is_healthy and bool(run.select(schema.Prediction))


def shell_path(path: Path) -> str:
    return shlex.quote(units.relative(path))
