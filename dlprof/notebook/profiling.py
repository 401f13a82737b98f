"""`dlprof.profile(loader)`: measures a loader in the calling process, as it is."""

import functools
import inspect
import io
import json
import os
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

from rich.console import Console

from dlprof.config.checking import check_arguments
from dlprof.config.sections import Measure
from dlprof.device import DeviceChoice
from dlprof.instrument.core.session import Session
from dlprof.instrument.dataloader.internals import persistent_workers_set_aside
from dlprof.instrument.loaders.base import FunctionCalls
from dlprof.instrument.objects.datasets import find_dataset_hook
from dlprof.records import schema
from dlprof.records.run import Run, read_run
from dlprof.records.tables import Tables
from dlprof.records.writer import require_free
from dlprof.reports import contents, render, terminal
from dlprof.supervisor.processes.launch import child_environment, python_module
from dlprof.trial import emulation, loop
from dlprof.wire import shared
from dlprof.wire.side_files import stack_dumps_on_request
from dlprof.workloads.data import Data

Typed = TypeVar("Typed", "Stage", "HotLine", "SlowSample", "Profile")
DISPLAY_WIDTH = 88


class ProfileError(RuntimeError):
    """The loader hung, or its measurement was lost."""


@dataclass(frozen=True)
class Stage:
    name: str
    parents: list[str]
    mean_s: float
    cpu_s: float
    share: float


@dataclass(frozen=True)
class HotLine:
    file: str
    line: int
    function: str
    source: str
    calls: str | None
    share: float


@dataclass(frozen=True)
class SlowSample:
    index: int | str
    file: str | None
    duration_s: float


class PrintsAsReport:
    _run: Run

    def __repr__(self) -> str:
        return self._console().export_text().strip("\n")

    def _repr_html_(self) -> str:
        page = '<pre style="line-height:1.3">{code}</pre>'
        return self._console().export_html(inline_styles=True, code_format=page)

    def _console(self) -> Console:
        screen = Console(file=io.StringIO(), record=True, width=DISPLAY_WIDTH, force_jupyter=False)
        screen.print(terminal.report(contents.run_chapters(self._run)))
        return screen


@dataclass(frozen=True, repr=False)
class Profile(PrintsAsReport):
    """What `profile` measured: the `result` record's main keys, and the probes' measurements.

    It prints as a report.
    """

    samples: int
    batches: int
    samples_per_s: float | None
    samples_per_s_ci95: list[float] | None
    steady: bool
    stop_reason: str
    first_batch_s: float | None
    wait_share: float | None
    peak_memory_bytes: int | None
    stages: list[Stage]
    hot_lines: list[HotLine]
    slow_samples: list[SlowSample]
    _run: Run = field(compare=False)

    @property
    def tables(self) -> Tables:
        """Return all records as tables, as `dlprof.load` does."""
        return Tables([self._run])


def profile(
    loader: Iterable[Any] | Callable[[], Any],
    *,
    step_time: float = 0.0,
    device: str = "cpu",
    out: str | Path | None = None,
    **measure: Any,
) -> Profile:
    """Iterate `loader` until its rate is known, and leave it as it was. It may also be a function
    that takes no arguments and returns a batch.

    `step_time` is seconds of emulated compute per batch, `device` is where batches are moved,
    and `out` is a folder to keep the run in. Other keywords are the `measure` keys of the
    config, such as `max_seconds` or `epochs`. The loader's exceptions propagate unchanged.
    """
    if inspect.isroutine(loader) or isinstance(loader, functools.partial):
        loader = _calls_of(loader, measure)
    if not isinstance(loader, Iterable):
        raise TypeError(
            "profile() needs a DataLoader, another iterable or a function that returns a batch, "
            f"not {type(loader).__name__}"
        )
    check_arguments("measure", Measure, measure)
    check_arguments("workload", Data, {"step_time": step_time})
    check_arguments("device", DeviceChoice, {"kind": device})
    if measure.get("repeats", 1) != 1:
        raise ValueError("repeats need fresh processes: use the dlprof command for those")
    with tempfile.TemporaryDirectory(prefix="dlprof-", ignore_cleanup_errors=True) as scratch:
        directory = Path(out).expanduser().absolute() if out else Path(scratch, "run")
        require_free(directory, "out=")
        _measure_supervised(loader, Path(scratch), directory, Measure(**measure), step_time, device)
        run = read_run(directory)
    if out:
        render.write_run_files(run)
        render.write_summary_files(directory, [run])
    if run.summary["status"] != "ok":
        raise ProfileError(run.summary["error"] or "dlprof's supervisor ended unexpectedly")
    lists = {
        "stages": [_typed(Stage, record) for record in run.select(schema.Stage)],
        "hot_lines": [_typed(HotLine, record) for record in run.select(schema.HotLine)],
        "slow_samples": [_typed(SlowSample, record) for record in run.select(schema.SlowSample)],
    }
    return _typed(Profile, {**run.summary, **lists, "_run": run})


def _calls_of(function: Callable[[], Any], measure: Mapping[str, Any]) -> FunctionCalls:
    inner = function.func if isinstance(function, functools.partial) else function
    if inspect.isgeneratorfunction(inner):
        raise TypeError(f"{inner.__name__} yields its batches: call it, and profile the generator")
    if measure.get("epochs") and not measure.get("max_batches"):
        raise ValueError("a function has no epochs: add max_batches, or leave epochs out")
    name = getattr(inner, "__name__", "")
    return FunctionCalls(name if name.isidentifier() else "the function", "", function)


def _measure_supervised(
    loader: Any, scratch: Path, directory: Path, measure: Measure, step_time: float, kind: str
) -> None:
    """Measure `loader` here, with the supervisor in another process so it never holds our GIL."""
    device = DeviceChoice(kind).open()  # type: ignore[arg-type]
    finish = find_dataset_hook(getattr(loader, "dataset", None), "on_device")
    consume = device.consumer(emulation.emulated_step(device, step_time), finish)
    config = {"measure": asdict(measure), "workload": {"step_time": step_time}}
    spec = {"config": config, "pid": os.getpid(), "directory": str(directory)}
    (scratch / "spec.json").write_text(json.dumps(spec), encoding="utf-8")
    shared.open_board(scratch, create=True)
    session = Session(scratch, measure)
    with subprocess.Popen(
        python_module("dlprof.supervisor.sidecar", scratch),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=child_environment(),
        start_new_session=True,
    ) as sidecar:
        if not (sidecar.stdout and sidecar.stdout.readline()):
            raise ProfileError("dlprof's supervisor did not start; its error is above")
        threading.Thread(
            target=_stop_when_sidecar_exits, args=[sidecar, session], daemon=True
        ).start()
        try:
            with stack_dumps_on_request(scratch), persistent_workers_set_aside(loader):
                session.say_hello()
                loop.measure(session, "loader", lambda: loader, loop.Consumer(consume, device.name))
            session.journal.send({"event": "done"})
        except BaseException as error:
            session.report(error)
            if not (scratch / "interrupted").exists():
                raise
        finally:
            sidecar.wait()


def _stop_when_sidecar_exits(sidecar: "subprocess.Popen[bytes]", session: Session) -> None:
    """Stop the timing loop when the supervisor exits, since nothing else would."""
    sidecar.wait()
    session.board[shared.STOPPED] = session.board[shared.MEMORY_READ] = 1 << 30
    session.board[shared.SAMPLING] = 0


def _typed(kind: type[Typed], record: Mapping[str, Any]) -> Typed:
    return kind(**{each.name: record[each.name] for each in fields(kind)})
