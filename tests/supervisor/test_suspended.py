"""Jobs are suspended by Ctrl-Z, by schedulers and by closing a laptop."""

import socket
import time
from unittest.mock import Mock

import psutil
import pytest
from stalled import frozen

from dlprof.config.measure import Measure
from dlprof.supervisor.cluster import RemoteNode
from dlprof.supervisor.nodes.link import Link
from dlprof.supervisor.processes import awake
from dlprof.supervisor.trial import TrialFollower

from support import finish, has_record, start, strays, unwrapped, wait_for


@pytest.fixture
def elapse(monkeypatch):
    readings = {"monotonic": 500.0, "process_time": 3.0}
    for name in readings:
        monkeypatch.setattr(awake, name, lambda name=name: readings[name])

    def elapse(seconds, busy=0.0):
        readings["monotonic"] += seconds
        readings["process_time"] += busy

    return elapse


@pytest.mark.parametrize(
    ("gap", "busy", "counted", "told"),
    [(0.05, 0, 0.05, None), (3, 0, 1, None), (20, 19.5, 20, None), (90, 0, 1, "90.0 s")],
)
def test_the_clock_skips_pauses_but_not_hard_work(elapse, gap, busy, counted, told):
    clock = awake.AwakeClock()
    elapse(gap, busy)
    assert clock.now_s() == pytest.approx(counted)
    assert [told in note["message"] for note in clock.notes()] == [True] * bool(told)


def test_a_node_is_lost_by_its_silence_but_not_by_a_pause(elapse):
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as near,
    ):
        node = RemoteNode(Link(near), {"name": "b", "ranks": [1]}, {"config": {"measure": {}}})
        elapse(3600)
        assert node.poll() == []
        for _ in range(600):
            elapse(1)
            events = node.poll()
    assert "stopped answering" in events[0]["error"]


@pytest.mark.parametrize(("status", "codes"), [("ok", ["suspended"]), ("hung", [])])
def test_the_wait_for_a_hung_trials_stacks_is_no_pause(elapse, status, codes):
    def poll():
        elapse(6)
        return [
            {"event": "reading", "name": "train", "record": {"kind": "process"}},
            {"event": "end", "rank": 0, "status": status, "error": "", "is_config": False}
            | {"is_waiting": False},
        ]

    written = []
    follower = TrialFollower("data", 1, Measure(), {}, written.append, Mock())
    assert follower.follow([Mock(poll=poll, close=list)]).status == status
    assert [record["code"] for record in written if record["kind"] == "note"] == codes


def test_a_suspended_run_is_no_hang_and_says_that_it_paused(tmp_path, stored, cli):
    slow = ["dataset=synthetic", "dataset.sleep_time=0.5", "dataset.length=8", "measure.epochs=1"]
    loader = ["loader.num_workers=1", "loader.batch_size=1"]
    process = start(tmp_path, *slow, *loader, "measure.stall_seconds=4")
    wait_for(lambda: has_record(tmp_path, "window"))
    time.sleep(1.2)  # past the opening batches, which are allowed longer
    with frozen(psutil.Process(process.pid)):
        time.sleep(6)
    done = finish(process, tmp_path)
    assert (done.one("summary")["status"], done.one("summary")["samples"]) == ("ok", 8)
    assert "when a job is suspended" in unwrapped(done.stdout)
    assert not strays(tmp_path)
    paused, plain = str(done.out), str(stored / "schema1/run")
    assert "A run was suspended" in unwrapped(cli("compare", plain, paused).stdout)
    assert "A run was suspended" not in unwrapped(cli("compare", plain, plain).stdout)
