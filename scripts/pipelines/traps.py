"""`traps.py CASE FOLDER`: scripts on which a careless fix would change the data."""

import random
import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, default_collate
from torchvision import transforms, tv_tensors
from torchvision.transforms import v2

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def usual(*last):
    crop = transforms.RandomResizedCrop(32)
    return transforms.Compose(
        [crop, transforms.ToTensor(), *(last or [transforms.Normalize(MEAN, STD)])]
    )


class Photos(Dataset):
    def __init__(self, root, transform=None):
        self.files, self.transform = sorted(Path(root).rglob("*.jpg")), transform or usual()

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return self.transform(self.image(index)), index

    def image(self, index):
        return Image.open(self.files[index]).convert("RGB")


class Clamping(transforms.Normalize):
    def forward(self, tensor):
        return super().forward(tensor).clamp(-1, 1) - tensor.mean()


class FlipsItsLabel(Photos):
    def __getitem__(self, index):
        image, _ = super().__getitem__(index)
        return (image.flip(-1), -index) if image[0, 0, 0] > 0 else (image, index)


class RarelyErases(Photos):
    def __getitem__(self, index):
        image, _ = super().__getitem__(index)
        if index == len(self) - 1:
            image[:, :8] = 0
        return image, index


class WithBoxes(Photos):
    def __getitem__(self, index):
        image = self.image(index)
        top, left, height, width = transforms.RandomResizedCrop.get_params(image, (0.5, 1), (1, 1))
        mask = Image.new("L", image.size)
        mask.paste(1, (20, 20, 90, 90))
        crop = left, top, left + width, top + height
        box = (torch.tensor([20.0, 20, 90, 90]) - torch.tensor([left, top] * 2)) * 32 / width
        mask = torch.from_numpy(np.array(mask.crop(crop).resize((32, 32), Image.NEAREST)))
        image = transforms.ToTensor()(image.crop(crop).resize((32, 32), Image.BILINEAR))
        return {"image": image, "box": box, "mask": mask}


class Curriculum(Photos):
    """Its count only shows once it is large."""

    seen = 0

    def __getitem__(self, index):
        self.seen += 1
        return super().__getitem__(index)[0], index + self.seen // 100_000


class OwnGenerator(Photos):
    def __init__(self, root):
        super().__init__(root)
        self.generator = np.random.default_rng(0)

    def __getitem__(self, index):
        return super().__getitem__(index)[0], self.generator.random()


class Steered(Photos):
    """The loop changes it."""

    level = 0

    def __getitem__(self, index):
        return super().__getitem__(index)[0], self.level


class SteeredUnseen(Photos):
    depth = 0

    def __getitem__(self, index):
        return super().__getitem__(index)[0], self.depth


class Relabelled(Photos):
    """The loop changes its labels."""

    def __init__(self, root):
        super().__init__(root)
        self.labels = np.zeros(len(self))

    def __getitem__(self, index):
        return super().__getitem__(index)[0], self.labels[index]


class ReusesItsBuffer(Photos):
    buffer = torch.empty(3, 32, 32, dtype=torch.uint8)

    def __getitem__(self, index):
        self.buffer.copy_(transforms.PILToTensor()(self.image(index).resize((32, 32))))
        return transforms.ConvertImageDtype(torch.float32)(self.buffer), index


class Aliased(Dataset):
    """The loop changes `ids` in place, and counts on `tail` to follow."""

    def __len__(self):
        return 16

    def __getitem__(self, index):
        ids = torch.arange(index, index + 8)
        return {"ids": ids, "tail": ids[4:], "weight": torch.tensor([index / 2])}


class CentredRows(Dataset):
    """It takes a list of indices too, and then means something else."""

    rows = torch.arange(64.0).view(16, 4) ** 2

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] - self.rows[index].mean()


class CountsInAnArray(Photos):
    def __init__(self, root):
        super().__init__(root)
        self.visits = np.zeros(len(self), int)

    def __getitem__(self, index):
        self.visits[index] += 1
        return super().__getitem__(index)[0], self.visits[index] // 3


class SeedsItself(Photos):
    def __getitem__(self, index):
        torch.manual_seed(index)
        return super().__getitem__(index)


class TwoImages(Photos):
    """v2 flips both only if both are tv_tensors."""

    def __getitem__(self, index):
        to_floats = v2.Compose([v2.Resize((32, 32)), v2.ToImage(), v2.ToDtype(torch.float32, True)])
        first, second = (to_floats(self.image(each)) for each in (index, index - 1))
        noise = torch.randn_like(first) * isinstance(first, tv_tensors.Image)
        return *v2.RandomHorizontalFlip(1)(first, second), tv_tensors.wrap(noise, like=second)


def mix_up(samples):
    images, labels = default_collate(samples)
    return 0.7 * images + 0.3 * images.roll(1, 0), labels


def scale_in_place(batch, _dataset):
    batch[0].mul_(2)


def shift_ids(batch, _dataset):
    for sample in batch:
        sample["ids"] += 100


def steer(_batch, dataset):
    dataset.level += 1


def relabel(_batch, dataset):
    dataset.labels += 1


def steer_unseen(_batch, dataset):
    vars(dataset)["depth"] = dataset.depth + 1


# The dataset, the loader's own arguments, and what the loop does with a batch.
CASES = {
    "plain": (Photos, {}, None),
    "subclassed_transform": (lambda root: Photos(root, usual(Clamping(MEAN, STD))), {}, None),
    "changes_the_label": (FlipsItsLabel, {}, None),
    "rare_branch": (RarelyErases, {}, None),
    "collate_reads_floats": (Photos, {"collate_fn": mix_up}, None),
    "loop_in_place": (Photos, {}, scale_in_place),
    "boxes_and_masks": (WithBoxes, {}, None),
    "reused_buffer": (ReusesItsBuffer, {}, None),
    "aliased_tensors": (lambda _: Aliased(), {"collate_fn": list}, shift_ids),
    "batch_dependent_rows": (lambda _: CentredRows(), {}, None),
    "stateful": (Curriculum, {"num_workers": 0}, None),
    "own_generator": (OwnGenerator, {"num_workers": 0}, None),
    "steered_by_the_loop": (Steered, {"num_workers": 0}, steer),
    "steered_unseen": (SteeredUnseen, {"num_workers": 0}, steer_unseen),
    "relabelled": (Relabelled, {"num_workers": 0}, relabel),
    "counts_in_an_array": (CountsInAnArray, {"num_workers": 0}, None),
    "seeds_itself": (SeedsItself, {"num_workers": 0}, None),
    "two_images": (TwoImages, {}, None),
}


def loader_of(case, root):
    make, arguments, _ = CASES[case]
    return DataLoader(
        make(root), **{"batch_size": 4, "shuffle": True, "num_workers": 1} | arguments
    )


def batches(case, loader, epochs):
    for _ in range(epochs):
        for batch in loader:
            if in_the_loop := CASES[case][2]:
                in_the_loop(batch, loader.dataset)
            yield batch


if __name__ == "__main__":
    random.seed(0)
    train_loader = loader_of(*sys.argv[1:3])
    for _ in batches(sys.argv[1], train_loader, 10**6):
        time.sleep(0.0005)
