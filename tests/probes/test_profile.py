import gc
import multiprocessing
import os
import random
import sys
import time
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader, Subset, TensorDataset
from torchvision import datasets, transforms
from torchvision.transforms import v2

import dlprof
from dlprof.instrument.core.ownership import ProbeSettings
from dlprof.instrument.dataloader import hooks
from dlprof.instrument.dataloader.probe import LoaderProbe

import pipelines


def seed():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


class Keeping(DataLoader):
    def __iter__(self):
        self.kept = []
        for batch in super().__iter__():
            self.kept.append(batch)
            yield batch


@pytest.mark.table
@pytest.mark.parametrize(
    "method", [None, "fork", "forkserver", pytest.param("spawn", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("kind", [pipelines.Noisy, pipelines.NoisyBatches, pipelines.Stream])
def test_batches_are_bit_identical_with_and_without_probes(kind, method):
    workers = {None: 0, "fork": 2}.get(method, 1)
    shuffle = kind is not pipelines.Stream
    multiprocessing.set_forkserver_preload(["torch"])
    loader = Keeping(kind(), 5, shuffle, num_workers=workers, multiprocessing_context=method)
    seed()
    plain = torch.cat(list(loader)), torch.rand(1), random.random()
    seed()
    result = dlprof.profile(loader, epochs=1)
    assert torch.equal(torch.cat(loader.kept), plain[0])
    assert (torch.rand(1), random.random()) == plain[1:]
    assert result.samples == len(plain[0])
    assert "collate" in [stage.name for stage in result.stages]


@pytest.fixture
def collector_restored():
    yield
    gc.unfreeze()
    gc.enable()


@pytest.mark.skipif(not gc.get_threshold()[2], reason="this Python collects in increments")
@pytest.mark.usefixtures("collector_restored")
@pytest.mark.parametrize(
    "method", [None, "fork", pytest.param("spawn", marks=pytest.mark.exhaustive)]
)
def test_a_full_collection_that_start_up_left_due_stays_out_of_the_rate(method):
    assert list(DataLoader(pipelines.CollectionDue()))[-1] == 1
    workers = {"num_workers": int(bool(method)), "multiprocessing_context": method}
    dlprof.profile(loader := Keeping(pipelines.CollectionDue(), **workers), epochs=1)
    assert loader.kept[-1] == 0


@pytest.mark.usefixtures("collector_restored")
def test_what_the_user_has_frozen_stays_frozen():
    dataset = pipelines.CollectionDue(frozen=True)
    frozen = gc.get_freeze_count()
    dlprof.profile(DataLoader(dataset), epochs=1)
    assert gc.get_freeze_count() > frozen / 2


@pytest.fixture(scope="module", params=[0, 2])
def staged(request):
    loader = DataLoader(Subset(pipelines.Staged(), range(3, 2000)), 4, num_workers=request.param)
    return dlprof.profile(loader, max_seconds=0.5, step_time=0.001)


def test_stages_come_in_their_order_and_sleep_takes_no_cpu(staged):
    stages = {stage.name: stage for stage in staged.stages}
    assert list(stages) == ["load", "Nap", "collate", "other"]
    assert stages["load"].mean_s >= 0.004 > stages["load"].cpu_s
    assert stages["other"].mean_s >= 0.002 > stages["collate"].cpu_s


def test_the_hot_line_is_the_users_and_shows_its_call(staged):
    (hot,) = (line for line in staged.hot_lines if line.source.endswith("# the hot line"))
    assert (hot.file, hot.function) == (pipelines.__file__, "__getitem__")
    assert staged.hot_lines == sorted(staged.hot_lines, key=lambda line: -line.share)
    assert hot.calls == ("time.sleep" if sys.version_info >= (3, 11) else None)


def test_the_slow_sample_is_named_through_a_subset(staged):
    assert (10, "/data/13.png") in [(sample.index, sample.file) for sample in staged.slow_samples]


def test_lines_are_sampled_outside_the_timed_window(staged):
    windows = staged.tables.window
    sampling = windows[windows.phase == "sampling"]
    assert sampling.time_s.min() >= windows[windows.phase == "body"].time_s.max()
    assert sys.getswitchinterval() == pytest.approx(0.005)


def test_the_result_displays_as_a_report(staged):
    assert "samples/s" in repr(staged)
    assert staged._repr_html_().startswith("<pre")
    assert 0 < staged.tables.worker.busy_share.min() <= 1


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[len(self) - 1 - index]


@pytest.mark.filterwarnings("ignore:The transform `ToTensor")
@pytest.mark.parametrize("library", [transforms, v2])
def test_transforms_are_found_through_wrappers_and_left_as_they_were(images, library):
    steps = [library.Resize(40), library.CenterCrop(32), library.Resize(16), library.ToTensor()]
    compose, opener = library.Compose(list(steps)), Image.open
    folder = datasets.ImageFolder(images, compose)
    result = dlprof.profile(
        DataLoader(Wrapper(ConcatDataset([Subset(folder, range(12))])), 2), epochs=1
    )
    names = {stage.name for stage in result.stages}
    assert names == {
        "read",
        "decode",
        "Resize",
        "CenterCrop",
        "Resize #2",
        "ToTensor",
        "collate",
        "other",
    }
    assert all(s.file == folder.samples[11 - s.index][0] for s in result.slow_samples)
    assert all(a is b for a, b in zip(compose.transforms, steps, strict=True))
    assert Image.open is opener


AT_MODULE_LEVEL = pipelines.Steps((pipelines.Nap(0),))


class Introspective:
    def __init__(self):
        self.augment = torch.nn.Sequential(torch.nn.Identity())

    def __len__(self):
        return 4

    @dlprof.stage("[red]<b>marked")
    def __getitem__(self, index):
        (step,) = AT_MODULE_LEVEL.transforms
        assert type(step) is pipelines.Nap
        return self.augment(AT_MODULE_LEVEL(index))


def test_transforms_of_a_module_and_of_a_sequential_nest_in_a_marked_stage():
    result = dlprof.profile(DataLoader(Introspective()), epochs=1)
    nested = {stage.name: stage.parents for stage in result.stages}
    assert nested["Nap"] == nested["Identity"] == ["[red]<b>marked"]
    assert "[red]&lt;b&gt;marked" in result._repr_html_()


@dataclass
class Batch:
    tokens: torch.Tensor


class Unsized:
    def __getitem__(self, index):
        return index


PAIRS = TensorDataset(torch.zeros(50, 7), torch.zeros(50))
LOADERS = {
    "time-major": lambda: DataLoader(PAIRS, 8, collate_fn=pipelines.time_major, num_workers=2),
    "out of order": lambda: DataLoader(PAIRS, 8, num_workers=2, in_order=False),
    "strings": lambda: DataLoader(["text"] * 50, 8),
    "dataclass": lambda: DataLoader(PAIRS, 8, collate_fn=lambda _: Batch(torch.zeros(3))),
    "unbatched": lambda: DataLoader(PAIRS, None),
    "lists of indices": lambda: DataLoader(PAIRS, None, sampler=BatchSampler(range(50), 8, False)),
    "stream": lambda: DataLoader(pipelines.Stream(), 8, num_workers=2, collate_fn=len),
    "no length": lambda: DataLoader(Unsized(), 8, sampler=iter(range(50))),
    "wrapped": lambda: (batch for batch in DataLoader(PAIRS, 8)),
    "plain list": lambda: [[{"a": 1}] * 25] * 2,
}


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_samples_are_counted_whatever_the_batch(make):
    assert dlprof.profile(make(), epochs=1).samples == 50


def test_a_generator_is_measured_until_it_runs_out():
    result = dlprof.profile(pipelines.one_shot(None), samples_per_batch=7)
    assert (result.samples, result.stop_reason) == (42, "exhausted")


def test_the_loaders_own_persistent_workers_are_left_alone():
    loader = DataLoader(PAIRS, 8, num_workers=1, persistent_workers=True)
    running = iter(loader)
    assert dlprof.profile(loader, epochs=2).stages
    assert iter(loader) is running
    assert len(list(loader)) == 7


@pytest.mark.parametrize("workers", [0, 1])
def test_an_exception_reaches_the_caller_as_it_is(workers):
    with pytest.raises(KeyError, match="no such label"):
        dlprof.profile(DataLoader(pipelines.Faulty("raise"), 4, num_workers=workers))


@pytest.mark.slow
def test_a_hang_is_raised_with_its_sample():
    with pytest.raises(dlprof.ProfileError, match="idle while reading sample 37"):
        dlprof.profile(DataLoader(pipelines.Faulty("idle"), 4), stall_seconds=2)


class Resizing(torch.utils.data.IterableDataset):
    def __init__(self):
        self.transform = transforms.Compose([torch.from_numpy])

    def padded(self, index):
        row = np.arange(index % 8)
        row.resize(8)  # refused if anything else refers to it
        return self.transform(row)

    def __iter__(self):
        for index in range(32):
            row = np.arange(index % 8)
            row.resize(8)
            yield self.transform(row) + self.padded(index)


def test_an_array_can_still_be_resized_in_place():
    assert dlprof.profile(DataLoader(Resizing(), 4), epochs=1).samples == 32


def test_a_broken_connection_waits_for_the_exit_code_of_its_worker(tmp_path):
    loader_probe = LoaderProbe(ProbeSettings(tmp_path, 0, probes=False), None)
    loader_probe._workers = [
        worker := multiprocessing.Process(target=lambda: (time.sleep(0.1), os._exit(7)))
    ]
    worker.start()
    assert loader_probe.exits(ConnectionResetError()) == {worker.pid: 7}


def test_on_an_unknown_torch_it_says_so_and_measures_from_outside(monkeypatch):
    monkeypatch.setattr(hooks, "HOOKS", [hooks.Hook("_utils.worker._renamed_loop")])
    result = dlprof.profile(DataLoader(PAIRS, 8, num_workers=1), epochs=1)
    assert (result.samples, result.stages) == (50, [])
    assert "cannot look inside" in " ".join(result.tables.note.message)


def test_pinning_is_timed_apart_from_receiving(monkeypatch):
    """The real pinning thread runs, with a stand-in for the accelerator."""
    if not hasattr(torch.accelerator, "set_device_index") or torch.__version__ < "2.9":
        pytest.skip("older versions of torch reach the accelerator in other ways")
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cpu"))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _: None)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self, *_: (time.sleep(0.01), self)[1])
    for workers in (0, 1):
        result = dlprof.profile(
            DataLoader(PAIRS, 8, num_workers=workers, pin_memory=True), epochs=1
        )
        assert result.tables.handover.pin_s[0] >= 0.02


def test_wrong_options_are_refused():
    with pytest.raises(ValueError, match="Did you mean max_seconds"):
        dlprof.profile([1], max_second=1)


def test_a_folder_with_other_results_is_refused_under_the_name_that_was_used(tmp_path, cli):
    (tmp_path / "tensorboard").mkdir()
    with pytest.raises(dlprof.ConfigError, match="another folder with out="):
        dlprof.profile([1], out=tmp_path)
    assert "another folder with --out" in cli("watch", "--out", str(tmp_path), __file__).stderr
