"""Connects a measured process to its supervisor, and describes exceptions for it."""

import itertools
import os
import time
import traceback
from pathlib import Path
from typing import NoReturn

from dlprof.config.sections import Measure
from dlprof.errors import ConfigError, DataError, first_line
from dlprof.records import Record, schema
from dlprof.system.code_owners import is_plumbing
from dlprof.wire import events, shared
from dlprof.wire.journal import Journal

MAX_CHARACTERS = 20_000


def describe_error(error: BaseException) -> events.Raised:
    # By name, to keep Hydra out of the workers.
    while type(error).__name__ == "InstantiationException" and error.__cause__:
        error = error.__cause__
    if isinstance(error, ConfigError | DataError):
        return {"cause": str(error), "traceback": "", "is_config": isinstance(error, ConfigError)}
    report = traceback.TracebackException.from_exception(error)
    frames = (each for each in report.stack if "/hydra/_internal/" not in each.filename)
    if telling := [each for each in frames if not is_plumbing(each.filename)]:
        report.stack[:] = telling
    if isinstance(error, SystemExit):
        cause = f"sys.exit({error.code!r}) was called"
    else:
        cause = f"{type(error).__name__}: {first_line(error)[:500]}".removesuffix(": ")
    text = "".join(report.format()).rstrip()[-MAX_CHARACTERS:]
    return {"cause": cause, "traceback": text, "is_config": False}


# Long enough for a scan of many large processes; the trial goes on without the reading after it.
MEMORY_PATIENCE_S = 30.0
# A process that is held for this long has lost both its supervisor and its guardian.
HOLD_S = 3600.0


class Session:
    """A measured process's connection to its supervisor."""

    def __init__(self, scratch: Path, measure: Measure, rank: int = 0, ranks: int = 1) -> None:
        self.rank, self.ranks = rank, ranks
        self.scratch = scratch
        self.measure = measure
        self.journal = Journal(scratch)
        self.board = shared.open_board(scratch)
        self.loader_numbers = itertools.count()
        self._readings = 0

    def announce(self, phase: str) -> None:
        """Report which phase of start-up is running, so that a slow start is not called a hang."""
        self.journal.send({"event": "phase", "phase": phase})

    def say_hello(self) -> None:
        self.journal.send({"event": "hello", "worker": None, "inherited": None})

    def record(self, record: Record) -> None:
        """Send a record for the supervisor to write unchanged."""
        self.journal.send({"event": "record", "record": record})

    def report(self, error: BaseException, exits: dict[int, int] | None = None) -> None:
        """Report an error or interrupt. `exits` has the exit code of each worker that died."""
        self.journal.send(
            events.Error(
                event="interrupted" if isinstance(error, KeyboardInterrupt) else "error",
                exits={str(pid): code for pid, code in (exits or {}).items()},
                **describe_error(error),
            )
        )

    def read_memory(self, loader: str, moment: schema.Moment) -> None:
        """Wait while the supervisor reads the memory use. Never call this in a timed span."""
        self._readings += 1
        self.journal.send({"event": "read_memory", "name": loader, "moment": moment})
        deadline = time.monotonic() + MEMORY_PATIENCE_S
        while self.board[shared.MEMORY_READ] < self._readings and time.monotonic() < deadline:
            time.sleep(0.002)

    def hold(self) -> NoReturn:
        """Wait to be killed with the rest of the trial, so that nothing reacts to an exit."""
        try:
            self.journal.send({"event": "held"})
            time.sleep(HOLD_S)
        finally:
            os._exit(1)
