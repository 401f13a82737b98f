import gc
import subprocess
import sys
import threading

import pytest

from dlprof.instrument.core.collector import without_collecting
from dlprof.instrument.core.ownership import ProbeSettings
from dlprof.instrument.sampling import threads
from dlprof.instrument.sampling.sampler import StackSample

from support import wait_for

# Collections come constantly and give up the GIL, while the sampled thread starts others.
CROWDED = """
import gc, pathlib, sys, threading, time
import torch
from dlprof.instrument.sampling.lines import LineSampler
from dlprof.instrument.core.ownership import ProbeSettings
from dlprof.wire.journal import Journal

def start_threads(depth=5):
    if depth:
        return start_threads(depth - 1)
    threading.Thread(target=int).start()

def main():
    reports = []
    sampler = LineSampler(
        ProbeSettings(pathlib.Path(sys.argv[1]), 0, probes=True),
        [main.__code__],
        [],
        is_wanted=lambda: len(reports) < 20,
        is_busy=lambda: True,
    )
    Journal.send = lambda _, event: reports.append(event["lines"])
    gc.freeze()
    gc.callbacks.append(lambda phase, info: time.sleep(0))
    gc.set_threshold(1)
    sampler.follow_this_thread()
    while sampler.is_subscribed:
        start_threads()
    print(any(reports), gc.isenabled())

main()
"""


def test_sampling_neither_deadlocks_nor_crashes_amid_collections(tmp_path):
    command = [sys.executable, "-c", CROWDED, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "True True\n"), done.stderr


@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_collector_is_left_as_the_user_set_it(is_enabled):
    (gc.enable if is_enabled else gc.disable)()
    try:
        assert (without_collecting(gc.isenabled), gc.isenabled()) == (False, is_enabled)
    finally:
        gc.enable()


@pytest.mark.parametrize("is_prefetched", [False, True])
def test_a_thread_that_moves_on_during_a_look_is_seen_where_it_was(
    tmp_path, monkeypatch, is_prefetched
):
    allowed, reached = [], []

    def work():
        reached.append(1)
        while not allowed:
            pass
        reached.append(2)
        while allowed:
            pass

    def fetch():
        work()

    def let_it_move(_):
        allowed.append(True)
        wait_for(lambda: 2 in reached)

    monkeypatch.setattr(threads, "thread_cpu", let_it_move)
    thread = threading.Thread(target=fetch, daemon=True)
    thread.start()
    wait_for(lambda: reached)
    reader = threads.ThreadReader(ProbeSettings(tmp_path, 0, probes=True), [fetch.__code__])
    look = reader.look(StackSample(0, 0), thread.ident, is_prefetched)
    allowed.clear()
    thread.join()
    code, line, *_ = look.fetcher.place
    assert code is work.__code__ and line - code.co_firstlineno <= 3
