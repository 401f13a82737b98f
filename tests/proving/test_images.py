import io

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageFilter

from dlprof.analysis.sameness import images

import changed

MEAN, STD = (
    np.float32([[[0.485]], [[0.456]], [[0.406]]]),
    np.float32([[[0.229]], [[0.224]], [[0.3]]]),
)
PHOTO = changed.photograph(0)


def normalised(image, resample=Image.BILINEAR):
    pixels = np.asarray(image.resize((96, 96), resample), np.float32).transpose(2, 0, 1)
    return ((pixels / 255 - MEAN) / STD)[None]


def recompressed(image):
    image.save(file := io.BytesIO(), "JPEG", quality=80)
    return Image.open(file)


def erased(image):
    (image := image.copy()).paste(0, (100, 100, 160, 150))
    return image


@pytest.mark.parametrize(
    ("other", "change"),
    [
        (normalised(PHOTO, Image.BICUBIC), None),
        (normalised(recompressed(PHOTO)), None),
        (normalised(PHOTO.reduce(2)), None),
        (normalised(ImageEnhance.Brightness(PHOTO).enhance(1.03)), "mean moves"),
        (normalised(PHOTO.filter(ImageFilter.GaussianBlur(12))), ""),
        (normalised(PHOTO.transform(PHOTO.size, Image.AFFINE, (1, 0, 4, 0, 1, 0))), ""),
        (normalised(erased(PHOTO)), ""),
        (normalised(PHOTO.rotate(180)), "more than resampling"),
        (normalised(PHOTO) * np.nan, "not numbers"),
    ],
    ids=range(9),
)
def test_only_resampling_is_close(other, change):
    scale = images.scale_of("batch[0]", [ours := normalised(PHOTO)])
    found = images.change_between(scale.grey_levels(ours), scale.grey_levels(other))
    assert found is None if change is None else change in found


def test_a_grey_level_is_known_through_any_normalisation():
    scale = images.scale_of("batch[0]", [normalised(PHOTO)])
    assert scale.step.ravel() == pytest.approx(1 / 255 / STD.ravel(), rel=0.01)


def test_masks_and_features_are_no_images():
    mask = (np.arange(4096).reshape(1, 1, 64, 64) % 20).astype(np.uint8)
    assert images.scale_of("batch[1]", [mask]) is None
    heat = np.exp(-np.square(np.mgrid[-9:9:64j, -8:10:64j]).sum(axis=0))[None, None]
    assert images.scale_of("batch[1]", [heat]) is None
    assert images.scale_of("batch['depth']", [normalised(PHOTO)]) is None
    assert images.as_frames(np.ones((80, 300), np.float32), "torch.float32") is None
    assert images.as_frames(np.ones((3, 64, 64), np.int64), "torch.int64") is None
    assert images.as_frames(np.ones((3, 16, 32, 32), np.uint8), "").shape == (16, 3, 32, 32)


def test_small_values_are_judged_on_their_own_scale():
    density = np.random.default_rng(0).random((1, 1, 64, 64)) / 500
    scale = images.scale_of("batch[1]", [density])
    assert images.change_between(scale.grey_levels(density), scale.grey_levels(0 * density))
