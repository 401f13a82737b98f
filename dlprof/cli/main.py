"""Runs a verb or the Hydra app, and turns its result or error into an exit status."""

import errno
import os
import sys
from contextlib import nullcontext
from importlib import import_module
from typing import NoReturn

from dlprof import __version__
from dlprof.errors import ConfigError
from dlprof.supervisor.processes import interrupts
from dlprof.supervisor.processes.stand_in import exit_as

FAILED = 1
WRONG_CALL = 2
INTERRUPTED = 130
BROKEN_PIPE = 141

NO_ROOM = "Make room, or choose another disk: hydra.run.dir or hydra.sweep.dir, and TMPDIR."
SHORTAGES = {
    errno.ENOSPC: NO_ROOM,
    errno.EDQUOT: NO_ROOM,
    errno.EMFILE: "Raise the limit with ulimit -n.",
}
VERBS = {
    verb: f"dlprof.cli.{verb}"
    for verb in (
        "watch",
        "fix",
        "apply",
        "prove",
        "report",
        "compare",
        "rerun",
        "cache",
        "live",
        "attach",
    )
}


def main() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a terminal may lack a letter of somebody's path
            stream.reconfigure(errors="replace")
    exit_as(run(sys.argv[1:]))


def run(arguments: list[str]) -> int:
    if arguments == ["--version"]:
        print(f"dlprof {__version__}")
        return 0
    verb = VERBS.get(arguments[0]) if arguments else None
    try:
        # The user's command must inherit the signals that are ignored.
        with (
            nullcontext()
            if verb in (VERBS["watch"], VERBS["apply"])
            else interrupts.as_keyboard_interrupt()
        ):
            return int(import_module(verb or "dlprof.cli.app").main(arguments[bool(verb) :]))
    except ConfigError as error:
        print(f"dlprof: {error}", file=sys.stderr)
        return WRONG_CALL
    except BrokenPipeError:  # as in `dlprof report DIR | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
    except OSError as error:
        if error.errno not in SHORTAGES:
            raise
        place = f" ({error.filename})" if error.filename else ""
        print(f"dlprof: {error.strerror}{place}. {SHORTAGES[error.errno]}", file=sys.stderr)
        return FAILED
    except KeyboardInterrupt:
        print("dlprof: interrupted", file=sys.stderr)
        return INTERRUPTED
