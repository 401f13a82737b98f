"""Times the batches that a script fetches. The gap between two fetches is its step."""

import json
import os
import sys
import threading
from collections import deque
from pathlib import Path
from time import perf_counter_ns
from typing import Any

from torch import distributed

from dlprof.capture.describe import describe, pipeline_shape
from dlprof.capture.meter import Identity, Meter
from dlprof.capture.session import Session
from dlprof.config.measure import Measure
from dlprof.probes import guard
from dlprof.probes.torch_internals import why_untapped
from dlprof.records import schema
from dlprof.watching import naming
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

OWN_ITER = (
    "{} has an __iter__ of its own, which dlprof leaves as it is. The figures are those of the "
    "DataLoader inside it, so what that method does to a batch counts as part of the step."
)
SHARED_ITERATOR = (
    "Several threads fetched from this loader at once. Its samples are counted, but its waits and "
    "steps overlap, so its rate reads too low."
)


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.thread = threading.current_thread()
        self.last_fetcher: Observer | None = None
        self.streak = 0  # its fetches in a row


class Process:
    """This process's link to the watch. A forked child makes its own."""

    _current: "Process | None" = None
    # For the journal and all observers. None of the user's code is called while it is held.
    lock = threading.RLock()

    def __init__(self) -> None:
        self.pid = os.getpid()
        scratch = Path(os.environ["DLPROF_WATCH"], str(self.pid))
        scratch.mkdir()
        shared.open_board(scratch, create=True)
        self.session = Session(scratch, Measure())
        self.session.say_hello()
        guard.report_to(scratch)
        self._observers: dict[str, Observer] = {}
        self.this_thread = _ThisThread()
        (scratch / "member.draft").write_text(json.dumps(_place()))
        os.replace(scratch / "member.draft", scratch / "member.json")

    @classmethod
    def current(cls) -> "Process":
        with cls.lock:
            cls._current = cls._current or cls()
            return cls._current

    @classmethod
    def forget(cls) -> None:
        cls._current, cls.lock = None, threading.RLock()

    def begin_epoch(self, name: str, loader: Any, earlier: "Epoch | None" = None) -> "Epoch":
        """`earlier` is the epoch of an iterator that is about to start again."""
        with self.lock:
            observer = earlier.observer if earlier else self._free_observer(name)
            observer.thread, observer.is_starting = threading.current_thread(), True
        try:
            observer.follow(loader)
            with self.lock:
                observer.begin_epoch()
                return Epoch(observer, earlier.identity if earlier else object())
        finally:
            observer.is_starting = False

    def _free_observer(self, name: str) -> "Observer":
        """Threads that iterate at the same time each have their own, as if of another loader."""
        nth, label = 1, name
        while label in self._observers and self._observers[label].is_taken:
            nth += 1
            label = f"{name} (thread {nth})"
        if label not in self._observers:
            if len(self._observers) >= MAX_LOADERS:
                raise RuntimeError(f"only {MAX_LOADERS} different loaders are recorded")
            self._observers[label] = Observer(self, label)
        return self._observers[label]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Process.forget)


def _place() -> dict[str, int | None]:
    if distributed.is_available() and distributed.is_initialized():
        return {"rank": distributed.get_rank(), "ranks": distributed.get_world_size()}
    rank, ranks = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return {
        "rank": int(rank) if rank.isdigit() else None,
        "ranks": int(ranks) if ranks.isdigit() else None,
    }


def _script() -> schema.Script:
    main = sys.modules["__main__"]
    module = getattr(getattr(main, "__spec__", None), "name", None)
    return {"path": getattr(main, "__file__", None), "module": module, "args": sys.argv[1:]}


class Epoch:
    """What the hooks call, for one iterator. It takes the lock that keeps threads apart."""

    def __init__(self, observer: "Observer", identity: object) -> None:
        self.observer = observer
        self.identity = observer.fetching_from = identity  # stands for the iterator
        self._is_over = False

    def begun(self) -> None:
        with Process.lock:
            self.observer.begun()

    def asking(self) -> int | None:
        """The moment, unless the iterator has run out. For --stop-after, it ends the script."""
        if self._is_over:
            return None
        with Process.lock:
            asked = self.observer.asking(self.identity)
            if self.observer.board[shared.STOPPED]:
                self.observer.end_epoch(is_complete=False)
                raise SystemExit(0)
        return asked

    def got(self, batch: Any, asked: int) -> None:
        arrived, identity = perf_counter_ns(), self.observer.meter.identify(batch)
        with Process.lock:
            self.observer.got(identity, asked, arrived)

    def ran_out(self) -> None:
        if not self._is_over:
            self._is_over = True
            with Process.lock:
                self.observer.end_epoch(is_complete=True)

    def dropped(self) -> None:
        """The script has let go of the iterator. In a forked child, that is only a copy."""
        with Process.lock:
            if self.observer.is_fetching_from(self.identity):
                self.observer.end_epoch(is_complete=False)


class Observer:
    """For one named loader. A batch's row is written when the next is asked for."""

    def __init__(self, process: Process, name: str) -> None:
        self._process, self._name = process, name
        self.meter = Meter(process.session)
        self.board = process.session.board
        self._steps: deque[int] = deque(maxlen=64)
        self._unfinished: tuple[Identity, int, int] | None = None
        self._epoch = self._batches = 0  # an iter() that fetched nothing is no epoch
        self.fetching_from: object = None  # tells the open epoch's iterator from earlier ones
        self.thread = threading.current_thread()  # that used it last
        self.is_open = self.is_starting = self._had_interlude = False
        self._is_announced = self._is_shared = False

    @property
    def is_taken(self) -> bool:
        is_anothers = self.thread is not threading.current_thread() and self.thread.is_alive()
        return is_anothers and (self.is_open or self.is_starting)

    def is_fetching_from(self, iterator: object) -> bool:
        is_ours = self._process.pid == os.getpid()
        return is_ours and self.fetching_from is iterator and not self.is_starting

    def follow(self, loader: Any) -> None:
        self.meter.follow(loader)
        if self._is_announced:
            return
        description = describe(loader, getattr(loader, "dataset", None), is_watched=True)
        problem = why_untapped(loader)
        facts: schema.LoaderFacts = {
            **description,
            "dataset_build_s": None,
            "loader_build_s": None,
            "script": _script(),
            "probes": True,
            "probe_problem": problem,
            "warmup": 0,
            "counted_by": self.meter.counted_by(description, is_tapped=not problem),
        }
        if naming.NOT_TRAINING.search(self._name):
            facts["is_training"] = False
        if own := naming.users_iter(loader):
            facts["notes"] = [*facts["notes"], OWN_ITER.format(own.__name__)]
        shape = pipeline_shape(loader)
        with Process.lock:
            self.meter.send({"event": "loader", "name": self._name, "facts": facts, **shape})
        self._is_announced = True

    def begin_epoch(self) -> None:
        self.end_epoch(is_complete=False)
        self._epoch += bool(self._batches)
        self._batches, self.is_open = 0, True
        self.meter.tap.receipts.clear()
        self.meter.send({"event": "epoch", "epoch": self._epoch, "cut": None})

    def begun(self) -> None:
        if self.is_open:
            self.meter.send({"event": "iterating"})

    def asking(self, iterator: object) -> int:
        """The script wants a batch. Returns the moment."""
        if not self.is_open:  # an iterator carries on after a second one came and went
            self.begin_epoch()
            self.begun()
        now, mine = perf_counter_ns(), self._process.this_thread
        self.fetching_from, self.thread = iterator, mine.thread
        other = None if mine.last_fetcher is self else mine.last_fetcher
        if self._unfinished:
            gap = now - self._unfinished[2]
            if self._is_pause(gap, other):
                self._write_without_step(gap, other._name if other else None)
            else:
                (identity, asked, arrived), self._unfinished = self._unfinished, None
                self.meter.write(identity, asked, arrived, now, NONE, gap)
        mine.last_fetcher, mine.streak = self, 1 if other else mine.streak + 1
        return now

    def got(self, identity: Identity, asked: int, arrived: int) -> None:
        if self._unfinished or not self.is_open:  # another thread got one, or ran out, meanwhile
            self._make_room()
        self._unfinished = identity, asked, arrived
        self._batches += 1

    def end_epoch(self, is_complete: bool) -> None:
        if not self.is_open:
            return
        self.is_open, unseen, is_cut = False, 0, not is_complete
        if self._unfinished:  # the script left the loop, at a moment that nobody saw
            unseen = perf_counter_ns() - self._unfinished[2]
            self._write_without_step(None, None)
        self.meter.send(
            {
                "event": "epoch_end",
                "is_cut": is_cut,
                "is_stopped": is_cut,
                "paused": unseen,
                "has_more": False,
            }
        )

    def _make_room(self) -> None:
        if self._unfinished:
            self._write_without_step(None, None)
        if not self.is_open:
            self.begin_epoch()
            self.begun()
        if not self._is_shared:
            self._is_shared = True
            self.meter.send(
                {"event": "note", "code": "shared_iterator", "message": SHARED_ITERATOR}
            )

    def _write_without_step(self, pause: int | None, other_loader: str | None) -> None:
        assert self._unfinished is not None
        (identity, asked, arrived), self._unfinished = self._unfinished, None
        self.meter.send({"event": "pause", "duration": pause, "loader_name": other_loader})
        self.meter.write(identity, asked, arrived, arrived, NONE, NONE)

    def _is_pause(self, gap: int, other: "Observer | None") -> bool:
        """Another loader's batches belong to the step if they come in every gap, or cost little."""
        mine = self._process.this_thread
        is_interlude = other is not None and (mine.streak > 1 or not other.is_open)
        is_rare, self._had_interlude = is_interlude and not self._had_interlude, is_interlude
        is_pause = is_rare and not self._steps
        if self._steps and (is_rare or gap > PAUSE_NS):
            usual = sorted(self._steps)[len(self._steps) // 2]
            is_pause = gap > (INTERLUDE_FACTOR if is_rare else PAUSE_FACTOR) * usual
        if gap > BACK_TO_BACK_NS and not is_rare:
            self._steps.append(gap)
        return is_pause
