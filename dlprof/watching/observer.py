"""Times the batches that a script fetches. The gap between two fetches is its step."""

import json
import os
import sys
import threading
from collections import deque
from pathlib import Path
from statistics import median
from time import perf_counter_ns
from typing import Any

from torch import distributed

from dlprof.measure import Measure
from dlprof.probes.torch_internals import misfit
from dlprof.trial.describe import describe, pipeline_shape
from dlprof.trial.meter import Identity, Meter
from dlprof.trial.session import Session
from dlprof.watching.naming import NOT_TRAINING
from dlprof.wire import shared
from dlprof.wire.rows import NONE

# A gap is a pause when it is this long, and this many times the usual step.
PAUSE_NS = 250_000_000
PAUSE_FACTOR = 8
# Less will do when another loader ran in it, as for validation.
INTERLUDE_FACTOR = 2
# Shorter gaps are those of batches fetched together, as for gradient accumulation.
BACK_TO_BACK_NS = 200_000
MAX_LOADERS = 64


class Process:
    """This process's link to the watch. A forked child makes its own."""

    _current: "Process | None" = None
    _lock = threading.Lock()

    def __init__(self) -> None:
        self.pid = os.getpid()
        scratch = Path(os.environ["DLPROF_WATCH"], str(self.pid))
        scratch.mkdir()
        shared.open_board(scratch, create=True)
        self.session = Session(scratch, Measure())
        self.session.journal.send("hello", role="main", worker=None)
        self._observers: dict[str, Observer] = {}
        self.last_fetcher: Observer | None = None
        self.streak = 0  # its fetches in a row
        (scratch / "member.draft").write_text(json.dumps(_place()))
        os.replace(scratch / "member.draft", scratch / "member.json")

    @classmethod
    def current(cls) -> "Process":
        with cls._lock:
            if cls._current is None or cls._current.pid != os.getpid():
                cls._current = cls()
            return cls._current

    def observer(self, name: str) -> "Observer":
        if name not in self._observers:
            if len(self._observers) >= MAX_LOADERS:
                raise RuntimeError(f"only {MAX_LOADERS} different loaders are recorded")
            self._observers[name] = Observer(self, name)
        return self._observers[name]


def _place() -> dict[str, int | None]:
    if distributed.is_available() and distributed.is_initialized():
        return {"rank": distributed.get_rank(), "ranks": distributed.get_world_size()}
    rank, ranks = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return {
        "rank": int(rank) if rank.isdigit() else None,
        "ranks": int(ranks) if ranks.isdigit() else None,
    }


def _script() -> dict[str, Any]:
    main = sys.modules["__main__"]
    module = getattr(getattr(main, "__spec__", None), "name", None)
    return {"path": getattr(main, "__file__", None), "module": module, "args": sys.argv[1:]}


class Observer:
    """For one named loader. A batch's row is written when the next is asked for."""

    def __init__(self, process: Process, name: str) -> None:
        self._process, self._name = process, name
        self.meter = Meter(process.session)
        self._board = process.session.board
        self._steps: deque[int] = deque(maxlen=64)
        self._unfinished: tuple[Identity, int, int] | None = None
        self._epoch = self._batches = 0  # an iter() that fetched nothing is no epoch
        self.passes = 0  # tells the open epoch's iterator from earlier ones
        self.is_open = self._had_interlude = False

    def follow(self, loader: Any) -> None:
        self.meter.follow(loader)
        if not self.passes:
            facts = describe(loader, getattr(loader, "dataset", None))
            facts |= {"dataset_build_s": None, "loader_build_s": None, "script": _script()}
            facts |= {"probes": True, "probe_problem": misfit(), "warmup": 0}
            facts["is_training"] &= not NOT_TRAINING.search(self._name)
            facts["counted_by"] = self.meter.counted_by(facts)
            self.meter.send("loader", name=self._name, facts=facts, **pipeline_shape(loader))

    def begin_epoch(self) -> None:
        self.end_epoch(is_complete=False)
        self._epoch += bool(self._batches)
        self._batches, self.passes, self.is_open = 0, self.passes + 1, True
        self.meter.tap.receipts.clear()
        self.meter.send("epoch", epoch=self._epoch, cut=None)

    def asking(self) -> int:
        """The script wants a batch. Returns the moment."""
        if not self.is_open:  # an iterator carries on after a second one came and went
            self.begin_epoch()
            self.meter.send("iterating")
        now, process = perf_counter_ns(), self._process
        other = None if process.last_fetcher is self else process.last_fetcher
        if self._unfinished:
            gap = now - self._unfinished[2]
            if self._is_pause(gap, other):
                self._write_without_step(gap, other._name if other else None)
            else:
                (identity, asked, arrived), self._unfinished = self._unfinished, None
                self.meter.write(identity, asked, arrived, now, NONE, gap)
        process.last_fetcher, process.streak = self, 1 if other else process.streak + 1
        if self._board[shared.STOPPED]:  # --stop-after
            self.end_epoch(is_complete=False)
            raise SystemExit(0)
        return now

    def got(self, batch: Any, asked: int) -> None:
        arrived = perf_counter_ns()
        self._unfinished = self.meter.identify(batch), asked, arrived
        self._batches += 1

    def end_epoch(self, is_complete: bool) -> None:
        if not self.is_open or os.getpid() != self._process.pid:
            return
        self.is_open, unseen, is_cut = False, 0, not is_complete
        if self._unfinished:  # the script left the loop, at a moment that nobody saw
            unseen = perf_counter_ns() - self._unfinished[2]
            self._write_without_step(None, None)
        self.meter.send(
            "epoch_end", is_cut=is_cut, is_stopped=is_cut, paused=unseen, has_more=False
        )

    def _write_without_step(self, pause: int | None, other_loader: str | None) -> None:
        assert self._unfinished is not None
        (identity, asked, arrived), self._unfinished = self._unfinished, None
        self.meter.send("pause", duration=pause, loader_name=other_loader)
        self.meter.write(identity, asked, arrived, arrived, NONE, NONE)

    def _is_pause(self, gap: int, other: "Observer | None") -> bool:
        """Another loader's batches belong to the step if they come in every gap, or cost little."""
        is_interlude = other is not None and (self._process.streak > 1 or not other.is_open)
        is_rare, self._had_interlude = is_interlude and not self._had_interlude, is_interlude
        is_pause = is_rare and not self._steps
        if self._steps and (is_rare or gap > PAUSE_NS):
            is_pause = gap > (INTERLUDE_FACTOR if is_rare else PAUSE_FACTOR) * median(self._steps)
        if gap > BACK_TO_BACK_NS and not is_rare:
            self._steps.append(gap)
        return is_pause
