"""Every path that only a GPU takes. `make test-gpu` runs these; other runs hide the GPUs."""

import io
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

import dlprof
from dlprof.device import DeviceChoice

from support import QUICK, custom, records, run

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
needs_two = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
PINNED = ("dataset=synthetic", "dataset.sleep_time=0", "loader.pin_memory=true", *QUICK)


def test_a_batch_is_pinned_moved_and_timed(tmp_path):
    done = run(tmp_path, *PINNED, "device=cuda", "workload.step_time=0.005")
    assert done.code == 0, done.stderr
    assert done.one("handover")["pin_s"] > 0
    assert done.one("summary")["transfer_mean_s"] > 0
    assert done.one("summary")["step_mean_s"] >= 0.004


def test_nothing_is_pinned_for_the_cpu(tmp_path):
    assert run(tmp_path, *PINNED, "device=cpu").one("loader")["pin_memory"] is False


def test_a_model_trains_and_gets_its_ceiling(tmp_path):
    done = run(tmp_path, "workload=train", "workload.amp=true", "dataset.pipeline=fast", *QUICK)
    assert done.code == 0, done.stderr
    assert done.one("ceiling")["cached_samples_per_s"] > 0


def test_profile_moves_batches():
    loader = DataLoader(torch.zeros(64, 1024), 8, pin_memory=True)
    assert dlprof.profile(loader, device="cuda", epochs=1).tables.result.transfer_mean_s[0] > 0


def test_a_packed_sequence_moves():
    moved = DeviceChoice("cuda").open().move(pack_sequence([torch.ones(2), torch.ones(3)], False))
    assert (moved.data.is_cuda, moved.batch_sizes.is_cuda) == (True, False)


def test_pinned_memory_is_in_the_total(tmp_path):
    done = run(tmp_path, *custom("Pins", megabytes=400), "loader.num_workers=1", *QUICK)
    assert done.one("summary")["memory_increase_bytes"] > 400 << 20


@pytest.fixture
def weights(tmp_path):
    tensors = {"odd": torch.rand(3), "count": torch.tensor(7), "large": torch.rand(5_000_001)}
    save_file(tensors, tmp_path / "w.safetensors")
    return tmp_path / "w.safetensors", tensors


@pytest.mark.parametrize("pin", [True, False])
def test_loaded_tensors_are_aligned_and_save_alone(weights, pin):
    loaded = dlprof.load_tensors(weights[0], "cuda", pin)
    assert all(torch.equal(loaded[name].cpu(), each) for name, each in weights[1].items())
    assert all(each.data_ptr() % 16 == 0 for each in loaded.values())
    torch.save(loaded, io.BytesIO())
    torch.save(loaded["odd"], alone := io.BytesIO())
    assert alone.tell() < 4096


def test_every_reader_loads_to_the_gpu(tmp_path):
    keys = ["workload.end=16MB", "workload.repeats=1", f"workload.dir={tmp_path}", "device=cuda"]
    done = run(tmp_path / "out", "workload=tensor_load", *keys)
    assert {(each["device"], each["error"]) for each in done.records("load")} == {("cuda:0", None)}


def watched(out, program):
    command = [
        sys.executable,
        "-m",
        "dlprof",
        "watch",
        "--full",
        "--out",
        out,
        "--",
        sys.executable,
    ]
    done = subprocess.run([*command, "-c", program], capture_output=True, text=True)
    assert (done.returncode, "probe failed" in done.stderr) == (0, False), done.stderr
    return done.stdout


TRAINS = """
import gc, torch
from torch.utils.data import DataLoader
x, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
loader = DataLoader(range(200), num_workers=1, worker_init_fn=lambda _: gc.collect())
for epoch in range(2):
    for nth, _ in enumerate(batches := iter(loader)):
        x += 1
        torch.cuda._sleep(2_000_000)
        if (epoch, nth) == (1, 100):
            with torch.cuda.graph(graph):
                next(batches)
                x *= 2
graph.replay()
print(x[0].item())
"""


def test_watching_survives_forks_and_a_graph_capture(tmp_path):
    assert watched(tmp_path, TRAINS) == "800.0\n"
    assert records(tmp_path, "verdict")[0]["basis"] == "device"


def test_watching_makes_no_context(tmp_path):
    program = "import torch; torch.cuda.init(); list(torch.utils.data.DataLoader(range(9)))\n"
    assert watched(tmp_path, program + "print(torch._C._cuda_hasPrimaryContext(0))") == "False\n"


@needs_two
def test_loading_to_another_gpu_makes_no_context_on_the_first(weights):
    program = (
        f"import dlprof, torch; torch.cuda.set_device(1); dlprof.load_tensors('{weights[0]}', 1)\n"
    )
    program += "assert not torch._C._cuda_hasPrimaryContext(0)"
    subprocess.run([sys.executable, "-c", program], check=True)


@needs_two
def test_two_ranks_train_over_nccl(tmp_path):
    done = run(tmp_path, "workload=train", "ranks=2", "dataset.pipeline=fast", *QUICK)
    assert (done.code, len(done.records("rank")) >= 2) == (0, True), done.stderr
