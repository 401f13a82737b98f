"""`dlprof attach PID`: samples a job that is already running, from outside."""

import argparse
from contextlib import suppress
from pathlib import Path

import psutil

from dlprof import units
from dlprof.cli import flags
from dlprof.errors import ConfigError
from dlprof.records import Record, schema
from dlprof.records.run import Run
from dlprof.reports import progress, render
from dlprof.supervisor.processes import interrupts
from dlprof.supervisor.provenance import environment
from dlprof.supervisor.run import Supervisor
from dlprof.supervisor.trial import Outcome
from dlprof.workloads.attach import observe, spy
from dlprof.workloads.attach.spy import choose_pace


def main(arguments: list[str]) -> int:
    options = _parser().parse_args(arguments)
    directory, remarks = flags.results_folder(options.out), progress.MessageDisplay()
    spy.program()
    records: list[Record] = []
    try:
        job = psutil.Process(options.pid)
        command, pace = job.cmdline(), choose_pace(job, options.seconds)
        remarks.relay([f"Reading process {job.pid} for {units.duration(pace.seconds)}..."])
        with suppress(KeyboardInterrupt), interrupts.deferred():  # what was seen is still reported
            records = observe(job, pace)
    except psutil.NoSuchProcess:
        raise ConfigError(
            f"There is no process {options.pid}. Find the job's with: pgrep -af python"
        ) from None
    except psutil.AccessDenied:
        raise ConfigError(spy.NO_PTRACE_PERMISSION.format(options.pid)) from None
    config = {"workload": {"pid": options.pid, "seconds": pace.seconds}}
    machine, provenance = environment(Path.cwd(), None, None), schema.Provenance(attached=command)
    supervisor = Supervisor(directory, config, machine, remarks, provenance)
    for record in records:
        supervisor.write(record)
    supervisor.finish(Outcome())
    render.render(directory, [Run(directory, supervisor.records)])
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dlprof attach",
        description="Sample a job that is already running, from outside. It is never paused.",
    )
    add = parser.add_argument
    add("pid", metavar="PID", type=flags.count, help="of the training script, or of its launcher")
    add("--out", type=Path, metavar="DIR", help="where the results go")
    add("--seconds", type=_seconds, metavar="N", help="how long to look; by default 20 to 60 s")
    return parser


def _seconds(text: str) -> float:
    return max(1.0, flags.duration(text))
