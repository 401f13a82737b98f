"""CUDA and NCCL start in a trial run, and its ranks end together."""

import shutil
import sys
from pathlib import Path

import pytest
import torch

from dlprof.sandbox import kernel

import support
import warm
from trees import state_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
LOOPBACK = "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
TORCHRUN = f"-m torch.distributed.run --nproc-per-node=gpu {LOOPBACK}"


@pytest.mark.parametrize(
    ("launcher", "flags"),
    [("", ""), ("", "--compile"), (TORCHRUN, "")],
    ids=["cuda", "compiled", "nccl"],
)
def test_training_runs_protected(launcher, flags, cli, images, tmp_path, monkeypatch):
    assert kernel.why_unavailable() is None
    (project := tmp_path / "project").mkdir()
    shutil.copy(Path(__file__).with_name("programs") / "train.py", project)
    shutil.copytree(images, project / "images")
    monkeypatch.chdir(project)
    monkeypatch.setenv(warm.MARK, str(out := tmp_path / "out"))
    before, line = state_of(project), f"{sys.executable} {launcher} train.py images 1000 {flags}"
    line = f"nvidia-smi > gpus.txt && {line}"
    done = cli("prove", f"--out={out}", "--budget=1s", "--samples=64", line, line)
    assert (done.code, done.one("proof")["sameness"]) == (0, "identical"), done.stdout
    assert "private copy" in done.stderr and state_of(project) == before
    assert not [each for each in support.strays(out) if "train.py" in each.cmdline()]
