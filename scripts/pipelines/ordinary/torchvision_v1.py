"""ImageNet classification, as torchvision's users have always written it."""

import torch
from torchvision import datasets, transforms

from common import Clock, arguments

args = arguments(workers=1, batch_size=32)
normalize = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
augment = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
centre = [transforms.Resize(256), transforms.CenterCrop(224)]
train_set, val_set = (
    datasets.ImageFolder(args.data, transforms.Compose([*steps, transforms.ToTensor(), normalize]))
    for steps in (augment, centre)
)
train_loader = torch.utils.data.DataLoader(
    train_set, args.batch_size, shuffle=True, num_workers=args.workers
)
val_loader = torch.utils.data.DataLoader(val_set, args.batch_size, num_workers=args.workers)
clock = Clock(args)
for _ in range(90):
    for _images, _labels in train_loader:
        clock.step()
    with torch.no_grad():
        for _images, _labels in val_loader:
            pass
