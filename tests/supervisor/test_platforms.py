"""An imitation of other systems, which shows that dlprof's own fallbacks work and no more."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import distributed

from dlprof.supervisor.nodes import local
from dlprof.system import machine
from dlprof.watching.one_rank import run_as_one_rank

from support import QUICK, run, unwrapped


@pytest.fixture
def elsewhere(tmp_path):
    paths = [str(Path(__file__).with_name("not_linux")), os.environ.get("PYTHONPATH", "")]
    return lambda *keys: run(
        tmp_path / "out", *keys, cold=True, PYTHONPATH=os.pathsep.join(filter(None, paths))
    )


@pytest.mark.slow
def test_a_run_works_and_says_what_it_could_not_measure(elsewhere):
    done = elsewhere("loader.num_workers=1", "loader.batch_size=2", "measure.cache=cold", *QUICK)
    assert done.code == 0, done.stderr
    assert done.one("loader")["start_method"] == "spawn"
    assert done.one("summary")["samples_per_s"] and done.records("stage")
    assert done.one("summary")["peak_memory_bytes"] is None
    for expected in ("does not report PSS", "has no /proc", "be cold"):
        assert expected in unwrapped(done.stdout).replace("is not cold", "be cold")


def test_fork_is_refused(elsewhere):
    done = elsewhere("mp_context=fork")
    assert (done.code, "spawn" in done.stderr) == (2, True)


@pytest.mark.slow
def test_checkpoints_load_and_nothing_is_passed_off_as_cold(elsewhere, tmp_path):
    done = elsewhere("workload=tensor_load", "workload.end=1MB", f"workload.dir={tmp_path}")
    assert done.code == 0, done.stderr
    assert {each["error"] for each in done.records("load")} == {None}
    assert "cold" not in {each["cache"] for each in done.records("load")}
    assert "cold" in done.stdout


def test_windows_is_not_asked_for_what_only_linux_has(monkeypatch, tmp_path):
    joined = []
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(sys, "meta_path", sys.meta_path[:])
    for name in ("spawn", "start_processes"):
        monkeypatch.setattr(torch.multiprocessing, name, None)
    monkeypatch.delattr(distributed, "HashStore")
    monkeypatch.setattr(distributed, "is_nccl_available", lambda: False)
    monkeypatch.setattr(
        distributed, "init_process_group", lambda backend, **_: joined.append(backend)
    )
    monkeypatch.setattr(machine, "sys", SimpleNamespace(platform="win32"))
    run_as_one_rank(Path(__file__), tmp_path, is_distributed=False)
    distributed.init_process_group("nccl")
    assert joined == ["gloo"]
    assert "GLOO_SOCKET_IFNAME" not in os.environ | local._variables(0, range(2), 2)
