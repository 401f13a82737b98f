"""torchvision's PCAM, which opens its two HDF5 files for every 96x96 patch."""

import shared_loop

# isort: split
import h5py
import numpy as np
import torch
from PIL import Image
from torchvision import datasets, transforms

SAMPLES = 8192
FLIPS = [transforms.RandomHorizontalFlip(), transforms.RandomVerticalFlip()]


def file_of(root, name):
    return root / "pcam" / f"camelyonpatch_level_2_split_train_{name}.h5"


def generate(root):
    (root / "pcam").mkdir()
    patches = np.stack(list(shared_loop.scenes(SAMPLES, 96, 96)))
    for name, values in (("x", patches), ("y", patches[:, :1, :1, :1] % 2)):
        with h5py.File(file_of(root, name), "w") as file:
            file[name] = values


def build(root, workers):
    dataset = datasets.PCAM(root, transform=transforms.Compose([*FLIPS, transforms.ToTensor()]))
    return torch.utils.data.DataLoader(dataset, 128, True, num_workers=workers)


class OpenedOnce(torch.utils.data.Dataset):
    def __init__(self, root):
        self.root, self.patches = root, None
        self.transform = transforms.Compose([*FLIPS, transforms.PILToTensor()])
        with h5py.File(file_of(root, "y")) as file:
            self.labels = file["y"][:, 0, 0, 0].tolist()

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        if self.patches is None:
            self.patches = h5py.File(file_of(self.root, "x"))["x"]
        return self.transform(Image.fromarray(self.patches[index])), self.labels[index]


def reference(root, workers):
    """Opens the patches once in each worker, reads the labels once, and sends bytes."""
    loader = torch.utils.data.DataLoader(OpenedOnce(root), 128, True, num_workers=workers)
    loader.on_arrival = lambda batch: (batch[0].float().div_(255), batch[1])
    return loader


if __name__ == "__main__":
    shared_loop.main(generate, build, reference, step_s=0.01)
