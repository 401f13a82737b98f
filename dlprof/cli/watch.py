"""`dlprof watch`: observes a real training run."""

import argparse
import functools
import os
import re
import secrets
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from datetime import datetime
from pathlib import Path

from hydra import compose, initialize_config_dir
from omegaconf import DictConfig

from dlprof import recipe
from dlprof.cli.app import CONF
from dlprof.cli.plan import resolved
from dlprof.errors import ConfigError
from dlprof.options import Config
from dlprof.records.folder import require_free
from dlprof.records.run import Run
from dlprof.reports import progress, render
from dlprof.supervisor import interrupts
from dlprof.supervisor.cluster import Cluster
from dlprof.supervisor.code import code_of
from dlprof.supervisor.environment import environment
from dlprof.supervisor.launch import Launcher
from dlprof.supervisor.run import Supervisor
from dlprof.supervisor.trial import Outcome
from dlprof.supervisor.watch import Sampling, Watch

SITE = Path(__file__).parents[1] / "watching" / "site"
USAGE = """dlprof watch [OPTIONS] train.py ARGS...
       dlprof watch [OPTIONS] -m MODULE ARGS...
       dlprof watch [OPTIONS] -- COMMAND...      (torchrun, accelerate, a console script)"""
VALUED_OPTIONS = ("--out", "--skip", "--stop-after", "--fetch")


def main(arguments: list[str]) -> int:
    options, command = _parse(arguments)
    directory = options.out or Path(
        f"outputs/{datetime.now():%Y-%m-%d/%H-%M-%S}-{secrets.token_hex(2)}"
    )
    directory = directory.expanduser().absolute()
    require_free(directory, "--out")
    header = {
        "watched": command,
        "config": (config := _script_config(command)),
        "links": recipe.links_of(_script_defaults()),
        "environment": environment(Path.cwd(), None, None) | {"code": code_of(config, Path.cwd())},
    }
    guardian = Launcher()  # it is given no process, so it only removes the scratch folder
    try:
        origin, process = time.perf_counter_ns(), _start(command, guardian.scratch, options.fetch)
        with _passing_signals_to(process) as signals:
            try:
                supervisor = Supervisor(directory, header, progress.Lines("", None), Cluster())
                sampling = Sampling(options.skip, options.stop_after, options.fetch)
                watch = Watch(
                    process, guardian.scratch, origin, sampling, supervisor.writer_for_trial(0)
                )
                watch.follow()
                status = 0 if watch.was_stopped else _exit_status(process.returncode)
                outcome = watch.finish(_outcome(status, bool(signals)), supervisor.header)
                supervisor.finish(supervisor.end_trial(0, "watch", outcome, repeat=0, overrides=[]))
            except Exception as error:  # such as a full disk; training matters more
                print(
                    f"dlprof: watching has failed, and the command runs on: {error!r}",
                    file=sys.stderr,
                )
                guardian.close()
                return _exit_status(process.wait())
    finally:
        guardian.close()
    run = Run(directory, supervisor.records)
    with redirect_stdout(sys.stderr):  # standard output is the command's
        render.write_run_files(run)
        render.render(directory, [run])
    return status


def _parse(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        prog="dlprof watch",
        usage=USAGE,
        description="Run a training script unchanged, and report on every DataLoader in it.",
        allow_abbrev=False,
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="where the results go")
    parser.add_argument(
        "--skip",
        type=_count,
        default=0,
        metavar="N",
        help="leave each loader's first N batches out of its rate",
    )
    parser.add_argument(
        "--stop-after",
        type=_duration,
        metavar="TIME",
        help="end the command this long after those, such as 60s or 5m",
    )
    parser.add_argument(
        "--fetch", metavar="NAME", help="time this function, in a script that has no DataLoader"
    )
    own = 0
    while (
        own < len(arguments)
        and arguments[own].startswith("-")
        and arguments[own] not in ("--", "-m")
    ):
        own += 2 if arguments[own] in VALUED_OPTIONS else 1
    options, (first, *rest) = parser.parse_args(arguments[:own]), arguments[own:] or [""]
    if not first or (first in ("--", "-m") and not rest):
        parser.error("name a script, a module or a command")
    if first == "--":
        return options, rest
    if first != "-m" and not os.path.exists(first):
        raise ConfigError(
            f"{first} does not exist. For a command, write: dlprof watch -- {shlex.quote(first)}"
        )
    return options, [sys.executable, first, *rest]


def _count(text: str) -> int:
    if not text.isdigit():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 0 or more")
    return int(text)


def _duration(text: str) -> float:
    if not (match := re.fullmatch(r"(\d+\.?\d*) ?(s|m|min|h)?", text.lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 60s, 5m or 1h")
    return float(match[1]) * {"s": 1, "m": 60, "h": 3600}[(match[2] or "s")[0]]


@functools.cache
def _script_defaults() -> DictConfig:
    with initialize_config_dir(str(CONF), version_base="1.3"):
        return compose("config", ["dataset=script"])


def _script_config(command: list[str]) -> Config:
    """As far as the command line shows it. Each `loader` record has the script that really ran."""
    config = resolved(_script_defaults())
    at = next((n for n, word in enumerate(command) if word.endswith(".py")), None)
    if command[:2] == [sys.executable, "-m"]:
        config["dataset"] |= {"module": command[2], "args": command[3:]}
    elif at is not None:
        config["dataset"] |= {"path": command[at], "args": command[at + 1 :]}
    config["dataset"]["directory"] = os.getcwd()
    return config


def _has_terminal() -> bool:
    with suppress(OSError, AttributeError), open("/dev/tty") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return os.name == "nt"


def _start(command: list[str], scratch: Path, fetch: str | None) -> "subprocess.Popen[bytes]":
    """At a terminal the command shares dlprof's process group, and so its keys and its input."""
    path = os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))
    variables = {"PYTHONPATH": path, "DLPROF_WATCH": str(scratch), "DLPROF_FETCH": fetch or ""}
    try:
        return subprocess.Popen(
            command,
            env=os.environ | variables,
            close_fds=False,
            start_new_session=not _has_terminal(),
        )
    except OSError as error:
        raise ConfigError(f"Cannot run {command[0]}: {error.strerror}.") from None


@contextmanager
def _passing_signals_to(process: "subprocess.Popen[bytes]") -> Iterator[list[int]]:
    received: list[int] = []
    shares_keys = _has_terminal()

    def pass_on(number: int, _frame: object) -> None:
        received.append(number)
        if not (shares_keys and number == signal.SIGINT):
            process.send_signal(number)

    # Schedulers warn of pre-emption with the user signals.
    with interrupts.handled_by(pass_on, also=("SIGUSR1", "SIGUSR2")):
        yield received


def _exit_status(code: int) -> int:
    """As a shell gives it."""
    return code if code >= 0 else 128 - code


def _outcome(status: int, was_signalled: bool) -> Outcome:
    if status == 0:
        return Outcome()
    if was_signalled or status == 128 + signal.SIGINT:
        return Outcome("interrupted")
    return Outcome(
        "failed", f"The command exited with status {status}. What was seen until then is kept."
    )
