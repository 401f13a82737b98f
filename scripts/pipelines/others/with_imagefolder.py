"""torchvision's ImageFolder with RandomResizedCrop, on JPEGs of 500x375."""

import shared_loop

# isort: split
import torch
from PIL import Image
from torchvision import datasets, transforms

SAMPLES = 2560


def generate(root):
    for number, pixels in enumerate(shared_loop.scenes(SAMPLES, 500, 375)):
        (folder := root / str(number % 8)).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.jpg", quality=90)


def build(root, workers):
    steps = [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
    dataset = datasets.ImageFolder(root, transforms.Compose(steps))
    return torch.utils.data.DataLoader(dataset, 32, True, num_workers=workers)


if __name__ == "__main__":
    shared_loop.main(generate, build, None, step_s=0.005)
