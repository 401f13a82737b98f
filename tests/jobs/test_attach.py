"""`dlprof attach` on a real job, and the memory of a node that is too large to scan."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from dlprof.supervisor.processes.guardian import is_running
from dlprof.supervisor.resources import memory, usage
from dlprof.supervisor.resources.tree import ProcessTree
from dlprof.supervisor.resources.vitals import Role
from dlprof.workloads.attach import spy
from dlprof.workloads.attach.spy import Frame, Thread, pace_for
from dlprof.workloads.attach.stacks import StackTally

from support import TESTS, unwrapped, wait_for

JOB = TESTS.parent / "scripts" / "pipelines" / "long_job.py"
TORCH = "/env/site-packages/torch/utils/data"
LOOP, STEP = Frame("train.py", 9, "<module>"), Frame("train.py", 11, "step")
NEXT = Frame(f"{TORCH}/dataloader.py", 700, "__next__")
FORKED = [
    LOOP,
    NEXT._replace(function="__iter__"),
    Frame(f"{TORCH}/_utils/worker.py", 1, "_worker_loop"),
]
MAKING = [*FORKED, Frame(f"{TORCH}/_utils/fetch.py", 5, "fetch"), Frame("data.py", 3, "load")]


def test_stacks_give_the_wait_and_the_lines_and_a_launcher_does_not_count():
    opening = Frame("/env/site-packages/PIL/Image.py", 1, "open")
    threads = [
        Thread(
            1, "MainThread", [[Frame("/env/site-packages/torch/distributed/run.py", 1, "main")]]
        ),
        Thread(2, "MainThread", [[LOOP, NEXT]] * 30 + [[LOOP, STEP]] * 70),
        Thread(3, "MainThread", [[*MAKING, opening]] * 9 + [FORKED]),
    ]
    tally = StackTally(threads, Path("/job"), {3: 2, 2: 1})
    found, (line,) = tally.figures(), tally.hot_lines(10)
    assert (found["wait_share"], found["worker_busy_share"], found["trainers"]) == (0.3, 0.9, 1)
    assert found["wait_share_ci95"] == pytest.approx((0.22, 0.40), abs=0.01)
    assert (line["file"], line["line"], line["calls"]) == ("/job/data.py", 3, "Image.open")


def test_a_rank_that_never_waits_counts_too():
    mains = [Thread(1, "MainThread", [[LOOP, NEXT]] * 10), Thread(2, "MainThread", [[LOOP]] * 10)]
    threads = [*mains, Thread(3, "MainThread", [FORKED]), Thread(4, "MainThread", [FORKED])]
    assert StackTally(threads, Path(), {3: 1, 4: 2}).figures()["wait_share"] == 0.5


def test_a_side_threads_wait_is_not_taken_for_the_trainings():
    started = Frame("/lib/python3.11/threading.py", 1, "_bootstrap")
    threads = [Thread(2, "MainThread", [[LOOP]]), Thread(2, "prefetch", [[started, NEXT]])]
    found = StackTally(threads, Path(), {}).figures()
    assert found["wait_share"] is None and "side thread" in found["why_unknown"]


def test_a_wrong_process_names_the_way_out(cli, tmp_path, monkeypatch):
    assert "pgrep" in cli("attach", "--out", str(tmp_path / "a"), "4194303").stderr
    (denied := tmp_path / "py-spy").write_text("#!/bin/sh\necho Permission Denied: Try sudo\n")
    denied.chmod(0o755)
    monkeypatch.setattr(spy, "program", lambda: str(denied))
    done = cli("attach", "--out", str(tmp_path / "b"), str(os.getpid()))
    assert done.code == 2 and "SYS_PTRACE" in done.stderr and not (tmp_path / "b").exists()


@pytest.mark.slow
def test_a_running_job_is_reported_and_goes_on(cli, tmp_path):
    stop, out = tmp_path / "stop", tmp_path / "out"
    command = [sys.executable, JOB, f"--until={stop}", "--work=0.05"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        done = cli("attach", "--seconds=3", "--out", str(out), str(job.pid))
        stop.touch()
        job.communicate()
    if "right to trace" in done.stderr:
        pytest.skip("this machine does not let one process trace another")
    assert (done.code, job.returncode) == (0, 0)
    assert done.one("outside")["workers"] == 2 and done.one("verdict")["wait_share"] > 0
    assert "time.sleep(seconds)" in [each["source"] for each in done.records("hot_line")]
    for text in (done.stdout, cli("report", str(out)).stdout, (out / "report.html").read_text()):
        assert "Not known" in text and "Training waits for data" in unwrapped(text)
    assert "came from dlprof attach" in cli("rerun", str(out)).stderr


FORKS = """
import os, sys
heap = bytearray(b"x") * (300 << 20)
for line in sys.stdin:
    if not os.fork():
        heap[: 40 << 20 : 4096] = bytes(10240)
        print(flush=True)
        os.read(int(line), 1)
        os._exit(0)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")
def test_a_large_nodes_total_is_there_at_once_after_new_workers(monkeypatch):
    monkeypatch.setattr(usage, "LARGE_BYTES", 0)
    reading, writing = os.pipe()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [reading]}
    with subprocess.Popen([sys.executable, "-c", FORKS], text=True, **pipes) as main:

        def fork(count):
            for _ in range(count):
                print(reading, file=main.stdin, flush=True)
                main.stdout.readline()

        def total(now_s):
            (record,) = (each for each in monitor.poll(now_s, "epoch") if each["kind"] == "usage")
            assert record["is_estimate"]
            return record["memory_bytes"]

        monitor = usage.UsageMonitor(ProcessTree({main.pid: 0}), lambda _: Role("worker"))
        fork(2)
        for turn in range(3):
            total(1e6 * turn)
        fork(4)
        estimate = total(2e6)  # too soon for another scan
        family = [psutil.Process(main.pid), *psutil.Process(main.pid).children()]
        truth = sum(memory.scan(each).pss for each in family)
        os.close(writing)
    os.close(reading)
    assert estimate == pytest.approx(truth, rel=0.05)


def test_a_machine_without_a_spare_core_is_looked_at_less_often_and_for_longer():
    idle, busy, large = pace_for(3, 2, 1.5, None), pace_for(3, 2, 0, None), pace_for(3, 64, 0, None)
    assert busy.rate < idle.rate / 4 and busy.rate * busy.seconds > 400
    assert (large.rate, large.seconds) == (idle.rate, idle.seconds)
    assert pace_for(3, 2, 0, seconds=2).seconds == 2


def test_a_py_spy_that_ignores_ctrl_c_is_ended(monkeypatch, tmp_path):
    monkeypatch.setattr(spy, "ENDING_S", 0.01)
    monkeypatch.setattr(spy.interrupts, "is_pending", lambda: True)
    deaf = ["sh", "-c", "trap '' INT; echo; exec sleep 600"]
    with subprocess.Popen(deaf, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        spy.SpyRecording(0, process, tmp_path, tmp_path).is_going()
    assert process.returncode == -9


@pytest.mark.slow
def test_py_spy_ends_when_attach_is_killed(tmp_path):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as job:
        command = ["-m", "dlprof", "attach", f"--out={tmp_path}", "--seconds=600", str(job.pid)]
        attach = psutil.Popen([sys.executable, *command])

        def spies():
            return [each for each in attach.children() if each.name() == "py-spy"]

        wait_for(lambda: attach.poll() is not None or spies())
        if attach.poll() is not None:
            pytest.skip("this process may not trace another")
        (found,) = spies()
        attach.kill()
        wait_for(lambda: not is_running(found))
