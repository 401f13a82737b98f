"""`dlprof apply FIXES train.py`. This process becomes the command, so nothing stands between."""

import argparse
import os
import signal

from dlprof.cli import flags
from dlprof.errors import ConfigError
from dlprof.fixes import plan
from dlprof.fixes.worker_affinity import starting_cores
from dlprof.supervisor.processes.launch import site_variables

USAGE = """dlprof apply FIXES train.py ARGS...
       dlprof apply FIXES -m MODULE ARGS...
       dlprof apply FIXES -- COMMAND...      (torchrun, accelerate, a console script)"""
IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="dlprof apply",
        usage=USAGE,
        description="Train with the fixes that dlprof fix has proven, and without the profiler. "
        "FIXES is its fixes.yaml.",
    )
    if not arguments or arguments[0].startswith("-") or arguments[0].endswith(".py"):
        parser.parse_known_args(arguments[:1])  # for --help
        parser.error("name the fixes.yaml first, and then the script")
    entries = plan.read(arguments[0])
    _, command = flags.with_command(parser, arguments[1:], ())
    variables = site_variables() | starting_cores() | plan.as_variables(entries)
    for number in IGNORED_BY_PYTHON:
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, os.environ | variables)
    except OSError as error:
        raise ConfigError(f"Cannot run {command[0]}: {error.strerror}.") from None
