import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from dlprof.config.sections import Measure
from dlprof.supervisor import provenance
from dlprof.supervisor.aggregate.windows import Windows
from dlprof.supervisor.nodes import faults
from dlprof.supervisor.nodes.watchdog import Watchdog
from dlprof.supervisor.resources import memory
from dlprof.supervisor.resources.tree import ProcessTree
from dlprof.supervisor.resources.usage import UsageMonitor
from dlprof.system import machine
from dlprof.wire.shared import SAMPLE, Activity

MIB = 2**20


def watchdog(*events):
    dog = Watchdog(Measure(stall_seconds=10))
    for event in events:
        dog.see_event(event, now_s=0)
    return dog


STARTING = ({"event": "epoch"}, {"event": "pipeline", "workers": 1}, {"event": "iterating"})
FLOWING = (*STARTING, {"event": "ready"}, {"event": "rows", "rows": range(5)})
LEAVING = tuple({"event": "leaving", "worker": worker} for worker in (0, 1, 1))


@pytest.mark.parametrize(
    ("events", "limit", "remedy"),
    [
        ([{"event": "phase", "phase": "building the dataset"}], 100, "startup_seconds"),
        (STARTING, 100, "startup_seconds"),
        (FLOWING[:-1], 40, "stall_seconds"),
        (FLOWING, 10, "stall_seconds"),
        ([*FLOWING, *LEAVING], 20, "stall_seconds"),
        ([*FLOWING, *LEAVING, *FLOWING], 10, "stall_seconds"),
    ],
)
def test_each_phase_has_its_own_patience(events, limit, remedy):
    assert watchdog(*events).verdict(limit - 1) is None
    assert remedy in watchdog(*events).verdict(limit + 1)


def test_a_slow_batch_whose_samples_keep_coming_is_no_hang():
    dog = watchdog(*FLOWING)
    for second in range(100):
        dog.see_activities({"worker": Activity(second, SAMPLE, "1", None)}, second)
        assert dog.verdict(second) is None


def test_a_stuck_sample_gets_no_longer_because_other_workers_have_left():
    dog = watchdog(*FLOWING, *LEAVING)
    dog.see_activities({"worker": Activity(0, SAMPLE, "1", None)}, 0)
    assert "stall_seconds" in dog.verdict(11)


def test_out_of_order_the_ramp_lasts_until_the_last_worker_has_delivered():
    written = []
    windows = Windows(written.append)
    windows.set_shape(workers=2, depth=4, in_order=False)
    workers = [0] * 30 + [1, 0] * 20
    second = 10**9
    windows.add(
        np.array(
            [
                [0, n * second, (n + 1) * second, (n + 1) * second, 0, -1, 1, w, 0, 0, *[-1] * 5]
                for n, w in enumerate(workers)
            ]
        )
    )
    assert min(window["index"] for window in written if window["phase"] == "body") == 35


HOLDER = """
import os, sys
fd = os.open(path := f"/dev/shm/dlprof-test-{os.getpid()}", os.O_CREAT | os.O_RDWR)
os.unlink(path)
print(flush=True); input()
os.write(fd, bytes(40 * 2**20)); os.dup(fd)
heap = bytearray(b"x") * (60 * 2**20)
print(flush=True); input()
"""


def test_memory_counts_unmapped_segments_once_and_follows_the_heap_between_scans():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", HOLDER], **pipes) as holder:
        monitor = UsageMonitor(ProcessTree({holder.pid: 0}), lambda _: None)
        holder.stdout.readline()
        (before,) = monitor.poll(0, "before_loader")
        holder.stdin.write(b"\n")
        holder.stdout.readline()
        monitor._next_scan = float("inf")
        (glanced,), (scanned,) = monitor.poll(100), monitor.poll(200, "end")
        holder.stdin.write(b"\n")
    for reading in (glanced, scanned):
        assert reading["shm_bytes"] == 40 * MIB
        assert (reading["memory_bytes"] - before["memory_bytes"]) / MIB == pytest.approx(100, abs=2)
    assert memory.segment_bytes([holder.pid]) == 0


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/job/step", {"job/cpu.max": "150000 100000", "job/step/cpu.max": "max 100000"}, 1.5),
        (
            "2:cpu,cpuacct:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            0.5,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_the_cpu_quota_is_the_tightest_above_the_process(tmp_path, membership, files, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert machine.cpu_quota(tmp_path) == cores


@pytest.mark.parametrize(
    ("membership", "folder", "sizes"),
    [
        ("0::/job", "job", "anon 700\nfile 9000\nshmem 50"),
        ("4:memory:/job", "memory/job", "shmem 1\ntotal_rss 700\ntotal_shmem 50"),
    ],
)
def test_a_containers_page_cache_is_not_held(tmp_path, membership, folder, sizes):
    files = {"proc/self/cgroup": membership, f"sys/fs/cgroup/{folder}/memory.stat": sizes}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert machine.held_by_cgroup(tmp_path) == 750


def test_git_state_is_that_of_the_working_directory(tmp_path):
    def state():
        return provenance.environment(tmp_path, None, 0)["git"]

    assert state() is None
    (tmp_path / "file").write_text("one")
    identity = {
        f"GIT_{who}_{what}": "test" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")
    }
    subprocess.run(
        "git init -q; git add .; git commit -qm one",
        shell=True,
        cwd=tmp_path,
        env=os.environ | identity,
        check=True,
    )
    assert (len(state()["commit"]), state()["dirty"]) == (40, False)
    (tmp_path / "file").write_text("two")
    assert state()["dirty"]


@pytest.mark.parametrize(
    ("notice", "told"),
    [
        (f"is killed by signal: {signal.strsignal(signal.SIGSEGV)}. ", "was killed by SIGSEGV"),
        ("exited unexpectedly with exit code 3. Details", "exited with status 3"),
    ],
)
def test_a_death_that_only_torch_noticed_is_still_explained(notice, told, tmp_path):
    error = {
        "cause": f"RuntimeError: DataLoader worker (pid 7) {notice}",
        "traceback": "",
        "exits": {},
    }
    message = faults.explain_exception(error, [], {7: faults.Member(7, 1, [])}, tmp_path)
    assert message.startswith(f"Worker 1 (pid 7) {told}")
