"""`dlprof.monitor`, on real loaders and a clock that the tests move."""

import gc
import re
import subprocess
import sys
import weakref

import pytest
import torch
from torch.utils.data import DataLoader

import dlprof
from dlprof.instrument.script import monitor as monitoring

from support import TESTS


class Clock:
    now = 1.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(monitoring, "perf_counter", clock := Clock())
    return clock


class Timed(torch.utils.data.Dataset):
    def __init__(self, clock, stall=None):
        self.clock, self.stall = clock, stall

    def __len__(self):
        return 10

    def __getitem__(self, index):
        self.clock.now += 5 if index == self.stall else 0.25
        return torch.zeros(3), index


def train(loader, clock):
    for _ in loader:
        clock.now += 1


def test_the_metrics_are_those_since_the_last_call(clock):
    loader = DataLoader(Timed(clock, stall=9), 4)
    monitor = dlprof.monitor(loader)
    train(loader, clock)
    clock.now += 100  # validation, say
    found = monitor.metrics()
    assert found.pop("data/main_rss_bytes") > 1e7
    assert found == {
        "data/batches": 3,
        "data/longest_stall_s": 5.25,
        "data/samples_per_s": 10 / 10.25,
        "data/wait_share": 7.25 / 10.25,
    }
    assert set(monitor.metrics()) == {"data/batches", "data/main_rss_bytes"}


def test_a_frameworks_copy_counts_and_another_loader_of_the_dataset_does_not(clock):
    dataset = Timed(clock)
    early = iter(DataLoader(dataset, 5))
    given = DataLoader(dataset, 5)
    monitor = dlprof.monitor(given, prefix="")
    train(early, clock)
    train(DataLoader(dataset, 5), clock)
    assert monitor.metrics()["batches"] == 4
    train(given, clock)
    train(DataLoader(dataset, 1), clock)
    assert monitor.metrics()["batches"] == 2


def test_it_changes_nothing_and_holds_nothing():
    loader = DataLoader(torch.utils.data.TensorDataset(torch.arange(8)), 2, True, num_workers=1)
    torch.manual_seed(0)
    plain, attributes = [each.tolist() for (each,) in loader], dict(vars(loader))
    monitor = dlprof.monitor(loader)
    torch.manual_seed(0)
    seen = [(each.tolist(), monitor.metrics()) for (each,) in loader]
    assert [each for each, _ in seen] == plain and vars(loader) == attributes
    assert seen[0][1]["data/worker_rss_bytes"] and 0 <= seen[-1][1]["data/queued_batches"] <= 2
    dataset = weakref.ref(loader.dataset)
    del loader, attributes
    gc.collect()
    assert dataset() is None and monitor.metrics()["data/batches"] == 0


def test_a_stream_needs_no_length():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(6))

    monitor = dlprof.monitor(loader := DataLoader(Stream(), 3))
    assert len([each for each in loader]) == monitor.metrics()["data/batches"] == 2  # noqa: C416


def test_any_other_iterable_is_iterated_through_its_monitor(clock):
    def batches():
        for _ in range(2):
            clock.now += 3
            yield {"tokens": torch.zeros(6, 2)}

    monitor = dlprof.monitor(batches())
    train(monitor, clock)
    found = monitor.metrics()
    assert (found["data/wait_share"], found["data/samples_per_s"]) == (0.75, 1.5)
    with pytest.raises(dlprof.ConfigError, match="needs a loader"):
        dlprof.monitor(3)


@pytest.mark.exhaustive
def test_the_manuals_callbacks_log_under_lightning_and_the_trainer(tmp_path):
    manual = (TESTS.parent / "docs" / "watch.md").read_text()
    callbacks = [
        each
        for each in re.findall(r"```python\n(.*?)```", manual, re.S)
        if "monitor(" in each and "class" in each
    ]
    rest = (TESTS / "jobs" / "programs" / "frameworks.py.txt").read_text()
    (script := tmp_path / "train.py").write_text("import dlprof\n" + "\n".join([*callbacks, rest]))
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "lightning logged 8 batches" in done.stdout and "trainer logged 8" in done.stdout


def test_the_start_of_any_iterable_counts_as_waiting(clock):
    class SlowToStart:
        def __iter__(self):
            clock.now += 4
            return iter([torch.zeros(2)])

    monitor = dlprof.monitor(SlowToStart())
    train(monitor, clock)
    assert monitor.metrics()["data/longest_stall_s"] == 4
