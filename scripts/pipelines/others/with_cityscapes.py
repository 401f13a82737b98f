"""torchvision's Cityscapes, with v2's transforms on the image and its mask together."""

import shared_loop

# isort: split
import numpy as np
import torch
from PIL import Image
from torchvision import datasets, tv_tensors
from torchvision.transforms import v2

SAMPLES = 96
WIDEN = [
    v2.ToDtype(torch.float32, scale=True),
    v2.Normalize([0.29, 0.33, 0.28], [0.19, 0.19, 0.19]),
]


def generate(root):
    images, masks = (root / part / "train" / "town" for part in ("leftImg8bit", "gtFine"))
    for folder in (images, masks):
        folder.mkdir(parents=True)
    for number, pixels in enumerate(shared_loop.scenes(SAMPLES, 2048, 1024, grain=1)):
        Image.fromarray(pixels).save(images / f"{number}_leftImg8bit.png", compress_level=1)
        mask = Image.fromarray(pixels[::32, ::32, 0] // 8).resize((2048, 1024), 0)
        mask.save(masks / f"{number}_gtFine_labelIds.png")


class Joint:
    def __init__(self, last):
        self.halve = v2.Resize((512, 1024))
        self.both = v2.Compose([v2.RandomCrop(384), v2.RandomHorizontalFlip()])
        self.image = v2.Compose([v2.PILToTensor(), *last])

    def __call__(self, image, mask):
        image, mask = self.halve(image), mask.resize((1024, 512), Image.Resampling.NEAREST)
        return self.augment(image, mask)

    def augment(self, image, mask):
        image, mask = self.both(image, tv_tensors.Mask(mask))
        return self.image(image), self.widen(mask.data[0])

    def widen(self, mask):
        return mask.long()


def build(root, workers):
    dataset = datasets.Cityscapes(root, target_type="semantic", transforms=Joint(WIDEN))
    return torch.utils.data.DataLoader(dataset, 8, True, num_workers=workers)


class HalvedOnce(datasets.Cityscapes):
    def __getitem__(self, index):
        def kept(name, file, smoothing):
            make = lambda: np.asarray(Image.open(file).resize((1024, 512), smoothing))  # noqa: E731
            return Image.fromarray(shared_loop.kept_array(name, make))

        image = kept(index, self.images[index], Image.Resampling.BILINEAR)
        mask = kept(f"mask{index}", self.targets[index][0], Image.Resampling.NEAREST)
        return self.transforms.augment(image, mask)


def reference(root, workers):
    """Keeps the halved images and masks, and sends bytes."""
    (joint := Joint([])).widen = torch.clone
    dataset = HalvedOnce(root, target_type="semantic", transforms=joint)
    loader = torch.utils.data.DataLoader(dataset, 8, True, num_workers=workers)
    loader.on_arrival = lambda batch: (WIDEN[1](WIDEN[0](batch[0])), batch[1].long())
    return loader


if __name__ == "__main__":
    shared_loop.main(generate, build, reference, step_s=0.02)
