"""Transforms are timed, each under its name, and nothing about them changes."""

import cProfile
import functools
import operator
import pickle
import random
import sys
import time
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DataLoader

from dlprof.instrument.core.ownership import ProbeSettings
from dlprof.instrument.core.stages import StageTiming
from dlprof.instrument.dataloader.probe import LoaderProbe
from dlprof.instrument.worker.timing import ProfiledStages
from dlprof.wire.journal import JournalReader
from dlprof.wire.shared import open_board

from pipelines import Steps, jitter


class Scale:
    def __init__(self, factor):
        self.factor, self.calls = factor, 0

    def __call__(self, x):
        self.calls += 1
        return x * self.factor

    def invert(self, x):
        return x / self.factor


class Sometimes(Steps):
    def __call__(self, x):
        return super().__call__(x) if random.random() < 0.5 else x


class Layers(torch.nn.Module):
    def __init__(self, transforms):
        super().__init__()
        self.transforms = transforms

    def forward(self, x):
        for transform in self.transforms:
            x = transform(x)
        return x


def logged(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)

    return wrapper


@logged
def halve(x):
    return x / 2


@logged
def negate(x):
    return -x


def add(x, amount):
    return x + amount


LEAVES = {
    "Scale": lambda: Scale(1.5),
    "invert": lambda: Scale(3).invert,
    "Tanh": torch.nn.Tanh,
    "jitter": lambda: jitter,
    "halve": lambda: halve,
    "negate": lambda: negate,
    "add": lambda: functools.partial(add, amount=2),
    "sin": lambda: torch.sin,
    "pos": lambda: operator.pos,
    "flip": lambda: functools.partial(torch.flip, dims=[0]),
}
TREES = st.recursive(
    st.sampled_from(sorted(LEAVES)),
    lambda trees: st.tuples(
        st.sampled_from([Steps, Sometimes, Layers]),
        st.sampled_from([list, tuple]),
        st.lists(trees, min_size=1, max_size=4),
    ),
    max_leaves=10,
)


def build(tree):
    if isinstance(tree, str):
        return LEAVES[tree]()
    kind, sequence, members = tree
    return kind(sequence(map(build, members)))


def certain_calls(tree, path=()):
    """The paths, without their numbers, of the stages that every sample goes through."""
    here = (*path, tree if isinstance(tree, str) else tree[0].__name__)
    yield here
    for member in () if isinstance(tree, str) or tree[0] is Sometimes else tree[2]:
        yield from certain_calls(member, here)


class Data:
    def __init__(self, transforms):
        self.transforms = transforms

    def __len__(self):
        return 6

    def __getitem__(self, index):
        x = torch.rand(4) + index
        for transform in self.transforms:
            x = transform(x)
        return x, pickle.dumps(self), repr([type(each) for each in self.transforms])


@contextmanager
def first_batchs_stages(folder):
    open_board(folder, create=True)
    stages = []
    with LoaderProbe(ProbeSettings(folder, 0, probes=True), lambda *_: None).attached():
        yield stages
    events = [event for _, entries in JournalReader(folder).read() for event in entries]
    first = next(event for event in events if event["event"] == "stages")
    stages += [StageTiming(tuple(path), *amounts) for path, *amounts in first["stages"]]


def epoch(dataset):
    random.seed(0)
    torch.manual_seed(0)
    return [(x.tolist(), *rest) for x, *rest in DataLoader(dataset, 3)], pickle.dumps(dataset)


@given(st.lists(TREES, min_size=1, max_size=4))
def test_any_tree_of_transforms_gives_the_same_and_has_its_stages(tmp_path_factory, trees):
    plain = epoch(Data([build(tree) for tree in trees]))
    with first_batchs_stages(tmp_path_factory.mktemp("scratch")) as stages:
        assert epoch(Data([build(tree) for tree in trees])) == plain
    calls = Counter()
    for stage in stages:
        if "Sometimes" not in " ".join(stage.path[:-1]) and stage.path[0] not in (
            "collate",
            "other",
        ):
            calls[tuple(name.partition(" #")[0] for name in stage.path)] += stage.calls / 3
    assert calls == pytest.approx(Counter(path for tree in trees for path in certain_calls(tree)))


def test_a_transform_that_is_listed_twice_is_two_stages(tmp_path):
    with first_batchs_stages(tmp_path) as stages:
        epoch(Data([jitter, torch.sin, jitter, torch.sin]))
    assert [each.path[0] for each in stages][:4] == ["jitter", "sin", "jitter #2", "sin #2"]


def test_numpys_functions_and_ufuncs_are_stages(tmp_path):
    with first_batchs_stages(tmp_path) as stages:
        epoch(Data([Steps([np.asarray, np.sort, np.sqrt])]))
    assert [(each.path[-1], each.calls) for each in stages[2:4]] == [("sort", 3), ("sqrt", 3)]


def test_transforms_are_found_in_a_part_of_the_data_that_comes_late(tmp_path):
    parts = ConcatDataset([Data([]), Data([]), Data([jitter])])
    with first_batchs_stages(tmp_path) as stages:
        list(DataLoader(parts, 18))
    assert (stages[0].path, stages[0].calls) == (("jitter",), 6)


class NapsAfterwards(Data):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        time.sleep(0.01)
        return sample


def nap(x):
    time.sleep(0.01)
    return x


def test_a_transforms_time_is_its_own_and_ends_when_it_returns(tmp_path):
    with first_batchs_stages(tmp_path) as stages:
        epoch(NapsAfterwards([nap]))
    wall = {stage.path: stage.wall for stage in stages}
    assert min(wall["nap",], wall["other",]) >= 30_000_000


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="there, no profile function is needed")
def test_the_users_own_profiler_stays_in_place(tmp_path):
    with first_batchs_stages(tmp_path) as stages, cProfile.Profile() as profiler:
        epoch(Data([jitter]))
    assert [each.callcount for each in profiler.getstats() if each.code is jitter.__code__] == [6]
    assert [stage.path for stage in stages] == [("collate",), ("other",)]


class Arrays:
    def __init__(self, file):
        self.file, self.read = file, np.load

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.read(self.file), pickle.loads(pickle.dumps(self.read)) is np.load


def test_a_reader_that_the_dataset_holds_is_timed_and_put_back(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(3))
    dataset, before = Arrays(tmp_path / "a.npy"), (np.load.__code__, dict(vars(np.load)))
    with first_batchs_stages(tmp_path) as stages:
        ((_, is_itself),) = DataLoader(dataset)
    assert is_itself and stages[0].path == ("read",)
    assert (np.load.__code__, vars(np.load)) == before


def timings(**cpu):
    return [StageTiming(tuple(path.split("_")), time, time, 1) for path, time in cpu.items()]


def test_what_a_profile_function_added_is_taken_out_of_the_code_that_it_slowed():
    slowed = ProfiledStages(timings(Crop=20, Crop_decode=50, other=300), {("Crop",)}, samples=1)
    assert slowed.is_notable
    corrected = slowed.corrected(timings(decode=120, collate=8, other=100), samples=2)
    assert {each.path[-1]: each.cpu for each in corrected} == {
        "Crop": 40,
        "decode": 100,
        "other": 60,
        "collate": 8,
    }


def test_the_usual_difference_between_two_batches_corrects_nothing():
    slowed = ProfiledStages(timings(Crop=60, other=50), {("Crop",)}, samples=1)
    assert slowed.corrected(timings(other=100), samples=1) == slowed.stages
