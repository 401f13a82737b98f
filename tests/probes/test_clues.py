"""What the probes find in a dataset, and in what a loop does with its batches."""

import gc
import itertools
import multiprocessing
import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import dlprof
from dlprof.instrument.loaders.meter import BatchLeakDetector
from dlprof.instrument.objects.datasets import shard_count
from dlprof.instrument.objects.holdings import holdings, largest_collection, names_used_per_sample
from dlprof.instrument.objects.pickles import pickle_record
from dlprof.instrument.objects.stale import ForkedState
from dlprof.instrument.objects.transforms import find_steps
from dlprof.instrument.script import naming
from dlprof.instrument.worker.epochs import WorkerEpoch
from dlprof.instrument.worker.inspection import GrowthCounter, StoredSamples


class Records:
    def __init__(self, path, how):
        self.how, self.lock = how, multiprocessing.Lock() if how == "in turns" else None
        self.file = open(path, "rb", buffering=0)  # noqa: SIM115

    def __len__(self):
        return 64

    def __getitem__(self, index):
        if self.how == "pread":
            return os.pread(self.file.fileno(), 8, 8 * index)
        self.file.seek(8 * index)
        return self.file.read(8)


@pytest.mark.parametrize(("how", "is_shared"), [("seek", 1), ("pread", 0), ("in turns", 0)])
def test_a_position_that_workers_share_is_told_with_its_file_and_line(how, is_shared, tmp_path):
    (path := tmp_path / "records.bin").write_bytes(bytes(512))
    dataset = Records(path, how)
    with dataset.file:
        loader = DataLoader(dataset, 4, num_workers=2, multiprocessing_context="fork")
        result = dlprof.profile(loader, epochs=1)
    found = result._run.select("finding", code="shared_offset")
    assert len(found) == is_shared
    for each in found:
        assert "Records.file" in each["message"] and "records.bin" in each["message"]
        assert each["location"].endswith(f":{Records.__init__.__code__.co_firstlineno + 2}")


class Stored:
    def __init__(self, work):
        self.work, self.rows = work, list(torch.rand(8, 32).clone().unbind())
        self.buffer = np.random.default_rng(0).random((8, 32))

    def __getitem__(self, index):
        self.buffer[:] = self.buffer + 1
        return self.work(self.rows[index])


class Wrapped:
    def __init__(self):
        self.inner = TensorDataset(torch.rand(8, 32))

    def __getitem__(self, index):
        return self.inner[index][0].mul_(2)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: Stored(lambda row: row.add_(1)), ["Stored.rows"]),
        (Wrapped, ["TensorDataset.tensors"]),
        (lambda: Stored(lambda row: row + 1), []),
        (lambda: Stored(lambda row: row.sub_(row.mean()).div_(row.std())), []),
        (lambda: Stored(lambda row: row.clamp_(0.2, 0.8)), []),
    ],
)
def test_a_stored_array_is_told_of_only_if_it_changes_again_and_again(make, expected):
    dataset, stored, clues = make(), StoredSamples(), []
    for indices in 3 * [[0, 1, 2, 3], [4, 5, 6, 7]]:
        stored.before_batch(dataset, indices)
        for index in indices:
            dataset[index]
        clues += stored.after_batch()
    assert [each["name"] for each in clues] == expected


class Stream:
    def __init__(self):
        self.epoch, self.shown, self.shared = 0, 0, torch.zeros(1)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter([self.epoch, self.shared])


def test_only_a_change_that_the_workers_would_read_is_stale():
    snapshot = ForkedState([dataset := Stream()])
    dataset.shown, dataset.shared[0] = 1, 1
    assert list(snapshot.changes([dataset])) == []
    dataset.set_epoch(1)
    (clue,) = snapshot.changes([dataset])
    assert (clue["name"], clue["detail"]) == ("Stream.epoch", "from 0 to 1")
    assert clue["frame"]["source"] == "self.epoch = epoch"


class Lazy:
    def __init__(self):
        self.sampler, self.cache = Stream(), [None, None]

    def __getitem__(self, index):
        if self.cache[index] is None:
            self.cache[index] = index
        return self.cache[index]


def test_a_sampler_and_a_cache_that_fills_itself_are_not_stale():
    dataset = Lazy()
    snapshot = ForkedState([dataset], [dataset.sampler])
    dataset.sampler.set_epoch(dataset[1])
    assert list(snapshot.changes([dataset])) == []


def test_a_global_counts_only_if_the_making_of_a_sample_names_it():
    names = names_used_per_sample(list(holdings([Lazy()])), [fresh_batches])
    assert {"cache", "zeros"} <= names and "Snapshot" not in names


class Caching:
    def __init__(self):
        self.cache, self.names = {}, list("abc")

    def __getitem__(self, index):
        self.cache[index] = index


def test_what_grows_is_named_with_its_line_and_a_collector_that_is_off():
    dataset, census = Caching(), GrowthCounter()
    assert list(census.take([dataset])) == []
    for index in range(100):
        dataset[index]
    gc.disable()
    try:
        growing, off = census.take([dataset])
    finally:
        gc.enable()
    assert (growing["name"], growing["detail"]) == ("Caching.cache", "100")
    assert growing["frame"]["source"] == "self.cache[index] = index"
    assert off["remark"] == "collector_off"


def fresh_batches():
    return (torch.zeros(250) for _ in range(200))


@pytest.mark.parametrize(
    ("batches", "kept_bytes"),
    [
        (lambda: itertools.islice(itertools.cycle(fresh_batches()), 200), {1000}),
        (fresh_batches, set()),
        (lambda: torch.zeros(200, 250), set()),
    ],
)
def test_batches_count_as_kept_unless_they_are_freed_or_the_datasets_own(batches, kept_bytes):
    kept, found = BatchLeakDetector(), set()
    for batch in batches():
        kept.countdown -= 1
        if not kept.countdown and (record := kept.look(batch)):
            found.add(record["batch_bytes"])
    assert found == kept_bytes


class Untouchable(list):
    def __iter__(self):
        raise AssertionError("it would load its data, or draw random numbers")


class OwnLoader(IterableDataset):
    def __init__(self):
        self.pipeline, self.files = iter(range(8)), ["a.jpg"]
        self.asked = 0

    def __iter__(self):
        return self.pipeline

    def __len__(self):
        self.asked += 1
        return 8


def test_looking_at_a_dataset_runs_none_of_its_code():
    stream = OwnLoader()
    assert shard_count(stream) is None and not naming._wraps(stream, object())
    assert WorkerEpoch(stream, None).locate is None
    assert (stream.asked, next(stream.pipeline)) == (0, 0)
    lazy = SimpleNamespace(records=Untouchable(map(str, range(10_000))))
    assert largest_collection(lazy)["bytes"] > 10_000
    assert "SimpleNamespace.records" in pickle_record(lazy, 1 << 20, 0.0)["attributes"]


def test_another_librarys_sequential_does_not_hide_the_other_transforms():
    class Sequential:
        def __call__(self, sample):
            return sample

    dataset = SimpleNamespace(augment=Sequential(), transforms=[abs, round])
    assert len(list(find_steps([dataset]))) >= 2
