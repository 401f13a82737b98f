"""python small_files.py ROOT SIDE: times an epoch of each loader that its input names."""

import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, RandomSampler

FILES = 20_000


def generate(root):
    pixels = np.random.default_rng(0).integers(0, 256, (FILES, 32, 32, 3), np.uint8)
    for side in ("plain", "protected"):
        (root / "logs" / side).mkdir(parents=True)
    for number, image in enumerate(pixels):
        (folder := root / "data" / "train" / str(number % 100)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number}.jpg")


class Files(Dataset):
    def __init__(self, root, read):
        self.paths, self.read = sorted(map(str, root.glob("data/*/*/*.jpg"))), read

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.read(self.paths[index]), index


def decoded(path):
    return torch.from_numpy(np.array(Image.open(path)))


def only_read(path):
    with open(path, "rb") as file:
        return len(file.read())


def in_pieces(path):
    return list(decoded(path))


# How a sample is read, the workers, and the samples in an epoch.
LOADERS = {
    "32-pixel JPEGs": (decoded, 0, 1024),
    "32-pixel JPEGs, 2 workers": (decoded, 2, 2048),
    "33 tensors a batch, 2 workers": (in_pieces, 2, 512),
    "files that are only read": (only_read, 0, 8192),
}


def main(root):
    (root / "logs" / sys.argv[2] / "train").mkdir(exist_ok=True)  # named as the data's folder is
    torch.set_num_threads(1)
    loaders = {}
    for name, (read, workers, samples) in LOADERS.items():
        sampler = RandomSampler(data := Files(root, read), True, samples)
        loaders[name] = DataLoader(
            data, 32, sampler=sampler, num_workers=workers, persistent_workers=bool(workers)
        )
    for line in sys.stdin:
        began = time.perf_counter()
        for _ in loaders[line.strip()]:
            pass
        print(time.perf_counter() - began, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
