"""A CPU-bound training script, and changes to it: `python changed.py DIR [CHANGE...]`.

DIR gets some JPEGs on first use. `SAMENESS` says what `dlprof prove` should make of each change.
"""

import os
import random
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

# What both sides have, what B has besides, and the truth.
SAMENESS = {
    "nothing": ("", "", "identical"),
    "more work": ("", "more_work", "identical"),
    "more workers, no augmentation": ("plain", "workers", "identical"),
    "more workers": ("", "workers", "equivalent"),
    "more workers, own generator": ("own_generator", "workers", "different"),
    "persistent workers": ("small", "persistent", "equivalent"),
    "another order": ("", "order", "equivalent"),
    "another order, last batch dropped in both": ("drop_last", "order", "equivalent"),
    "a stream, more workers": ("stream small", "workers", "equivalent"),
    "a long stream, more workers": ("stream", "workers", "equivalent"),
    "a reduced-size decode": ("", "draft rescale", "close"),
    "a reduced-size decode, more workers": ("", "draft rescale workers", "close"),
    "boxes not rescaled": ("", "draft", "different"),
    "swapped channels": ("", "bgr", "different"),
    "one wrong label in 50": ("", "label", "different"),
    "one wrong label in 50, more workers": ("", "label workers", "different"),
    "one damaged image in 50": ("", "damaged", "different"),
    "a dropped flip": ("", "no_flip", "different"),
    "a dropped faint noise": ("noise", "no_noise", "different"),
    "a dropped last batch": ("", "drop_last", "different"),
    "another dtype": ("", "half", "different"),
    "another mean": ("", "mean", "different"),
    "another caption": ("", "caption", "different"),
    "a shifted mask": ("", "mask", "different"),
    "sampling with replacement": ("", "replacement", "different"),
    "a stream that each worker reads whole": ("stream unsharded", "workers", "different"),
    "that with a reduced-size decode": ("stream unsharded", "draft rescale workers", "different"),
    "a stream, dropped flip, more workers": ("stream", "no_flip workers", "different"),
    "an epoch that persistent workers miss": ("small curriculum", "persistent", "different"),
    "noise from the system": ("entropy", "", "unknown"),
    "noise from the system in B": ("", "entropy", "unknown"),
    "an object that cannot be compared": ("opaque", "", "unknown"),
}
FILES, WIDTH, HEIGHT, SIDE, BATCH = 24, 512, 384, 64, 10


def photograph(seed):
    rng = np.random.default_rng(seed)
    layers = (
        Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8)).resize((WIDTH, HEIGHT))
        for side in (4, 24, 200)
    )
    pixels = sum(w * np.asarray(layer) for w, layer in zip((0.6, 0.3, 0.1), layers, strict=True))
    return Image.fromarray(pixels.astype(np.uint8))


def generate(root):
    root.mkdir(parents=True, exist_ok=True)
    for number in range(FILES):
        photograph(number).save(root / f"{number}.jpg", quality=90)


class Photos(Dataset):
    def __init__(self, root, changes):
        self.root, self.changes, self.epoch = root, changes, 0
        self.rng = np.random.default_rng(7)

    def __len__(self):
        return 65 if "small" in self.changes else 50_005

    def decode(self, index):
        image = Image.open(self.root / f"{index % FILES}.jpg")
        if "draft" in self.changes:
            image.draft("RGB", (WIDTH // 2, HEIGHT // 2))
        return image.width, image.convert("RGB").resize((SIDE, SIDE), Image.BILINEAR)

    def __getitem__(self, index):
        has = self.changes.__contains__
        self.calls = getattr(self, "calls", 0) + 1
        if has("twice") or (has("more_work") and self.calls % BATCH == 0):
            self.sample(index, is_flipped=False)
        draw = self.rng.random() if has("own_generator") else random.random()
        return self.sample(index, draw < 0.5 and not (has("no_flip") or has("plain")))

    def sample(self, index, is_flipped):
        has = self.changes.__contains__
        width, picture = self.decode(index)
        image = torch.from_numpy(np.array(picture)).permute(2, 0, 1) / 255
        if is_flipped:
            image = image.flip(-1)
        if has("bgr"):
            image = image.flip(0)
        if has("noise") and not has("no_noise"):
            image += 0.005 * torch.randn(image.shape)
        if has("entropy"):
            image += os.urandom(1)[0] / 1000
        if has("damaged") and index % 50 == 7:
            image[:, :12, :12] = 0
        image = (image - (0.48 if has("mean") else 0.45)) / 0.225
        mask = torch.zeros(1, SIDE, SIDE, dtype=torch.uint8)
        mask[:, 10 + has("mask") : 30, : index % SIDE] = 1
        label = index % 10 + (has("label") and index % 50 == 7) + has("curriculum") * self.epoch
        return {
            "image": image.half() if has("half") else image,
            "target": {
                "label": label,
                "box": np.float32([40, 30, 200, 100]) * SIDE / (WIDTH if has("rescale") else width),
                "mask": mask,
            },
            "caption": f"{'A' if has('caption') else 'a'} photo of <b>{index}</b>",
        }


class Stream(IterableDataset):
    def __init__(self, photos):
        self.photos = photos

    def __iter__(self):
        worker, indices = get_worker_info(), range(len(self.photos))
        if worker and "unsharded" not in self.photos.changes:
            indices = indices[worker.id :: worker.num_workers]
        return map(self.photos.__getitem__, indices)


def with_a_handle(samples):
    return torch.utils.data.default_collate(samples), object()


def loader_of(photos):
    has = photos.changes.__contains__
    order = {"shuffle": True}
    if has("order"):
        order["generator"] = torch.Generator().manual_seed(5)
    if has("replacement"):
        order = {"sampler": torch.utils.data.RandomSampler(photos, replacement=True)}
    if "RANK" in os.environ:
        order = {"sampler": torch.utils.data.DistributedSampler(photos)}
    return DataLoader(
        Stream(photos) if has("stream") else photos,
        batch_size=BATCH,
        num_workers=2 if has("workers") else 1,
        drop_last=has("drop_last"),
        persistent_workers=has("persistent"),
        collate_fn=with_a_handle if has("opaque") else None,
        multiprocessing_context="spawn" if has("spawn") else None,
        **({} if has("stream") else order),
    )


def main(root, *changes):
    if not Path(root).exists():
        generate(Path(root))
    if is_distributed := "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
    torch.set_num_threads(1)
    photos = Photos(Path(root), set(changes))
    loader, weight = loader_of(photos), torch.zeros(3, requires_grad=True)
    for photos.epoch in range(3):
        for batch in loader:
            images = (batch[0] if "opaque" in changes else batch)["image"]
            (images.float().mean((0, 2, 3)) @ weight).backward()
            if is_distributed:
                torch.distributed.all_reduce(weight.grad)
            if "crash" in changes:
                raise RuntimeError("the loss is not a number")


if __name__ == "__main__":
    main(*sys.argv[1:])
