"""Times the batches that a script fetches. The gap between two fetches is its step."""

import os
import sys
import threading
from time import perf_counter_ns
from typing import Any

from dlprof.instrument.core.guard import safely
from dlprof.instrument.core.session import Session
from dlprof.instrument.loaders.describe import pipeline_shape
from dlprof.instrument.loaders.meter import BatchSummary, Meter
from dlprof.instrument.script import naming
from dlprof.instrument.script.loop_sampler import LoopSampler, LoopState, set_up
from dlprof.instrument.script.outbox import (
    DeviceClock,
    DeviceMark,
    FetchedBatch,
    Outbox,
    blind_spot_of_a_thread,
)
from dlprof.records import schema
from dlprof.wire import events

# A loop that drops so many iterators in a row, after so few batches, makes one for each step.
DROPS_IN_A_ROW, FEW_BATCHES = 3, 16
# A first fetch that follows iter() within this time is one wait with it.
AT_ONCE_NS = 5_000_000

SHARED_ITERATOR = (
    "Several threads fetched from this loader at once. Its samples are counted, but its waits and "
    "steps overlap, so its rate reads too low."
)
SIDE_THREAD = "batches are fetched in a side thread, and the wait behind it was not found"


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.thread = threading.current_thread()
        self.is_main = self.thread is threading.main_thread()
        self.last_fetcher: Observer | None = None
        self.streak = 0  # its fetches in a row
        self.mark: DeviceMark | None = None  # where its present fetch began


class ObserverContext:
    """What the observers of one process have in common."""

    def __init__(self, session: Session) -> None:
        self.session, self.pid = session, os.getpid()
        self.this_thread = _ThisThread()
        self.clock = DeviceClock()
        self.waiting: set[Outbox] = set()  # for the device

    def deliver(self) -> None:
        for outbox in list(self.waiting):
            outbox.deliver(is_giving_up=not self.clock.is_following)
            if outbox.is_empty:
                self.waiting.discard(outbox)

    def deliver_the_rest(self) -> None:
        safely(self.clock.read)
        for outbox in self.waiting:
            outbox.deliver(is_giving_up=True)


def _script() -> schema.Script:
    main = sys.modules["__main__"]
    module = getattr(getattr(main, "__spec__", None), "name", None)
    return {
        "path": getattr(main, "__file__", None),
        "module": module,
        "args": sys.argv[1:],
        "as_a_rank": "RANK" in os.environ or "LOCAL_RANK" in os.environ,
    }


class Observer:
    """Times one named loader. A batch is finished when the next is asked for."""

    def __init__(self, shared: ObserverContext, name: str) -> None:
        self._shared, self.name = shared, name
        self.meter = Meter(shared.session)
        self.board = shared.session.board
        self._outbox = Outbox(self.meter)
        self._loop = LoopState(self._outbox.pauses)
        self._sampler = LoopSampler(self._loop, shared.session.scratch, self.meter.number)
        self._unfinished: FetchedBatch | None = None
        self._epoch = self._batches = 0  # an iter() that fetched nothing is no epoch
        self._epoch_mark: DeviceMark | None = None
        self._dropped_after = 0  # the batches of the latest iterator that was let go of
        self._drops = self._begun = 0
        self.stopping = 0  # the time that this epoch's workers took to stop
        self.fetching_from: object = None  # tells the open epoch's iterator from earlier ones
        self.thread = threading.current_thread()  # that used it last
        self.is_open = self.is_starting = self._is_restarting = False
        self._is_announced = self._is_shared = False
        self._blind_spots: set[str] = set()

    @property
    def is_taken(self) -> bool:
        is_anothers = self.thread is not threading.current_thread() and self.thread.is_alive()
        return is_anothers and (self.is_open or self.is_starting)

    def is_fetching_from(self, iterator: object) -> bool:
        is_ours = self._shared.pid == os.getpid()
        return is_ours and self.fetching_from is iterator and not self.is_starting

    def follow(self, loader: Any) -> events.Loader | None:
        """Get ready for an iter() of `loader`. The first time, return its `loader` event."""
        self.meter.follow(loader)
        if self._is_announced:
            return None
        facts: schema.LoaderFacts = {
            **self.meter.facts(loader, is_watched=True),
            "dataset_build_s": None,
            "loader_build_s": None,
            "script": _script(),
            "probes": True,
            "warmup": 0,
        }
        naming.add_script_facts(facts, loader, self.name)
        return {"event": "loader", "name": self.name, "facts": facts, **pipeline_shape(loader)}

    def begin_epoch(self, now: int, announcement: events.Loader | None = None) -> None:
        if announcement:
            self._is_announced = True
            self._post(announcement)
            if lines := safely(set_up.take, self.meter.number):
                self.meter.send(lines)
        mark = self._mark(now)
        if self._is_restarting and (batch := self._unfinished):
            self._finish(batch, max(batch.arrived, now - self.stopping), mark)
            self.end_epoch(is_complete=False, is_restart=True)
        self.end_epoch(is_complete=False)
        self._epoch += bool(self._batches)
        self._batches, self.stopping, self._epoch_mark = 0, 0, mark
        self.is_open = self._loop.is_open = True
        self.meter.loader_probe.batch_infos.clear()
        self._outbox.pauses.begin_epoch()
        self._post({"event": "epoch", "epoch": self._epoch, "cut": None})

    def begun(self) -> None:
        if self.is_open:
            self._begun = perf_counter_ns()
            self._post({"event": "iterating"})

    def asking(self, iterator: object) -> int:
        """Note that the script asks for a batch, which ends the last step. Return the moment."""
        now, mine = perf_counter_ns(), self._shared.this_thread
        if not self.is_open:  # an iterator carries on after a second one came and went
            self.begin_epoch(now)
            self.begun()
        mark = self._mark(now)
        self.fetching_from, self.thread = iterator, mine.thread
        if mine.last_fetcher:
            mine.last_fetcher._loop.is_stepping = False
        if self._unfinished:
            self._finish(self._unfinished, now, mark)
        mine.streak = mine.streak + 1 if mine.last_fetcher in (self, None) else 1
        if mark and self._epoch_mark and now - self._begun < AT_ONCE_NS:
            mark = self._epoch_mark
        mine.last_fetcher, mine.mark, self._epoch_mark = self, mark, None
        return now

    def got(self, identity: BatchSummary, asked: int, arrived: int) -> None:
        mine = self._shared.this_thread
        mark = mine.mark and self._shared.clock.mark(arrived, ends_fetch=True)
        if self._unfinished or not self.is_open:  # another thread got one, or ran out, meanwhile
            self._make_room(arrived)
        self._unfinished = FetchedBatch(identity, asked, arrived, mine.mark, mark)
        self._batches += 1
        if self._shared.clock.blind_spot or not mine.is_main:
            self._note_blind_spots(mine)
        self._sampler.step_begins(mine.is_main, is_on_gpu=mark is not None)

    def dropped(self) -> None:
        """Note that the script has let go of the iterator. With `next(iter(loader))` that comes
        before the step, which then ends at the next iter()."""
        self._drops = self._drops + 1 if self._batches == self._dropped_after else 1
        is_habit = self._drops >= DROPS_IN_A_ROW and self._batches <= FEW_BATCHES
        self._dropped_after = self._batches
        self._is_restarting = is_habit and self._unfinished is not None
        if not self._is_restarting:
            self.end_epoch(is_complete=False)

    def end_epoch(self, is_complete: bool, is_restart: bool = False) -> None:
        if not self.is_open:
            return
        self.is_open = self._is_restarting = self._loop.is_open = self._loop.is_stepping = False
        unseen, is_cut = 0, not is_complete
        if batch := self._take_unfinished():  # the script left the loop, at a moment nobody saw
            unseen = perf_counter_ns() - batch.arrived
            self._post(batch)
        self._post(
            {
                "event": "epoch_end",
                "is_cut": is_cut,
                "is_stopped": is_cut,
                "is_restart": is_restart,
                "paused": unseen,
                "has_more": False,
            }
        )

    def _post(self, entry: FetchedBatch | events.FromLoop) -> None:
        if self._outbox.post(entry):
            self._shared.waiting.add(self._outbox)

    def _mark(self, now: int) -> DeviceMark | None:
        shared = self._shared
        mark = shared.clock.mark(now) if shared.this_thread.is_main else None
        if shared.waiting:
            shared.deliver()
        return mark

    def _take_unfinished(self) -> FetchedBatch | None:
        batch, self._unfinished = self._unfinished, None
        return batch

    def _finish(self, batch: FetchedBatch, done: int, mark: DeviceMark | None) -> None:
        mine, self._unfinished = self._shared.this_thread, None
        batch.done, batch.done_mark = done, mark
        if (other := mine.last_fetcher) and other is not self:
            batch.other_loader = other.name
            batch.is_interlude = mine.streak > 1 or not other.is_open
        self._post(batch)

    def _note_blind_spots(self, mine: _ThisThread) -> None:
        if mine.is_main:
            self._tell_once("device", self._shared.clock.blind_spot)
        elif self._batches <= 2:  # a model may go to its device after the first fetch
            self._tell_once("thread", SIDE_THREAD)
            self._tell_once("device", blind_spot_of_a_thread())

    def _tell_once(self, about: schema.Unseen, reason: str | None) -> None:
        if reason and reason not in self._blind_spots:
            self._blind_spots.add(reason)
            self._post({"event": "blind_spot", "about": about, "reason": reason})

    def _make_room(self, now: int) -> None:
        if batch := self._take_unfinished():
            self._post(batch)
        if not self.is_open:
            self.begin_epoch(now)
            self.begun()
        if not self._is_shared:
            self._is_shared = True
            self._post({"event": "note", "code": "shared_iterator", "message": SHARED_ITERATOR})
