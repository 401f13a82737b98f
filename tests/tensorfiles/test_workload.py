import argparse
import shutil
import signal
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dlprof.config.options import parse_bytes
from dlprof.tensorfiles.checkpoints import checkpoint_files

from support import finish, has_record, start, unwrapped, wait_for

READERS = ["torch", "torch_mmap", "safetensors", "parallel", "raw"]
SMALL = [
    "workload=tensor_load",
    "workload.begin=64kb",
    "workload.end=0.2 MiB",
    "workload.repeats=2",
]


@pytest.fixture
def storage(tmp_path):
    (tmp_path / "storage").mkdir()
    return tmp_path / "storage"


@pytest.mark.parametrize(
    ("text", "size"),
    [(1048576, 2**20), ("64KB", 2**16), ("1.5 GiB", 3 * 2**29), ("2m", 2**21), ("7 b", 7)],
)
def test_sizes_are_binary_in_any_letter_case(text, size):
    assert parse_bytes(text) == size


@pytest.mark.slow
def test_kept_files_are_read_again_and_never_replaced(cli, storage, tmp_path):
    keys = [*SMALL, f"workload.dir={storage}", "workload.tensors=20"]
    done = cli(*keys, "workload.keep=true", "workload.fs_name=scratch")
    assert done.code == 0, done.stdout
    kept = {path.name: path.read_bytes() for path in storage.iterdir()}
    assert set(kept) == {
        f"{size}.{kind}" for size in (65536, 131072) for kind in ("pt", "safetensors")
    }
    assert sum(tensor.nbytes for tensor in torch.load(storage / "65536.pt").values()) == 65536
    loads = done.records("load")
    assert len(loads) == 2 * 2 * 2 * len(READERS)
    assert [load["reader"] for load in loads[:5] + loads[10:15]] == READERS + READERS[::-1]
    assert all(
        load["returned_s"] <= load["ready_s"] and load["fs_name"] == "scratch" for load in loads
    )
    assert all(load["ceiling_share"] == 1 for load in loads if load["reader"] == "raw")
    mapping = {load["reader"] for load in loads if load["maps_page_cache"]}
    assert "torch_mmap" in mapping and not mapping & {"torch", "parallel", "raw"}
    assert "torch_mmap*" in done.stdout
    events = EventAccumulator(str(done.out / "tensorboard")).Reload()
    assert [point.step for point in events.Scalars("load/warm/bytes_per_s/parallel")] == [16, 17]

    assert "never replaces a file" in cli(*keys, "workload.keep=true", out=tmp_path / "2").stderr
    assert cli(*keys, "workload.generate=false", out=tmp_path / "3").code == 0
    assert kept == {path.name: path.read_bytes() for path in storage.iterdir()}


def test_tmpfs_is_not_called_cold_and_a_wrong_reader_is_caught(cli):
    own = "_target_:pipelines.load_pt,format:pt"
    readers = f"[raw,{{{own},name:mine}},{{{own},offset:1}}]"
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        done = cli(
            *SMALL,
            f"workload.dir={memory}",
            f"workload.readers={readers}",
            "workload.caches=[cold]",
        )
        assert not list(Path(memory).iterdir())
    timed = [load for load in done.records("load") if load["ready_s"]]
    assert {(load["reader"], load["cache"], load["fs_name"]) for load in timed} == {
        ("raw", "warm", "tmpfs"),
        ("mine", "warm", "tmpfs"),
    }
    assert "Not cold" in done.stdout
    assert done.code == 1
    assert "pipelines.load_pt misread" in done.one("summary")["error"]


def test_a_users_nested_checkpoint_is_read_by_the_readers_of_its_format(cli, storage):
    state = {
        "epoch": 3,
        "model": {"w": torch.rand(9, 9).T, "none": torch.empty(0), "one": torch.rand(9, 9)[:1, 3]},
        "steps": [torch.tensor(2)],
    }
    torch.save(state, storage / "last (1).PTH")
    done = cli(
        "workload=tensor_load", f"workload.path={storage}/last (1).PTH", "workload.repeats=1"
    )
    assert done.code == 0, done.stdout
    assert {load["reader"] for load in done.records("load")} == {"torch", "torch_mmap", "raw"}
    assert "not in their format: safetensors, parallel" in unwrapped(done.stdout)


def test_a_file_far_larger_than_its_tensors_is_told_of(cli, storage):
    torch.save({"row": torch.zeros(1000, 1000)[0]}, storage / "view.pt")
    done = cli("workload=tensor_load", f"workload.path={storage}/view.pt", "workload.repeats=1")
    (note,) = [each for each in done.records("note") if each["code"] == "file_slack"]
    assert "3.82 MiB, but its tensors are only 3.91 KiB" in note["message"]
    assert "tensor.clone()" in done.stdout


def test_a_trainers_folder_is_read_without_what_is_no_weights(cli, storage):
    weights = {"w": torch.rand(40, 40)}
    save_file(weights, storage / "model.safetensors")
    torch.save({"numpy": np.random.get_state()}, storage / "rng_state.pth")
    torch.save({"state": weights}, storage / "optimizer.pt")
    torch.save(argparse.Namespace(), storage / "options.pt")
    done = cli("workload=tensor_load", f"workload.path={storage}", "workload.repeats=1")
    assert done.code == 0, done.stdout
    assert {load["reader"] for load in done.records("load")} == {"safetensors", "parallel", "raw"}
    assert "weights: optimizer.pt, rng_state.pth" in unwrapped(done.stdout)
    assert "it holds a argparse.Namespace" in unwrapped(done.stdout)


def test_an_old_checkpoint_named_like_a_tar_file_is_read_by_the_readers_that_can(cli, storage):
    path = storage / "model_best.pth.tar"
    torch.save({"w": torch.rand(9)}, path, _use_new_zipfile_serialization=False)
    done = cli("workload=tensor_load", f"workload.path={path}", "workload.repeats=1")
    assert done.code == 0, done.stdout
    assert {load["reader"] for load in done.records("load")} == {"torch", "raw"}
    assert "cannot be mapped: torch_mmap" in unwrapped(done.stdout)
    path = path.rename(storage / "checkpoint-latest")
    assert checkpoint_files(path) == {"pt": [path]}


def test_a_pickle_of_more_than_tensors_is_never_loaded(cli, storage):
    torch.save({"args": argparse.Namespace()}, storage / "full.pt")
    done = cli("workload=tensor_load", f"workload.path={storage}/full.pt")
    assert done.code == 1
    assert "weights_only=True" in done.one("summary")["error"]
    assert "argparse.Namespace" in done.one("summary")["error"]


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("workload.begin=lots", "such as 1048576, 64KB or 1.5GiB"),
        ("workload.begin=1GB", "is less than workload.begin"),
        ("workload.end=500TB", "of RAM"),
        ("workload.readers=[torch,pickle]", "one of torch, torch_mmap"),
        ("workload.dir=/no/such/folder", "not a writable folder"),
        ("workload.generate=false", "cannot be read: No such file"),
        ("workload.path=STORAGE/cut.pt", "cut.pt is truncated"),
        ("workload.end=1GB", "free. Lower it"),
    ],
)
def test_a_wrong_request_is_refused_before_anything_is_written(
    cli, storage, monkeypatch, key, message
):
    torch.save(torch.zeros(1000), storage / "cut.pt")
    (storage / "cut.pt").write_bytes((storage / "cut.pt").read_bytes()[:2000])
    usage = shutil.disk_usage(storage)._replace(free=2**30)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    done = cli(
        "workload=tensor_load", f"workload.dir={storage}", key.replace("STORAGE", str(storage))
    )
    assert (done.code, done.out.exists()) == (2, False)
    assert message in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_generated_files_are_removed_however_the_run_ends(storage, tmp_path, number):
    process = start(tmp_path / "out", *SMALL, "workload.repeats=100000", f"workload.dir={storage}")
    wait_for(lambda: has_record(tmp_path / "out", "load"))
    assert list(storage.rglob("*.pt"))
    process.send_signal(number)
    finish(process, tmp_path / "out")
    wait_for(lambda: not list(storage.iterdir()))
