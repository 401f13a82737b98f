"""A measured process's connection to its supervisor."""

import itertools
import os
import time
from pathlib import Path
from typing import NoReturn

from dlprof.config.measure import Measure
from dlprof.probes import tracebacks
from dlprof.records import Record, schema
from dlprof.wire import events, shared
from dlprof.wire.journal import Journal

# Long enough for a scan of many large processes; the trial goes on without the reading after it.
MEMORY_PATIENCE_S = 30.0
# A process that is held for this long has lost both its supervisor and its guardian.
HOLD_S = 3600.0


class Session:
    def __init__(self, scratch: Path, measure: Measure, rank: int = 0, ranks: int = 1) -> None:
        self.rank, self.ranks = rank, ranks
        self.scratch = scratch
        self.measure = measure
        self.journal = Journal(scratch)
        self.board = shared.open_board(scratch)
        self.loader_numbers = itertools.count()
        self._readings = 0

    def announce(self, phase: str) -> None:
        """Say which part of start-up is running. Start-up may take long without being a hang."""
        self.journal.send({"event": "phase", "phase": phase})

    def say_hello(self) -> None:
        self.journal.send({"event": "hello", "worker": None, "inherited": None})

    def record(self, record: Record) -> None:
        """Have a record written as it is."""
        self.journal.send({"event": "record", "record": record})

    def report(self, error: BaseException, exits: dict[int, int] | None = None) -> None:
        """`exits` has the exit code of each worker that died."""
        self.journal.send(
            events.Error(
                event="interrupted" if isinstance(error, KeyboardInterrupt) else "error",
                exits={str(pid): code for pid, code in (exits or {}).items()},
                **tracebacks.describe(error),
            )
        )

    def read_memory(self, loader: str, moment: schema.Moment) -> None:
        """Hold still while the supervisor reads the memory. Never call it in a timed span."""
        self._readings += 1
        self.journal.send({"event": "read_memory", "name": loader, "moment": moment})
        deadline = time.monotonic() + MEMORY_PATIENCE_S
        while self.board[shared.MEMORY_READ] < self._readings and time.monotonic() < deadline:
            time.sleep(0.002)

    def hold(self) -> NoReturn:
        """Wait to be killed with the rest of the trial, so that nothing reacts to this end."""
        try:
            self.journal.send({"event": "held"})
            time.sleep(HOLD_S)
        finally:
            os._exit(1)
