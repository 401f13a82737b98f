"""A plan that a release wrote still fits its loader. A change to fingerprints would end that."""

import gc
import importlib.util
import multiprocessing
import sys

import PIL
import pytest
import torch
import torchvision
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import dlprof
from dlprof.fixes.notices import ledger

from support import STORED

PLANS = STORED / "fixes1"


@pytest.fixture(autouse=True)
def as_when_written(unhooked, monkeypatch):
    monkeypatch.setattr(torchvision, "__version__", "0.29.1")
    monkeypatch.setattr(PIL, "__version__", "13.0.0")
    monkeypatch.setenv("DLPROF_CORES", "0 1")
    monkeypatch.setattr("dlprof.fixes.settings.cpu_quota", lambda: None)


@pytest.mark.parametrize(
    ("name", "fixes"),
    [
        ("train_loader", ["workers", "uint8_images", "jpeg_rows"]),
        ("val_loader", ["workers", "uint8_images"]),
    ],
)
def test_a_stored_plan_applies_to_torchvisions_pipeline(name, fixes, pictures):
    is_training = name == "train_loader"
    steps = [transforms.Resize(256), transforms.CenterCrop(224)]
    if is_training:
        steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    normalize = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    transform = transforms.Compose([*steps, transforms.ToTensor(), normalize])
    loader = DataLoader(datasets.ImageFolder(pictures, transform), 8, is_training, num_workers=1)
    assert len(list(dlprof.apply(loader, PLANS / "fixes.yaml"))) == 2
    assert list(ledger.fixes[name]) == fixes


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the plan is of 3.11's bytecode")
def test_a_stored_plan_applies_to_the_users_own_code(monkeypatch):
    spec = importlib.util.spec_from_file_location("own_code", PLANS / "own_code.py")
    monkeypatch.setitem(sys.modules, "own_code", script := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(script)
    plain = torch.cat(list(script.loader))
    dlprof.apply(script.loader, PLANS / "own_code.yaml")
    for _ in range(2):
        assert torch.cat(list(script.loader)).equal(plain)
    assert list(ledger.fixes["loader"]) == ["workers", "one_buffer", "keep_workers"]
    workers = multiprocessing.active_children()
    del script.loader
    gc.collect()
    assert sum(not worker.is_alive() for worker in workers) >= 2
