"""Classification with transforms.v2, and no workers."""

import torch
from torchvision import datasets
from torchvision.transforms import v2

from common import Clock, arguments

args = arguments(workers=0, batch_size=32)
transform = v2.Compose(
    [
        v2.RandomResizedCrop(224),
        v2.RandomHorizontalFlip(),
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
)
dataset = datasets.ImageFolder(args.data, transform)
loader = torch.utils.data.DataLoader(
    dataset, args.batch_size, shuffle=True, num_workers=args.workers
)
clock = Clock(args)
for _ in range(90):
    for _images, _labels in loader:
        clock.step()
