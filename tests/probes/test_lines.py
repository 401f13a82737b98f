import gc
import subprocess
import sys

import pytest

from dlprof.probes.collector import without_collecting

# Collections come constantly and give up the GIL, while the sampled thread starts others.
CROWDED = """
import gc, pathlib, sys, threading, time
import torch
from dlprof.probes.lines import LineSampler
from dlprof.probes.settings import Settings

def start_threads(depth=5):
    if depth:
        return start_threads(depth - 1)
    threading.Thread(target=int).start()

def main():
    reports = []
    sampler = LineSampler(
        Settings(pathlib.Path(sys.argv[1]), 0, probes=True),
        main.__code__,
        [],
        is_wanted=lambda: len(reports) < 20,
        is_busy=lambda: True,
    )
    sampler._journal.send = lambda event: reports.append(event["lines"])
    gc.freeze()
    gc.callbacks.append(lambda phase, info: time.sleep(0))
    gc.set_threshold(1)
    sampler.start()
    while sampler.is_alive():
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
