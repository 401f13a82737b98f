"""Small images, decoded once into one tensor, as for MNIST or CIFAR."""

from pathlib import Path

import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms import functional

from common import Clock, arguments

args = arguments(workers=0, batch_size=512)
files = sorted(Path(args.data).rglob("*.jpg"))[:256]
images = torch.stack(
    [functional.to_tensor(Image.open(f).convert("L").resize((16, 16))) for f in files]
)
dataset = TensorDataset(images.repeat(200, 1, 1, 1), torch.arange(256 * 200) % 10)
loader = DataLoader(dataset, args.batch_size, shuffle=True, num_workers=args.workers)
clock = Clock(args, step_s=0.0005)
for _ in range(10_000):
    for _images, _labels in loader:
        clock.step()
