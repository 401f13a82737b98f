"""timm's dataset and its default training transforms, with ColorJitter, on JPEGs of 1024x768."""

import shared_loop

# isort: split
import numpy as np
import timm.data
import torch
from PIL import Image

SAMPLES = 640


def generate(root):
    for number, pixels in enumerate(shared_loop.scenes(SAMPLES, 1024, 768)):
        (folder := root / str(number % 8)).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.jpg", quality=90)


def build(root, workers):
    dataset = timm.data.ImageDataset(str(root), transform=timm.data.create_transform(224, True))
    return torch.utils.data.DataLoader(dataset, 32, True, num_workers=workers)


class DecodedOnce(timm.data.ImageDataset):
    def __getitem__(self, index):
        path, label = self.reader.samples[index]
        pixels = shared_loop.kept_array(index, lambda: np.asarray(Image.open(path).convert("RGB")))
        return self.transform(Image.fromarray(pixels)), label


def reference(root, workers):
    """Decodes each JPEG once, and sends bytes, as timm's own prefetcher would."""
    transform = timm.data.create_transform(224, True, use_prefetcher=True)
    loader = torch.utils.data.DataLoader(
        DecodedOnce(str(root), transform=transform), 32, True, num_workers=workers
    )
    normalize = timm.data.create_transform(224, True).transforms[-1]
    mean, std = normalize.mean.view(3, 1, 1), normalize.std.view(3, 1, 1)
    loader.on_arrival = lambda batch: (batch[0].float().div_(255).sub_(mean).div_(std), batch[1])
    return loader


if __name__ == "__main__":
    shared_loop.main(generate, build, reference, step_s=0.02)
