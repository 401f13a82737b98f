"""Detection on small images: a batch is a list of images, and a dict of tensors for each."""

from pathlib import Path

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import functional

from common import Clock, arguments


class Objects(Dataset):
    def __init__(self, root):
        self.files = sorted(Path(root).rglob("*.jpg"))

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        image = Image.open(self.files[index]).convert("RGB")
        count = 1 + index % 7
        corners = torch.arange(count * 2.0).view(count, 2)
        target = {
            "boxes": torch.cat([corners, corners + 20], dim=1),
            "labels": torch.arange(count),
            "area": torch.full([count], 400.0),
            "iscrowd": torch.zeros(count, dtype=torch.bool),
            "image_id": torch.tensor([index]),
        }
        return functional.to_tensor(image), target


def collate(batch):
    return tuple(zip(*batch, strict=True))


if __name__ == "__main__":
    args = arguments(workers=2, batch_size=16)
    loader = DataLoader(
        Objects(args.data), args.batch_size, True, num_workers=args.workers, collate_fn=collate
    )
    clock = Clock(args)
    for _ in range(90):
        for _images, _targets in loader:
            clock.step()
