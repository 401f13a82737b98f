"""Hugging Face's datasets and Accelerate, as in their image classification examples."""

from pathlib import Path

import datasets
import torch
from accelerate import Accelerator
from torchvision.transforms import (
    Compose,
    Normalize,
    RandomHorizontalFlip,
    RandomResizedCrop,
    ToTensor,
)

from common import Clock, arguments

args = arguments(workers=0, batch_size=32)
augment = Compose(
    [RandomResizedCrop(224), RandomHorizontalFlip(), ToTensor(), Normalize([0.5] * 3, [0.5] * 3)]
)


def preprocess(examples):
    examples["pixel_values"] = [augment(image.convert("RGB")) for image in examples["image"]]
    return examples


def collate(examples):
    return {
        "pixel_values": torch.stack([example["pixel_values"] for example in examples]),
        "labels": torch.tensor([example["label"] for example in examples]),
    }


files = sorted(Path(args.data).rglob("*.jpg"))
columns = {"image": list(map(str, files)), "label": [int(file.parent.name) for file in files]}
dataset = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
train_dataloader = torch.utils.data.DataLoader(
    dataset.with_transform(preprocess),
    args.batch_size,
    shuffle=True,
    collate_fn=collate,
    num_workers=args.workers,
)
train_dataloader = Accelerator(cpu=True).prepare(train_dataloader)
clock = Clock(args)
for _ in range(90):
    for _batch in train_dataloader:
        clock.step()
