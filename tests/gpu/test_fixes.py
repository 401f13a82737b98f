"""Fixes on a real GPU: pinned batches, images that arrive there, and whole scripts."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import dlprof
from dlprof.fixes import parse_fixes, plan
from dlprof.fixes.fixed_loader import make_fixed_loader

import traps
from support import records

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
SCRIPT = Path(__file__).with_name("programs") / "train.py"
ON_DEVICE = {"uint8_images": {"device": "cuda"}}
LONG_KERNEL = 200_000_000  # cycles, which take about 0.1 s


def pinning(images, *fixes):
    """With batches large enough to cross in a lent buffer."""
    steps = traps.usual()
    steps.transforms[0].size = (320, 320)
    loader = DataLoader(traps.Photos(images, steps), 4, num_workers=1, pin_memory=True)
    torch.manual_seed(0)
    return make_fixed_loader(loader, parse_fixes(list(fixes))) if fixes else loader


def assert_same_images(got, images):
    expected = [each for each, _ in pinning(images)]
    assert all(torch.equal(a.cpu(), b) for a, b in zip(got, expected, strict=True))


@pytest.mark.parametrize(
    "fixes", [["uint8_images"], ["one_buffer"], ["one_buffer", "uint8_images", "jpeg_rows"]]
)
def test_fixed_batches_are_the_same_and_still_pinned(images, fixes):
    batches = list(pinning(images, *fixes))
    assert all(each.is_pinned() for batch in batches for each in batch)
    assert_same_images([each for each, _ in batches], images)


def test_images_arrive_on_the_gpu_bit_for_bit(images):
    got = [each for each, _ in pinning(images, ON_DEVICE)]
    assert all(each.is_cuda for each in got)
    assert_same_images(got, images)


@pytest.mark.parametrize("is_behind", ["the step", "the side stream"])
def test_a_prefetcher_reads_arrived_images_on_its_own_stream(images, is_behind):
    side, got = torch.cuda.Stream(), []
    slow = side if is_behind == "the side stream" else torch.cuda.current_stream()
    for _ in range(2):  # the first time loads kernels and takes memory, which waits for the GPU
        got.clear()
        for batch in pinning(images, ON_DEVICE):
            with torch.cuda.stream(side):
                if slow is side:
                    torch.cuda._sleep(LONG_KERNEL)
                got.append(batch[0].cuda(non_blocking=True).clone())
            batch.clear()
            torch.full_like(got[-1], 7)  # the step takes memory that has been freed
            if slow is not side:
                torch.cuda._sleep(LONG_KERNEL)
        torch.cuda.synchronize()
        assert_same_images(got, images)


def python(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    assert (done.returncode, "probe failed" in done.stderr) == (0, False), done.stdout + done.stderr
    return done


def weights(done):
    (line,) = [each for each in done.stdout.splitlines() if each.startswith("weights")]
    return line


@pytest.mark.parametrize("how", ["plainly", "compiled", "over NCCL"])
def test_a_watched_script_trains_the_same_weights(images, tmp_path, port, how):
    torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
    script = [*torchrun * (how == "over NCCL"), SCRIPT, images, 2]
    script += ["--compile"] * (how == "compiled")
    watched = python("-m", "dlprof", "watch", "--out", tmp_path, "--", sys.executable, *script)
    assert weights(watched) == weights(python(*script))
    assert records(tmp_path, "verdict")[0]["basis"] == "device"


@pytest.mark.parametrize("how", ["plainly", "on the device", "compiled", "over NCCL"])
def test_a_script_is_fixed_in_its_own_loop_and_trains_the_same_weights(images, tmp_path, port, how):
    """Its loader pins its batches. Under torchrun, it has a rank on each of up to two GPUs."""
    torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
    torchrun += [f"--nproc-per-node={min(2, torch.cuda.device_count())}"]
    script = [*torchrun * (how == "over NCCL"), SCRIPT, images]
    flags = ["--compile"] * (how == "compiled")
    options = ["--allow=identical", "--epochs=1", *["--on-device=cuda"] * (how == "on the device")]
    fix = ["-m", "dlprof", "fix", *options, "--budget=200s", "--out", tmp_path]
    python(*fix, "--", sys.executable, *script, 10**6, *flags)
    assert "uint8_images" in [each.name for each in plan.read(tmp_path)[0].fixes]
    assert records(tmp_path, "proof")[0]["sameness"] == "identical"
    (remedy,) = records(tmp_path, "remedy")
    assert remedy["starts"] == 1 and "in your own loop" in remedy["message"]
    applied = python("-m", "dlprof", "apply", tmp_path, "--", sys.executable, *script, 2, *flags)
    assert "uint8_images" in applied.stderr
    assert weights(applied) == weights(python(*script, 2, *flags))


def test_a_dataset_on_the_gpu_is_fixed_without_a_fork():
    loader = DataLoader(TensorDataset(torch.rand(50_000, 16, device="cuda")), 512, shuffle=True)
    (entry,) = dlprof.fix(loader, step_time=0.0005).entries
    assert [each.name for each in entry.fixes] == ["whole_batch"]
