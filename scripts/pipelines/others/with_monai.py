"""MONAI's recipe for CT volumes of 256x256x72 in .nii.gz files, with four patches from each."""

import shared_loop

# isort: split
import nibabel
import numpy as np
from monai import data, transforms, utils

VOLUMES, KEYS = 16, ["image", "label"]


def generate(root):
    x, y, z = np.meshgrid(*(np.linspace(-1, 1, n) for n in (256, 256, 72)), indexing="ij")
    for number, pixels in enumerate(shared_loop.scenes(VOLUMES, 256, 256)):
        organ = (x - 0.2 - number / 80) ** 2 / 0.04 + y**2 / 0.06 + z**2 / 0.09 < 1
        tissue = 2.0 * pixels[..., :1] - 240 + np.random.default_rng(number).normal(0, 15, x.shape)
        image = np.where(x**2 / 0.72 + y**2 / 0.42 < 1, tissue + 90 * organ, -1000)
        for key, voxels in zip(KEYS, (image.astype("i2"), organ.astype("u1")), strict=True):
            volume = nibabel.Nifti1Image(voxels, np.diag([-1.4, -1.4, 4, 1]))
            nibabel.save(volume, root / f"{key}{number}.nii.gz")


def build(root, workers, kind=data.Dataset, **options):
    utils.set_determinism(0)
    steps = [
        transforms.LoadImaged(KEYS),
        transforms.EnsureChannelFirstd(KEYS),
        transforms.ScaleIntensityRanged("image", -57, 164, 0.0, 1.0, clip=True),
        transforms.CropForegroundd(KEYS, "image", allow_smaller=True),
        transforms.Orientationd(KEYS, "RAS"),
        transforms.Spacingd(KEYS, (1.5, 1.5, 2.0), mode=("bilinear", "nearest")),
        transforms.RandCropByPosNegLabeld(
            KEYS, "label", (96, 96, 96), num_samples=4, image_key="image"
        ),
    ]
    files = [{key: f"{root}/{key}{number}.nii.gz" for key in KEYS} for number in range(VOLUMES)]
    dataset = kind(files, transforms.Compose(steps), **options)
    return data.DataLoader(dataset, batch_size=2, shuffle=True, num_workers=workers)


def reference(root, workers):
    """MONAI's own switch, which keeps all before the first random transform."""
    return build(root, workers, data.PersistentDataset, cache_dir=shared_loop.KEPT)


if __name__ == "__main__":
    shared_loop.main(generate, build, reference, step_s=0.05)
