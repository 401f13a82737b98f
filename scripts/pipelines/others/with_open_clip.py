"""open_clip's WebDataset pipeline, on tar shards of 512x384 JPEGs with captions."""

import os

import shared_loop

os.environ["OPENCLIP_WDS_SAMPLE_SHUFFLE_SIZE"] = "1"  # its shuffle is seeded by the clock

import io
import tarfile
from argparse import Namespace

import numpy as np
import open_clip
import torch
from open_clip.model_traits import CLIP_TRAITS
from open_clip_train.data import get_wds_dataset
from PIL import Image

SHARDS, PER_SHARD = 4, 256


def generate(root):
    pictures = enumerate(shared_loop.scenes(SHARDS * PER_SHARD, 512, 384))
    for shard in range(SHARDS):
        with tarfile.open(root / f"{shard}.tar", "w") as tar:
            for _, (number, pixels) in zip(range(PER_SHARD), pictures, strict=False):
                Image.fromarray(pixels).save(jpeg := io.BytesIO(), "JPEG", quality=90)
                caption = f"a blurred view of {number} painted hills beside a quiet river at dawn"
                for kind, data in (("jpg", jpeg.getvalue()), ("txt", caption.encode())):
                    (member := tarfile.TarInfo(f"{number:06}.{kind}")).size = len(data)
                    tar.addfile(member, io.BytesIO(data))


def build(root, workers, transform=None):
    args = Namespace(
        train_data=f"{root}/{{0..{SHARDS - 1}}}.tar",
        train_num_samples=SHARDS * PER_SHARD,
        train_data_upsampling_factors=None,
        batch_size=64,
        workers=workers,
        world_size=1,
        seed=0,
        distributed=False,
    )
    transform = transform or open_clip.image_transform(224, is_train=True)
    options = {"tokenizer": open_clip.SimpleTokenizer(), "model_traits": CLIP_TRAITS}
    return get_wds_dataset(args, transform, is_train=True, **options).dataloader


def reference(root, workers):
    """Resizes with torch's kernel, which is only close, and sends bytes."""
    crop, *_, normalize = open_clip.image_transform(224, is_train=True).transforms

    def as_bytes(image):
        top, left, height, width = crop.get_params(image, crop.scale, crop.ratio)
        part = torch.from_numpy(np.array(image)[top : top + height, left : left + width].copy())
        options = {"mode": "bicubic", "antialias": True}
        return torch.nn.functional.interpolate(part.permute(2, 0, 1)[None], (224, 224), **options)[
            0
        ]

    mean, std = (torch.tensor(each).view(3, 1, 1) for each in (normalize.mean, normalize.std))
    loader = build(root, workers, as_bytes)
    loader.on_arrival = lambda b: b | {"image": b["image"].float().div_(255).sub_(mean).div_(std)}
    return loader


if __name__ == "__main__":
    shared_loop.main(generate, build, reference, step_s=0.03)
