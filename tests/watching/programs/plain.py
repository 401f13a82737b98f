"""A seeded training script, with validation in mid-epoch, a checkpoint and an early break."""

import argparse
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader


class Noise:
    def __init__(self, length):
        self.length, self.transforms = length, [torch.sin, torch.cos]

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(0.004)  # the slow line
        sample = torch.rand(4) + index
        for transform in self.transforms:
            sample = transform(sample)
        return sample


def stack(samples):
    return torch.stack(samples)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--trained", type=Path)
    parser.add_argument("--end", default="0")
    options = parser.parse_args()
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    train_loader = DataLoader(Noise(400), 8, shuffle=True, num_workers=1, collate_fn=stack)
    val_loader = DataLoader(Noise(12), 4)
    with torch.no_grad():
        print(sum(model(batch).sum() for batch in val_loader).item(), flush=True)
    for epoch in range(options.epochs):
        for step, batch in enumerate(train_loader):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            time.sleep(0.6 if (epoch, step) == (0, 30) else 0.01)
            if options.trained:
                options.trained.touch()
            if (epoch, step) == (0, 10):
                print(sum(model(batch).sum() for batch in val_loader).item())
            if (epoch, step) == (1, 24):
                break
    print(model.weight.tolist(), torch.rand(1).item(), __name__, sys.argv[1:], sys.stdin.read())
    sys.exit(int(options.end))


if __name__ == "__main__":
    main()
