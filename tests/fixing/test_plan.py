"""`fixes.yaml`, and what `apply` does once the pipeline has moved on."""

import functools
import math
import os
import runpy
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest
from torch.utils.data import DataLoader, Dataset, IterableDataset

import dlprof
from dlprof.fixes import FIXES, notices, parse_fixes, plan
from dlprof.fixes.apply import select_fixes
from dlprof.fixes.base import Refusal
from dlprof.fixes.guards.iterator import History
from dlprof.fixes.settings import Workers
from dlprof.fixes.state.fingerprint import PipelineWalker

import support

SCRIPT = """
import argparse, os, sys, torch
from torch.utils.data import DataLoader, Dataset, get_worker_info
from torchvision import transforms

args = argparse.Namespace(lr=0.1, scale=2, root="/data/a")
OFFSET = 1

def helper(x):
    return x + OFFSET

class Numbers(Dataset):
    def __init__(self):
        self.args, self.root, self.epoch = args, args.root, 0
        self.transform = transforms.Compose([transforms.Normalize([0.5], [0.25])])

    def __len__(self):
        return 4

    def __getitem__(self, index):
        value = helper(torch.full([1, 1, 1], 1.0 * index)) * self.args.scale
        return self.transform(value), get_worker_info() is not None

loader = DataLoader(Numbers(), 2, num_workers=0)
if __name__ == "__main__":
    print([(x.flatten().tolist(), in_worker.tolist()) for x, in_worker in loader])
    sys.exit(3)
"""
WORKERS = {"workers": {"num_workers": 1}}


def loader_of(folder, text=SCRIPT):
    file = folder / f"train{len(list(folder.iterdir()))}.py"
    file.write_text(text)
    return runpy.run_path(str(file))["loader"]


def write_plan(file, loader, *fixes):
    entry = plan.PlanEntry("loader", parse_fixes(list(fixes)), PipelineWalker(loader).fingerprint())
    file.write_text(plan.as_text([entry], "A plan."))
    return file


pytestmark = pytest.mark.usefixtures("unhooked")


@pytest.mark.parametrize(
    ("old", "new", "part"),
    [
        ("lr=0.1", "lr=0.2", None),
        ("/data/a", "/other/b", None),
        ("args.root, 0", "args.root, 7", None),
        ("    return x + OFFSET", "    # a remark\n\n    return (x + OFFSET)", None),
        ("(), 2,", "(), 4,", None),
        ("OFFSET = 1", "OFFSET = value = transform = 1", None),
        ("scale=2", "scale=3", "dataset"),
        ("OFFSET = 1", "OFFSET = 2", "dataset"),
        ("x + OFFSET", "x - OFFSET", "dataset"),
        ("1.0 * index", "2.0 * index", "dataset"),
        ("[0.25]", "[0.26]", "transforms"),
        ("[0.25])", "[0.25]), transforms.RandomErasing()", "transforms"),
        ("num_workers=0", "num_workers=0, collate_fn=lambda x: x", "collate"),
        ("num_workers=0", "num_workers=3", "settings"),
    ],
)
def test_a_fingerprint_changes_with_what_makes_the_samples(old, new, part, tmp_path):
    assert old in SCRIPT
    before, after = (
        PipelineWalker(loader_of(tmp_path, text)).fingerprint()
        for text in (SCRIPT, SCRIPT.replace(old, new))
    )
    assert [key for key in before if before[key] != after[key]] == ([part] if part else [])


def test_a_changed_pipeline_runs_without_the_fixes_that_rested_on_it(tmp_path, capfd):
    file = write_plan(tmp_path / "fixes.yaml", loader_of(tmp_path), WORKERS, "jpeg_rows")
    loader = dlprof.apply(loader_of(tmp_path), file)
    assert next(iter(loader))[1].all() and loader.num_workers == 0
    assert not next(iter(loader_of(tmp_path)))[1].any()  # it was not given
    edited = loader_of(tmp_path, SCRIPT.replace("num_workers=0", "collate_fn=list"))
    assert not next(iter(dlprof.apply(edited, file)))[0][1]
    said = capfd.readouterr().err
    assert "were checked: its collate_fn. It runs without workers." in said
    assert "runs with jpeg_rows." in said


class Store:
    offset = 0

    def __getitem__(self, value):
        return value + self.offset


class SlottedStore:
    __slots__ = ("offset",)
    __getitem__ = Store.__getitem__

    def __init__(self):
        self.offset = 0


class Shifting(Dataset):
    def __init__(self, store=Store):
        self.epoch, self.order, self.store = 0, list(range(100)), store()

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.store[self.epoch], self.order[70], os.getpid()


@pytest.mark.parametrize("store", [Store, SlottedStore])
def test_kept_workers_start_again_when_the_dataset_changes(store, tmp_path):
    loader = DataLoader(Shifting(store), num_workers=1, collate_fn=list)
    dlprof.apply(loader, write_plan(tmp_path / "fixes.yaml", loader, "keep_workers"))
    first = list(loader)
    assert list(loader) == first  # from the same workers
    loader.dataset.epoch = 1
    assert list(loader)[1][0][:2] == (1, 70)
    loader.dataset.order[70] = -1
    assert list(loader)[1][0][:2] == (1, -1)
    assert len(list(zip(loader, loader, strict=True))) == 2
    assert len([next(iter(loader)) for _ in islice(loader, 5)]) == 2
    loader.dataset.store.offset = 5
    assert list(loader)[1][0][0] == 6


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("version: 1", "version: 2", "it has version 2"),
        ("version: 1", "", "it has no version"),
        ("- workers:", "- wrokers:", "Did you mean workers?"),
        ("num_workers: 1", "num_workers: -1", "expected a whole number"),
        ("num_workers: 1", "num_worker: 1", "Did you mean num_workers?"),
        ("    cores:", "    #", "proven_on lacks cores"),
        ("name: loader", "name: [loader", "(line "),
        ("name: loader", "name: !!python/object/apply:os.getpid []", "constructor"),
    ],
)
def test_a_damaged_plan_is_refused_before_training(old, new, words, tmp_path, cli):
    file = write_plan(tmp_path / "fixes.yaml", loader_of(tmp_path), WORKERS)
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))
    done = cli("apply", str(file), "--", "no-such-command")
    assert done.code == 2 and words in done.stderr and "run dlprof fix again" in done.stderr


def test_a_plan_as_editors_save_it_is_the_same_plan(tmp_path):
    file = write_plan(tmp_path / "fixes.yaml", loader_of(tmp_path), WORKERS)
    text, entries = file.read_text(), plan.read(tmp_path)
    for encoding in ("utf-8-sig", "utf-16"):
        file.write_bytes(text.replace("\n", "\r\n").encode(encoding))
        assert plan.read(file) == entries


def test_the_first_version_of_the_format_opens():
    train, validation = plan.read(support.STORED / "fixes1" / "fixes.yaml")
    assert [fix.name for fix in train.fixes] == ["workers", "uint8_images", "jpeg_rows"]
    assert validation.fixes[0].num_workers == 2


@pytest.mark.table
@pytest.mark.slow
@pytest.mark.parametrize("ranks", [0, 2])
def test_apply_runs_the_command_with_its_own_output_and_status(ranks, tmp_path):
    file = write_plan(tmp_path / "fixes.yaml", loader_of(tmp_path), WORKERS)
    script = tmp_path / "train.py"
    script.write_text(SCRIPT.replace("exit(3)", "exit(0)") if ranks else SCRIPT)
    torchrun = str(Path(sys.executable).with_name("torchrun"))
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = ["--", torchrun, *loopback, f"--nproc-per-node={ranks}"] if ranks else []
    command = [sys.executable, "-m", "dlprof", "apply", file, *launcher, script]
    done = subprocess.run(command, capture_output=True, text=True)
    expected = "[([6.0, 14.0], [True, True]), ([22.0, 30.0], [True, True])]"
    assert done.stdout.count(expected) == (ranks or 1)
    assert done.returncode == (0 if ranks else 3)
    assert done.stderr.count("loader runs with workers.") == 1
    assert done.stderr.count("loader ran with workers. 0 cache hits, 0 samples audited.") == 1


@pytest.mark.slow
@pytest.mark.table
@pytest.mark.parametrize(
    ("old", "new", "flags", "code", "words"),
    [
        ("", "", ["--strict"], 0, "ran with workers"),
        ("OFFSET = 1", "OFFSET = 2", ["--strict"], 1, "--strict ends the script"),
        ("in loader]", "in []]", ["--strict"], 1, "no fix ran"),
        ("in loader]", "in []]", [], 0, "no fix ran"),
    ],
)
def test_apply_tells_when_fixes_did_not_run(old, new, flags, code, words, tmp_path):
    file = write_plan(tmp_path / "fixes.yaml", loader_of(tmp_path), WORKERS)
    (script := tmp_path / "train.py").write_text(SCRIPT.replace("(3)", "(0)").replace(old, new))
    command = [sys.executable, "-m", "dlprof", "apply", *flags, file, script]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == code and words in done.stderr


def test_the_order_of_a_dict_is_no_part_of_a_fingerprint(tmp_path):
    def fingerprint(names):
        loader = loader_of(tmp_path)
        loader.collate_fn = functools.partial(max, key={e: getattr(math, e) for e in names})
        return PipelineWalker(loader).fingerprint()

    assert fingerprint(["sin", "cos"]) == fingerprint(["cos", "sin"]) != fingerprint(["sin"])


def test_a_stored_plan_that_counted_a_namesake_still_applies(tmp_path):
    loader = loader_of(tmp_path, SCRIPT.replace("OFFSET = 1", "OFFSET = scale = 1"))
    stored = PipelineWalker(loader, is_first_form=True).fingerprint()
    assert stored != PipelineWalker(loader).fingerprint()
    (file := tmp_path / plan.FILE).write_text(
        plan.as_text([plan.PlanEntry("loader", parse_fixes([WORKERS]), stored)], "")
    )
    assert next(iter(dlprof.apply(loader, file)))[1].all()


@pytest.mark.parametrize(
    ("workers", "proven", "cores", "ranks", "fits"),
    [(32, 64, 1, 8, False), (2, 16, 16, 8, True), (3, 16, 16, 8, False), (3, 2, 2, 1, True)],
)
def test_workers_go_by_the_cores_of_a_rank(
    workers, proven, cores, ranks, fits, tmp_path, monkeypatch
):
    loader = loader_of(tmp_path)
    monkeypatch.setenv("DLPROF_CORES", " ".join(map(str, range(cores))))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    monkeypatch.setattr("dlprof.fixes.settings.cpu_quota", lambda: None)
    proven_on = PipelineWalker(loader).fingerprint() | {"cores": proven}
    entry = plan.PlanEntry("loader", [Workers(workers)], proven_on)
    assert bool(select_fixes(loader, [entry], History())) == fits


class Counting(IterableDataset):
    def __iter__(self):
        return iter(range(4))


def test_a_stream_runs_without_fixes_that_need_a_way_back(applied, capfd):
    loader = applied(DataLoader(Counting(), 2, num_workers=1), {"video_readers": {"calls": ["x"]}})
    assert len(list(loader)) == 2
    assert "without video_readers: a stream cannot make a batch again" in capfd.readouterr().err


def test_a_fix_that_cannot_start_on_a_stream_is_not_said_to_run(applied, monkeypatch):
    monkeypatch.setattr(FIXES["gc_freeze"], "install", lambda *_: Refusal("it cannot"))
    loader = applied(DataLoader(Counting(), 2, num_workers=1), "gc_freeze")
    list(loader)
    assert notices.ledger.summary() == "loader ran with no fix."
    monkeypatch.setenv(plan.STRICT_VARIABLE, "1")
    with pytest.raises(SystemExit):
        list(loader)
