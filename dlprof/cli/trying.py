"""The set-up that `prove` and `fix` share, since both make trial runs of the user's commands."""

import argparse
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from dlprof.cli import flags, protection
from dlprof.cli.main import FAILED, INTERRUPTED, WRONG_CALL
from dlprof.config.options import Config
from dlprof.records import schema
from dlprof.records.run import Run
from dlprof.reports import progress
from dlprof.supervisor.processes import interrupts
from dlprof.supervisor.processes.launch import Launcher
from dlprof.supervisor.provenance import environment
from dlprof.supervisor.run import Supervisor
from dlprof.workloads.paired import Side
from dlprof.workloads.prove.commands import Commands


class CommandSession(NamedTuple):
    commands: Commands
    scratch: Path
    written_in: Path  # where the records are until they are published


@contextmanager
def command_session(
    options: argparse.Namespace,
    directory: Path,
    lines: dict[Side, str],
    config: Config,
    provenance: schema.Provenance,
    fetch: str | None = None,
) -> Iterator[CommandSession]:
    config = config | protection.agree_on(options.protection).as_config()
    is_in_the_way = not options.out or flags.is_in_the_way(directory, list(lines.values()))
    guardian = Launcher()  # starts no process here; it only removes the scratch folder
    with suppress(KeyboardInterrupt), closing(guardian), interrupts.deferred():
        written_in = guardian.scratch / "results" if is_in_the_way else directory
        machine = environment(Path.cwd(), None, None)
        supervisor = Supervisor(written_in, config, machine, progress.MessageDisplay(), provenance)
        commands = Commands(supervisor, lines, fetch, options.budget, guardian.scratch, say)
        yield CommandSession(commands, guardian.scratch, written_in)


def say(line: str) -> None:
    progress.MessageDisplay().relay([line])


def exit_status(run: Run) -> int:
    if run.summary["status"] == "ok":
        return 0
    if run.summary["status"] == "interrupted":
        return INTERRUPTED
    return WRONG_CALL if run.summary["config_error"] else FAILED
