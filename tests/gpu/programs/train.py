"""`train.py FOLDER EPOCHS [--compile]`: deterministic training, which prints its last weights."""

import os
import sys

import torch
from torch import distributed, nn
from torch.utils.data import DataLoader, RandomSampler
from torchvision import datasets, transforms

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.use_deterministic_algorithms(True)
torch.manual_seed(0)
torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))

model = nn.Sequential(nn.Conv2d(3, 8, 16, 16), nn.Dropout(), nn.Flatten(), nn.Linear(1568, 2))
optimizer = torch.optim.SGD(model.cuda().parameters(), lr=0.001)
forward = torch.compile(model, mode="reduce-overhead") if "--compile" in sys.argv else model
if distributed.is_torchelastic_launched():
    distributed.init_process_group("nccl")
    forward = nn.parallel.DistributedDataParallel(forward)

steps = [transforms.RandomResizedCrop(224), transforms.ToTensor(), transforms.Normalize(0.4, 0.3)]
dataset = datasets.ImageFolder(sys.argv[1], transforms.Compose(steps))
sampler = RandomSampler(dataset, replacement=True, num_samples=1024)
train_loader = DataLoader(dataset, 16, sampler=sampler, num_workers=2, pin_memory=True)

for _ in range(int(sys.argv[2])):
    for images, labels in train_loader:
        images, labels = images.cuda(non_blocking=True), labels.cuda(non_blocking=True)
        optimizer.zero_grad()
        (forward(images)[:, 0] - labels).abs().mean().backward()
        optimizer.step()
if os.environ.get("RANK", "0") == "0":
    print("weights", model[0].weight.double().sum().item())
if distributed.is_initialized():
    distributed.destroy_process_group()
