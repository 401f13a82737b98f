"""Hangs, pauses and ranks, on scripted events and a fake clock."""

import socket

import numpy as np
import pytest

from dlprof.config.sections import Measure
from dlprof.records import select
from dlprof.records.progress import Display
from dlprof.supervisor.follower import Follower
from dlprof.supervisor.nodes.rank import Rank
from dlprof.supervisor.nodes.remote import Link, RemoteNode
from dlprof.supervisor.processes.awake import AwakeClock
from dlprof.supervisor.trial import Policy
from dlprof.wire import journal as rows
from dlprof.wire import shared
from dlprof.wire.journal import Journal

from simulation import FACTS, HEADER, epoch_rows


class FakeClock:
    def __init__(self):
        self.wall_s = self.busy_s = 0.0

    def now_s(self):
        return self.wall_s

    def cpu_s(self):
        return self.busy_s

    def sleep(self, seconds):
        self.wall_s += seconds


class Scripted(Display):
    """A node that gives each event at its time, and a display. A number among them is a pause."""

    def __init__(self, *timed):
        self.clock, self.orders, self.shown, self.records = FakeClock(), [], [], []
        self._timed = sorted(timed, key=lambda each: each[0])

    def poll(self):
        due = []
        while self._timed and self._timed[0][0] <= self.clock.now_s():
            time_s, event = self._timed.pop(0)
            if isinstance(event, dict):
                due.append({"time_s": time_s} | event)
            else:
                self.clock.sleep(event)
        assert self.clock.now_s() < 2000, "it would never end"
        return due

    def tell(self, orders):
        self.orders += [(self.clock.now_s(), each) for each in orders]

    def show(self, progress):
        self.shown.append(progress)

    def close(self):
        return []

    def follow(self, **policy):
        follower = Follower("a", Policy(**policy), HEADER, self.records.append, self, self.clock)
        return follower.follow([self])


def end(rank, status="ok", error=None, **more):
    return {"event": "end", "rank": rank, "status": status, "error": error, **more}


def loader(name="train", number=0, rank=0, start=0.0, batches=100, batch_s=0.1):
    """The events of one epoch, with no workers."""
    about = {"rank": rank, "loader": number}
    shape = {"workers": 0, "depth": 0, "in_order": True}
    facts = FACTS | {"length": batches}
    yield start, about | {"event": "loader", "name": name, "facts": facts, **shape}
    yield start, about | {"event": "epoch", "epoch": 0, "cut": None}
    for row in epoch_rows(start, lambda _: batch_s, lambda _: 0.0, 0, 2, 8, batches, 0.0):
        yield row[3] / 1e9, about | {"event": "rows", "rows": np.array([row], np.int64)}


WATCHING = {"ranks": None, "drives_loaders": False}


def test_the_rank_that_caused_a_fault_is_named_and_not_the_first_to_feel_it():
    felt, cause = end(0, "failed", "gloo: closed by peer"), end(1, "failed", "KeyError: 3")
    assert Scripted((1, felt), (3, cause)).follow(ranks=2).error == "Rank 1: KeyError: 3"
    assert Scripted((1, felt), (5, cause)).follow(ranks=2).error.startswith("Rank 0: gloo")


def test_a_trial_lasts_until_its_last_rank_has_ended():
    script = Scripted((1, end(1)), (9, end(0)))
    assert (script.follow(ranks=2).status, script.clock.now_s() >= 9) == ("ok", True)


@pytest.mark.parametrize(("pause_s", "status"), [(0, "hung"), (90, "ok")])
def test_ranks_that_all_wait_are_deadlocked_unless_the_job_was_suspended(pause_s, status):
    pulse = {"event": "pulse", "phase": None, "silence_s": 0, "memory_bytes": None}
    script = Scripted((0, pulse | {"all_waiting": True}), (5, pause_s), (100, end(0)))
    assert script.follow(measure=Measure(startup_seconds=20)).status == status


@pytest.mark.parametrize(("status", "codes"), [("ok", ["suspended"]), ("hung", [])])
def test_the_wait_for_a_hung_trials_stacks_is_no_pause(status, codes):
    script = Scripted(*loader(batches=5), (2, 6), (2, end(0, status, "")))
    assert script.follow().status == status
    assert [n["code"] for n in select(script.records, "note") if n["code"] == "suspended"] == codes


def test_a_driven_loader_is_stopped_once_its_rate_is_known_and_a_watched_one_never():
    driven, watched = (Scripted(*loader(), (11, end(0))) for _ in range(2))
    driven.follow(measure=Measure(probes=False))
    watched.follow(**WATCHING)
    assert 3 < min(at for at, orders in driven.orders if orders["stopped"]) < 4
    assert not any(orders["stopped"] for _, orders in watched.orders)
    assert watched.shown[-1].samples_per_s == pytest.approx(80, rel=0.01)


@pytest.mark.parametrize(("pause_s", "stopped_s"), [(0, 7.1), (30, 36.1)])
def test_stop_after_counts_from_the_skipped_batches_and_not_through_a_pause(pause_s, stopped_s):
    script = Scripted(*loader(), (3, pause_s), (50, end(0)))
    script.follow(**WATCHING, skip=20, stop_after_s=5)
    first = min(at for at, orders in script.orders if orders["stopped"])
    assert first == pytest.approx(stopped_s, abs=0.4)


@pytest.mark.parametrize(("batch_s", "stopped_s"), [(0.1, 4.2), (2, 16.1)])
def test_slow_steps_are_watched_for_longer(batch_s, stopped_s):
    script = Scripted(*loader(batch_s=batch_s), (300, end(0)))
    script.follow(**WATCHING, stop_after_s=4, wanted_batches=32)
    first = min(at for at, orders in script.orders if orders["stopped"])
    assert first == pytest.approx(stopped_s, abs=0.4)


def test_watched_ranks_show_up_one_by_one_and_the_busiest_loader_is_the_headline():
    script = Scripted(
        *loader("val", 0, batches=5),
        *loader("train", 1, start=1),
        *loader("train", 0, rank=1, start=2),  # another process numbers its loaders otherwise
        (20, end(0, stop_reason="command_ended")),
    )
    results = script.follow(**WATCHING).results
    found = [(name, each["ranks"], each["batches"]) for name, each in results.items()]
    assert found == [("train", 2, 200), ("val", 1, 5)]
    assert results["train"]["stop_reason"] == "command_ended"


@pytest.fixture
def flowing(tmp_path):
    """A rank whose batches have begun. Its worker has ended, so it is asked for no stack."""
    rank, journal = Rank(0, tmp_path, Measure(stall_seconds=10), origin=0), Journal(tmp_path)
    journal.send({"event": "iterating"})
    journal.write(rows.FORMAT % ((0,) * len(rows.COLUMNS)) * 3)
    rank.poll(0)
    return rank


def statuses(rank, now_s):
    return [event["status"] for event in rank.poll(now_s) if event["event"] == "end"]


def test_a_silent_rank_hangs_and_says_so_once(flowing):
    assert [statuses(flowing, now_s) for now_s in (9, 11, 12)] == [[], ["hung"], []]


def test_a_rank_that_waits_for_the_others_does_not_hang(flowing):
    flowing.board[shared.WAITING] = 1
    assert statuses(flowing, 100) == []
    flowing.board[shared.WAITING] = 0
    assert [statuses(flowing, now_s) for now_s in (109, 111)] == [[], ["hung"]]


@pytest.mark.parametrize(
    ("gap", "busy", "counted", "told"),
    [(0.05, 0, 0.05, None), (3, 0, 1, None), (20, 19.5, 20, None), (90, 0, 1, "90.0 s")],
)
def test_the_clock_skips_pauses_but_not_hard_work(gap, busy, counted, told):
    awake = AwakeClock(clock := FakeClock())
    clock.wall_s, clock.busy_s = gap, busy
    assert awake.now_s() == pytest.approx(counted)
    assert [told in note["message"] for note in awake.notes()] == ([True] if told else [])


def test_a_node_is_lost_by_its_silence_but_not_by_a_pause():
    clock, hello = FakeClock(), {"name": "b", "ranks": [1]}
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as near,
    ):
        node = RemoteNode(Link(near), hello, {"config": {"measure": {}}}, clock)
        clock.sleep(3600)
        assert node.poll() == []
        for _ in range(600):
            clock.sleep(1)
            events = node.poll()
    assert "stopped answering" in events[0]["error"]
