"""`dlprof apply FIXES train.py`: runs the command as a child process, with the fixes applied."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from dlprof.cli import flags
from dlprof.errors import ConfigError
from dlprof.fixes import plan
from dlprof.fixes.settings import cores_environment
from dlprof.supervisor.processes.launch import lending_variables, site_variables
from dlprof.supervisor.processes.stand_in import StandIn

USAGE = """dlprof apply [--strict] FIXES train.py ARGS...
       dlprof apply [--strict] FIXES -m MODULE ARGS...
       dlprof apply [--strict] FIXES -- COMMAND...      (torchrun, accelerate, a console script)"""
STRICT = "--strict"
UNREACHED = (
    "dlprof: no fix ran, because the command iterated no DataLoader of this plan on this machine. "
    "If it sets PYTHONPATH, it must add to it. Python started with -I, -E or -S cannot be reached."
)


def main(arguments: list[str]) -> int:
    """Return the command's exit code, which is negative if a signal ended it."""
    parser = argparse.ArgumentParser(
        prog="dlprof apply",
        usage=USAGE,
        description="Train with the fixes that dlprof fix has proven, and without the profiler. "
        "FIXES is its fixes.yaml.",
    )
    parser.add_argument(STRICT, action="store_true", help="fail if a fix is dropped, or none runs")
    is_strict = arguments[:1] == [STRICT]
    arguments = arguments[is_strict:]
    if not arguments or arguments[0].startswith("-") or arguments[0].endswith(".py"):
        parser.parse_known_args(arguments[:1])  # for --help
        parser.error("name the fixes.yaml first, and then the script")
    entries = plan.read(arguments[0])
    options, command = flags.split_command(parser, arguments[1:], ())
    is_strict |= options.strict
    variables = site_variables() | lending_variables() | cores_environment()
    variables |= plan.as_variables(entries)
    variables[plan.STRICT_VARIABLE] = "1" * is_strict
    code, has_reached = _run(command, variables)
    if has_reached or code:
        return code
    print(UNREACHED, file=sys.stderr)
    return int(is_strict)


def _run(command: list[str], variables: dict[str, str]) -> tuple[int, bool]:
    """Run the command. Return its exit code, and whether it reached a loader of the plan."""
    try:
        descriptor, name = tempfile.mkstemp(prefix="dlprof-unreached-")
    except OSError as error:
        raise ConfigError(f"No temporary folder: {error}. Point TMPDIR at one.") from None
    os.close(descriptor)
    environment, mark = os.environ | variables | {plan.UNREACHED_VARIABLE: name}, Path(name)
    try:
        return StandIn(command, environment).wait(), not mark.exists()
    except OSError as error:
        raise ConfigError(f"Cannot run {command[0]}: {error.strerror}.") from None
    finally:
        mark.unlink(missing_ok=True)
