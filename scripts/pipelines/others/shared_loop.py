"""The training loop, clock and data that the pipelines on other people's dataset code share.

Each pipeline has a `generate(root)`, and a `build(root, workers)` and `reference(root, workers)`
that return a loader. The reference is a model-written fix for that pipeline alone.
"""

import argparse
import hashlib
import multiprocessing
import os
import random
import shutil
import tempfile
import time
from pathlib import Path

for switch in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "YOLO_OFFLINE", "NO_ALBUMENTATIONS_UPDATE"):
    os.environ[switch] = "1"

import numpy as np  # noqa: E402
import torch  # noqa: E402
from PIL import Image  # noqa: E402

KEPT = Path(tempfile.gettempdir(), f"dlprof-reference-{os.getpid()}")


def scene(width, height, seed, grain=4):
    """Return pixels with coarse shapes and fine noise, which compress as a photograph does."""
    rng, total = np.random.default_rng(seed), np.zeros((height, width, 3), np.float32)
    for cell, weight in ((128, 0.6), (24, 0.25), (5, 0.15)):
        coarse = rng.integers(0, 256, (height // cell + 2, width // cell + 2, 3), np.uint8)
        total += weight * np.asarray(Image.fromarray(coarse).resize((width, height)))
    total += rng.normal(0, grain, (height, width, 1))
    return total.clip(0, 255).astype(np.uint8)


def scenes(count, width, height, grain=4):
    """Yield distinct pictures, which are a few scenes shifted by different amounts."""
    few = [scene(width, height, seed, grain) for seed in range(8)]
    for number in range(count):
        yield np.roll(few[number % 8], (number // 8 // width, number // 8), (0, 1))


def kept_array(name, make):
    """For references: return `make()`, from a mapped file after the first time."""
    if not (file := KEPT / f"{name}.npy").exists():
        np.save(draft := KEPT / f"{os.getpid()}.npy", make())
        draft.rename(file)
    return np.asarray(np.load(file, mmap_mode="c"))


def evict(folder):
    os.sync()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def tensors_in(batch):
    if isinstance(batch, torch.Tensor):
        yield batch.as_subclass(torch.Tensor)
    elif hasattr(batch, "keys"):
        for key in sorted(batch.keys()):
            yield from tensors_in(batch[key])
    elif isinstance(batch, list | tuple):
        for part in batch:
            yield from tensors_in(part)


def main(generate, build, reference, step_s):
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    parser.add_argument("--reference", action="store_true")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--evict", action="store_true", help="the cache, before each epoch")
    args = parser.parse_args()
    if not (done := args.data / "done").exists():
        args.data.mkdir(parents=True, exist_ok=True)
        maker = multiprocessing.get_context("fork").Process(target=generate, args=(args.data,))
        maker.start()  # its libraries' threads must not be there when workers fork
        maker.join()
        assert not maker.exitcode
        done.touch()
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    if args.reference:
        KEPT.mkdir()
        torch.set_num_threads(1)
    train_loader = (reference if args.reference else build)(args.data.absolute(), args.workers)
    finish, checksum = getattr(train_loader, "on_arrival", None), hashlib.sha256()
    for _ in range(args.epochs):
        if args.evict:
            evict(Path(os.environ["DLPROF_SAMPLE_CACHE"]))
        began = time.perf_counter()
        for batch in train_loader:
            for tensor in tensors_in(finish(batch) if finish else batch):
                values = tensor.numpy()
                checksum.update(f"{values.dtype}{values.shape}".encode())
                checksum.update(values.flat[:: 1 + values.size // 997].tobytes())
            time.sleep(step_s)
        print("epoch_s", time.perf_counter() - began, flush=True)
    print("checksum", checksum.hexdigest()[:16])
    if args.reference:
        shutil.rmtree(KEPT)
