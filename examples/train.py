"""An ordinary training script, which knows nothing of dlprof.

Its model is tiny, so that a CPU finishes a step about as quickly as a GPU would a real one's.
"""

import argparse
import time

import torch
from torch import nn
from torchvision import datasets, transforms


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("data")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--workers", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)

    transform = transforms.Compose(
        [
            transforms.RandomResizedCrop(224),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )
    dataset = datasets.ImageFolder(args.data, transform)
    loader = torch.utils.data.DataLoader(dataset, 32, shuffle=True, num_workers=args.workers)

    model = nn.Sequential(
        nn.Conv2d(3, 8, kernel_size=2, stride=16),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, len(dataset.classes)),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    for epoch in range(args.epochs):
        began = time.perf_counter()
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        rate = len(dataset) / (time.perf_counter() - began)
        print(f"epoch {epoch}: loss {loss.item():.2f}, {rate:.0f} images/s")


if __name__ == "__main__":
    main()
