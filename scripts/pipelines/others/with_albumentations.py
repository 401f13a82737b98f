"""Segmentation with albumentations, on PNGs of 2048x1024 that OpenCV reads."""

import shared_loop

# isort: split
import albumentations as A
import cv2
import numpy as np
import torch
from albumentations.pytorch import ToTensorV2

SAMPLES = 96


def generate(root):
    for number, pixels in enumerate(shared_loop.scenes(SAMPLES, 2048, 1024, grain=1)):
        cv2.imwrite(f"{root}/{number}.png", pixels)
        cv2.imwrite(f"{root}/{number}_mask.png", cv2.blur(pixels[..., 1], (63, 63)) // 13)


def augmentations():
    return [
        A.RandomCrop(512, 512),
        A.HorizontalFlip(),
        A.Affine(scale=(0.8, 1.25), rotate=(-10, 10), p=0.5),
        A.RandomBrightnessContrast(),
        A.HueSaturationValue(p=0.3),
    ]


class Segmentation(torch.utils.data.Dataset):
    def __init__(self, root, steps, samples=SAMPLES):
        self.root, self.transform, self.samples = root, A.Compose(steps, seed=0), samples

    def __len__(self):
        return self.samples

    def __getitem__(self, index):
        image = cv2.cvtColor(cv2.imread(f"{self.root}/{index}.png"), cv2.COLOR_BGR2RGB)
        mask = cv2.imread(f"{self.root}/{index}_mask.png", cv2.IMREAD_GRAYSCALE)
        sample = self.transform(image=image, mask=mask)
        return sample["image"], sample["mask"].long()


def build(root, workers):
    dataset = Segmentation(root, [*augmentations(), A.Normalize(), ToTensorV2()])
    return torch.utils.data.DataLoader(dataset, 8, True, num_workers=workers)


class DecodedOnce(Segmentation):
    def __getitem__(self, index):
        image, mask = (
            shared_loop.kept_array(
                name, lambda n=name, f=flag: cv2.imread(f"{self.root}/{n}.png", f)
            )
            for name, flag in (
                (index, cv2.IMREAD_COLOR_RGB),
                (f"{index}_mask", cv2.IMREAD_GRAYSCALE),
            )
        )
        sample = self.transform(image=image, mask=mask)
        return torch.tensor(sample["image"]), torch.tensor(sample["mask"])


def reference(root, workers):
    """Decodes each PNG once, and sends bytes."""
    cv2.setNumThreads(0)
    loader = torch.utils.data.DataLoader(
        DecodedOnce(root, augmentations()), 8, True, num_workers=workers
    )
    normalize = A.Normalize()

    def widen(batch):
        images = np.stack([normalize.apply(each) for each in batch[0].numpy()])
        return torch.from_numpy(images).permute(0, 3, 1, 2), batch[1].long()

    loader.on_arrival = widen
    return loader


if __name__ == "__main__":
    shared_loop.main(generate, build, reference, step_s=0.04)
