"""`dlprof watch`: observes a real training run.

This process only runs the command as its child. Another one, the supervisor, does the recording.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from dlprof.cli import flags, nodes
from dlprof.errors import ConfigError
from dlprof.supervisor.processes.launch import (
    child_environment,
    python_module,
    watching_variables,
)
from dlprof.supervisor.processes.stand_in import StandIn
from dlprof.system.code_owners import PACKAGE

USAGE = """dlprof watch [OPTIONS] train.py ARGS...
       dlprof watch [OPTIONS] -m MODULE ARGS...
       dlprof watch [OPTIONS] -- COMMAND...      (torchrun, accelerate, a console script)"""
VALUED_OPTIONS = ("--out", "--skip", "--stop-after", "--fetch")


def main(arguments: list[str]) -> int:
    """Return the command's exit code, which is negative if a signal ended it."""
    options, command = _parse(arguments)
    if nodes.is_one_of_many(command):
        whole, directory = nodes.folders(options.out, command)
    else:
        whole = directory = flags.results_folder(options.out)
    supervisor = _start_supervisor()
    assert supervisor.stdout
    _send(
        supervisor,
        command=command,
        directory=str(directory),
        is_in_the_way=not options.out or flags.is_in_the_way(whole, command),
        whole=str(whole),
        working_directory=os.getcwd(),
        skip=options.skip,
        stop_after_s=options.stop_after,
        fetch=options.fetch,
        is_full=options.full,
        stand_in=os.getpid(),
    )
    ready = json.loads(supervisor.stdout.readline() or "{}")
    if "refusal" in ready:
        raise ConfigError(ready["refusal"])
    variables = watching_variables(ready["scratch"], options.fetch) if ready else {}
    try:
        origin, stand_in = time.perf_counter_ns(), StandIn(command, os.environ | variables)
    except OSError as error:
        supervisor.communicate()
        raise ConfigError(f"Cannot run {command[0]}: {error.strerror}.") from None
    _send(supervisor, pid=stand_in.process.pid, origin=origin)
    code = stand_in.wait()
    _send(supervisor, code=code, was_signalled=stand_in.was_signalled)
    answers = [json.loads(line) for line in stand_in.last_words(supervisor.stdout).splitlines()]
    return 0 if any(answer.get("was_stopped") for answer in answers) else code


def _start_supervisor() -> "subprocess.Popen[bytes]":
    # A standard stream may be closed. Fill its descriptor, so that no pipe takes that number.
    # The command does not inherit the filler, so it still finds the stream closed.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(spare)
    return subprocess.Popen(
        python_module("dlprof.cli.watch_supervisor"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL if sys.__stderr__ is None else None,
        cwd=PACKAGE.parent,  # a module in the script's folder could shadow an import
        env=child_environment(),
        start_new_session=True,
        bufsize=0,
    )


def _send(supervisor: "subprocess.Popen[bytes]", **values: Any) -> None:
    assert supervisor.stdin
    with suppress(OSError):  # the supervisor has failed, and has said so
        supervisor.stdin.write(json.dumps(values).encode() + b"\n")


def _parse(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        prog="dlprof watch",
        usage=USAGE,
        description="Run a training script unchanged, and report on every loader in it.",
        allow_abbrev=False,
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="where the results go")
    parser.add_argument(
        "--skip",
        type=flags.count,
        default=0,
        metavar="N",
        help="leave each loader's first N batches out of its rate",
    )
    parser.add_argument(
        "--stop-after",
        type=flags.duration,
        metavar="TIME",
        help="stop training after this much measured time, such as 60s or 5m",
    )
    parser.add_argument(
        "--fetch", metavar="NAME", help="time this function, if dlprof finds no loader"
    )
    flags.add_full(parser)
    return flags.split_command(parser, arguments, VALUED_OPTIONS)
