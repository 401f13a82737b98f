import sys

import pytest
from torch.utils.data import DataLoader

import dlprof
from dlprof.errors import ConfigError
from dlprof.loaders import spdl_loader
from dlprof.loaders.spdl_loader import SpdlLoader

import pipelines
from support import QUICK


def test_threads_are_measured_like_workers(cli):
    done = cli(
        "dataset=synthetic", "loader=spdl", "loader.batch_size=2", "loader.num_workers=3", *QUICK
    )
    assert done.code == 0, done.stdout
    assert done.records("stage")[0]["name"] == "sleep"
    assert [worker["worker"] for worker in done.records("worker")] == [0, 1, 2]
    assert {reading["role"] for reading in done.records("memory")} == {"main"}
    assert any(line["file"].endswith("synthetic.py") for line in done.records("hot_line"))


def test_the_batches_are_dataloaders():
    ours = [batch.tolist() for batch in SpdlLoader(range(20), 3, num_workers=2)]
    assert ours == [batch.tolist() for batch in DataLoader(range(20), 3)]


def test_a_sample_that_raises_is_not_skipped():
    with pytest.raises(KeyError):
        dlprof.profile(SpdlLoader(pipelines.Faulty("raise"), 4), epochs=1)


def test_a_missing_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr(spdl_loader, "find_spec", lambda _: None)
    with pytest.raises(ConfigError, match="pip install spdl"):
        SpdlLoader.check({})


def test_an_spdl_that_does_not_load_is_explained(monkeypatch):
    loader = SpdlLoader(pipelines.Noisy())
    monkeypatch.setitem(sys.modules, "spdl.pipeline", None)
    with pytest.raises(ConfigError, match="spdl-core"):
        list(loader)


def test_batches_are_pinned_without_a_probe_too(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr(spdl_loader, "pin", lambda batch: "pinned")
    assert list(SpdlLoader(range(4), 2, pin_memory=True)) == ["pinned"] * 2
