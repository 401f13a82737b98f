"""A watched process's link to its supervisor, and the observers of its loaders."""

import atexit
import json
import os
import sys
import threading
from pathlib import Path
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any, NoReturn

from torch import distributed

from dlprof.config.sections import Measure
from dlprof.config.trackers import TRIAL_VARIABLE
from dlprof.instrument.core import guard, ownership
from dlprof.instrument.core.session import Session
from dlprof.instrument.script import recording
from dlprof.instrument.script.naming import LoaderNames
from dlprof.instrument.script.observer import Observer, ObserverContext
from dlprof.wire import questions, shared

if TYPE_CHECKING:
    from dlprof.instrument.script.recording.recorder import EpochRecorder, Recorder

MAX_LOADERS = 64


class WatchedProcess:
    """Holds this process's session, observers and recorder. A forked child makes its own."""

    _current: "WatchedProcess | None" = None
    # For the journal and all observers. None of the user's code is called while it is held.
    lock = threading.RLock()

    def __init__(self) -> None:
        self.pid = os.getpid()
        scratch = Path(os.environ["DLPROF_WATCH"], str(self.pid))
        scratch.mkdir()
        self._is_a_trial = os.environ.get(TRIAL_VARIABLE) == os.environ["DLPROF_WATCH"]
        shared.open_board(scratch, create=True)
        session = Session(scratch, Measure())
        session.say_hello()
        guard.report_to(scratch)
        self._shared = ObserverContext(session)
        self.names = LoaderNames()
        self._observers: dict[str, Observer] = {}
        place = _rank_and_world_size()
        self._recorder = _recorder(place["rank"])
        (scratch / "member.draft").write_text(json.dumps(place | _how_it_started()))
        os.replace(scratch / "member.draft", scratch / "member.json")
        atexit.register(guard.safely, self._leave)

    @classmethod
    def current(cls) -> "WatchedProcess":
        with cls.lock:
            cls._current = cls._current or cls()
            return cls._current

    @classmethod
    def forget(cls) -> None:
        cls._current, cls.lock = None, threading.RLock()

    def begin_epoch(
        self, loader: Any, name: str | None = None, earlier: "WatchedEpoch | None" = None
    ) -> "WatchedEpoch":
        """Begin an epoch of `loader`. `earlier` is the last epoch of an iterator that is reused."""
        name = name or self.names.of(loader)
        began = perf_counter_ns()
        with self.lock:
            observer = earlier.observer if earlier else self._free_observer(name)
            observer.thread, observer.is_starting = threading.current_thread(), True
        try:
            announcement = observer.follow(loader)
            length = announcement["facts"]["length"] if announcement else None
            take = self._recorder.begin_epoch(observer.name, length) if self._recorder else None
            with self.lock:
                observer.begin_epoch(began, announcement)
                return WatchedEpoch(observer, earlier.identity if earlier else object(), take)
        finally:
            observer.is_starting = False

    def _free_observer(self, name: str) -> Observer:
        """Return an observer for `name`. Threads that iterate at the same time get one each."""
        nth, label = 1, name
        while label in self._observers and self._observers[label].is_taken:
            nth += 1
            label = f"{name} (thread {nth})"
        if label not in self._observers:
            if len(self._observers) >= MAX_LOADERS:
                raise RuntimeError(f"only {MAX_LOADERS} different loaders are recorded")
            self._observers[label] = Observer(self._shared, label)
        return self._observers[label]

    def stop(self) -> None:
        """End a real run gently, or hold a trial. One that tries fixes only stops being watched."""
        if not self._is_a_trial:
            raise SystemExit(0)
        if not os.environ.get(questions.VARIABLE):
            self.hold()
        self.stop_watching()
        self._shared.session.journal.send({"event": "held"})

    def stop_watching(self) -> None:
        if not ownership.this_process.is_unwatched:
            ownership.this_process.is_unwatched = True
            guard.safely(self._leave)

    def hold(self) -> NoReturn:
        """Wait to be killed, so that none of the script's clean-up runs."""
        guard.safely(self._leave)
        with self.lock:
            self._shared.session.hold()

    def _leave(self) -> None:
        if self.pid == os.getpid():
            with self.lock:
                for observer in self._observers.values():
                    observer.end_epoch(is_complete=False)
                self._shared.deliver_the_rest()


os.register_at_fork(after_in_child=WatchedProcess.forget)


def _recorder(rank: int | None) -> "Recorder | None":
    if recording.FOLDER is None:
        return None
    from dlprof.instrument.script.recording.recorder import Recorder

    return Recorder(recording.FOLDER, rank)


def _how_it_started() -> dict[str, Any]:
    """Return the interpreter, folder and variables that would start this script again."""
    found = (getattr(finder, "started_with", None) for finder in sys.meta_path)
    folder, variables = next(filter(None, found), (None, None))
    if variables and "--multiprocessing-fork" in sys.orig_argv:  # the script may have moved since
        folder = variables.get("PWD")
    return {"python": sys.executable, "directory": folder, "variables": variables}


def _rank_and_world_size() -> dict[str, int | None]:
    if distributed.is_available() and distributed.is_initialized():
        return {"rank": distributed.get_rank(), "ranks": distributed.get_world_size()}
    is_slurms = "RANK" not in os.environ and os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1"
    names = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS") if is_slurms else ("RANK", "WORLD_SIZE")
    rank, ranks = (os.environ.get(name, "") for name in names)
    return {
        "rank": int(rank) if rank.isdigit() else None,
        "ranks": int(ranks) if ranks.isdigit() else None,
    }


class WatchedEpoch:
    """Passes the hooks' calls for one iterator to its observer, under the lock, and recorder."""

    def __init__(self, observer: Observer, identity: object, take: "EpochRecorder | None") -> None:
        self.observer, self.take = observer, take
        self.identity = observer.fetching_from = identity  # stands for the iterator
        self.owner, self.helpers = observer.meter.owner, observer.meter.helpers
        self.is_over = False

    def begun(self) -> None:
        with WatchedProcess.lock:
            self.observer.begun()

    def asking(self) -> int | None:
        """Begin a fetch and return the moment, or None if the iterator has run out. Stop the script
        if its time is up."""
        if self.is_over:
            return None
        if self.take:
            if self.take.has_enough():
                WatchedProcess.current().stop()
            self.take.asking()
        self.helpers = self.observer.meter.helpers
        with WatchedProcess.lock:
            asked = self.observer.asking(self.identity)
            if not self.observer.board[shared.STOPPED]:
                return asked
            self.observer.end_epoch(is_complete=False)
        WatchedProcess.current().stop()
        return None

    def got(self, batch: Any, asked: int) -> None:
        arrived, identity = perf_counter_ns(), self.observer.meter.identify(batch)
        with WatchedProcess.lock:
            self.observer.got(identity, asked, arrived)
        if self.take:
            self.take.got(batch, identity[0].samples)

    def rewound(self) -> int | None:
        """Resume an iterator that had run out but gave a batch, as after Grain's set_state()."""
        self.is_over = False
        return self.asking()

    def ran_out(self) -> None:
        if not self.is_over:
            self.is_over = True
            with WatchedProcess.lock:
                self.observer.end_epoch(is_complete=True)
            if self.take:
                self.take.ran_out()

    def stopped_workers(self, began: int) -> None:
        self.observer.stopping += perf_counter_ns() - began

    def dropped(self) -> None:
        """Note that the script has let go of the iterator, unless this is a forked child's copy."""
        with WatchedProcess.lock:
            if self.observer.is_fetching_from(self.identity):
                self.observer.dropped()
