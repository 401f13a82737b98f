"""Tensors that travel as bytes, and the quicker kernels, against the code as it was written."""

import os

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate
from torchvision import transforms, tv_tensors
from torchvision.transforms import v2

from dlprof.datasets.sample_data import synthetic_photo
from dlprof.fixes import parse_fixes
from dlprof.fixes.fixed_loader import make_fixed_loader
from dlprof.fixes.handover.buffers import Arrival
from dlprof.fixes.images import kernels
from dlprof.fixes.images.deferred import LookupTable, Pending, is_deferred
from dlprof.trial.switching.survey import survey

from support import profile
from traps import MEAN, STD

SHIFT = torch.tensor(MEAN)


class Pictures(Dataset):
    def __init__(self, finish):
        self.finish = finish

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.finish(synthetic_photo(48, 40, index))


class Batches(IterableDataset):
    def __init__(self, finish):
        self.pictures = Pictures(finish)

    def __iter__(self):
        for start in (0, 4):
            yield default_collate([self.pictures[start + nth] for nth in range(4)])


def batches(loader, *fixes):
    torch.manual_seed(0)
    return list(make_fixed_loader(loader, parse_fixes(list(fixes))))


def suggested(loader):
    found = survey(loader, profile())
    assert not found["failures"]
    return [each["fix"] for each in found["candidates"]]


def after(*steps):
    return lambda pixels: transforms.Compose(steps)(Image.fromarray(pixels))


def with_albumentations(pixels):
    import albumentations as A
    from albumentations.pytorch import ToTensorV2

    steps = A.Compose([A.RandomCrop(36, 36), A.Normalize(), ToTensorV2()], seed=int(pixels.sum()))
    sample = steps(image=pixels, mask=pixels[..., 0] // 20)
    return sample["image"], sample["mask"].long()


ENDINGS = {
    "cast": lambda p: torch.from_numpy(p).permute(2, 0, 1).float() / 255,
    "division": lambda p: (torch.from_numpy(p) / 255.0).type(torch.float32).permute(2, 0, 1),
    "channels last": lambda p: torch.from_numpy(p).to(torch.float32).div_(255).sub_(SHIFT),
    "by channel": lambda p: (torch.from_numpy(p).movedim(2, 0).half() - SHIFT[:, None, None]) * 2,
    "mask": lambda p: torch.from_numpy(p[..., 0]).long(),
    "swapped channels": lambda p: (torch.from_numpy(p).float() - SHIFT).flip(2)[4:, :, 1:],
    "v1 crop": after(
        transforms.ToTensor(),
        transforms.Normalize(MEAN, STD),
        transforms.RandomCrop(33),
        transforms.RandomHorizontalFlip(),
    ),
    "v2 crop": after(
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.RandomCrop(33),
        v2.RandomVerticalFlip(),
        v2.Normalize(MEAN, STD),
    ),
    "albumentations": with_albumentations,
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_it_leaves_as_bytes_and_arrives_as_it_was(ending):
    ENDINGS[ending](synthetic_photo(48, 40, 0))  # so that its library is imported
    loader = DataLoader(Pictures(ENDINGS[ending]), 4, num_workers=1)
    assert "uint8_images" in suggested(loader)
    torch.testing.assert_close(
        batches(loader, "uint8_images"), batches(loader), rtol=0, atol=0, check_stride=True
    )


def test_a_stream_that_makes_its_own_batches_sends_bytes_too():
    loader = DataLoader(Batches(ENDINGS["cast"]), None, num_workers=1)
    assert "uint8_images" in suggested(loader)
    torch.testing.assert_close(batches(loader, "uint8_images"), batches(loader), rtol=0, atol=0)


def test_a_subclass_keeps_its_type_through_a_hooked_method():
    loader = DataLoader(
        Pictures(lambda p: type(tv_tensors.Mask(p[..., 0]).to(torch.int64)).__name__), num_workers=1
    )
    assert batches(loader, "uint8_images") == batches(loader) == [["Mask"]] * 8


STEPS = [
    lambda x: x / 255,
    lambda x: x.mul_(2),
    lambda x: 1 - x,
    lambda x: x - torch.arange(x.shape[-1]) / 7,
    lambda x: x.sub_(torch.arange(x.shape[0]).view(-1, *[1] * (x.ndim - 1))),
    lambda x: x.clamp(min=3),
    lambda x: x.double(),
    lambda x: x.float(),
    lambda x: x.transpose(0, -1),
    lambda x: x[..., 1:] if x.shape[-1] > 1 else x,
    lambda x: x[0] if x.ndim > 1 else x,
    lambda x: x[None],
    lambda x: x[[0, 0]],
    lambda x: x.flip(0),
    lambda x: x.flip(-1),
    lambda x: x.contiguous(),
    lambda x: x.clone(),
    lambda x: x.reshape(-1),
    lambda x: x.reshape(1, *x.shape),
    lambda x: torch.stack([x, x]),
    lambda x: x.sqrt_(),
]


@settings(max_examples=400, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 9)), max_size=7))
def test_no_code_can_tell_a_deferred_tensor_or_its_views_from_real_ones(program):
    pixels = torch.arange(60, dtype=torch.uint8).view(3, 4, 5)
    table = LookupTable(torch.arange(256.0)[None], None)
    sides = [pixels.float()], [Pending(pixels, table, Arrival())]
    for step, place in program:
        for tensors in sides:
            tensors.append(step(tensors[-1 - place % len(tensors)]))
    for real, ours in zip(*sides, strict=True):
        assert ours.is_contiguous() == real.is_contiguous()
        ours = ours.computed() if type(ours) is Pending else ours
        torch.testing.assert_close(ours, real, rtol=0, atol=0, equal_nan=True)


def test_crops_and_flips_never_make_the_floats():
    table = LookupTable(torch.rand(3, 256), 0)
    image = Pending(torch.zeros(3, 9, 9, dtype=torch.uint8), table, Arrival())
    assert is_deferred(transforms.RandomCrop(4)(image).flip(-1)) and is_deferred(image)


@pytest.mark.parametrize("library", [transforms, v2])
def test_jitter_from_tables_is_exact(library):
    finish = after(library.ColorJitter(0.9, 0.9, 0.4, 0.5), transforms.PILToTensor())
    loader = DataLoader(Pictures(finish), 4, num_workers=1)
    (fix,) = parse_fixes([{"jitter_tables": {"hue": True}}])
    fix.install(loader, [fix])  # which builds the tables once, for all workers
    assert {"jitter_tables": {"hue": True}} in suggested(loader)
    ours = batches(loader, {"jitter_tables": {"hue": True}})
    torch.testing.assert_close(ours, batches(loader), rtol=0, atol=0)
    assert kernels.colour_table("RGB", "HSV")[0x0000FF] == 0xFFFF00


CLOSE = {
    "v1 blur": ("separable_blur", after(transforms.ToTensor(), transforms.GaussianBlur(23))),
    "v2 blur": ("separable_blur", after(v2.GaussianBlur((9, 23)), transforms.ToTensor())),
    "v1 floats": ("uint8_resize", after(transforms.ToTensor(), transforms.Resize((21, 23)))),
    "v2 floats": (
        "uint8_resize",
        after(v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.RandomResizedCrop(21)),
    ),
    "Pillow": ("uint8_resize", after(transforms.Resize((21, 23)), transforms.ToTensor())),
}


@pytest.mark.parametrize("case", CLOSE)
def test_a_close_kernel_is_within_a_grey_level(case):
    fix, finish = CLOSE[case]
    loader = DataLoader(Pictures(finish), 4, num_workers=1)
    assert fix in suggested(loader)
    torch.testing.assert_close(batches(loader, fix), batches(loader), rtol=0, atol=1.01 / 255)


def test_a_kernel_that_nothing_uses_is_not_suggested():
    names = str(suggested(DataLoader(np.zeros((8, 40, 40), "u1"), 4, num_workers=1)))
    assert not any(each in names for each in ("jitter", "blur", "resize", "uint8"))


@pytest.mark.parametrize("last", [v2.ToPureTensor(), v2.functional.hflip])
def test_an_image_has_the_type_that_it_would_have(last):
    steps = after(v2.ToImage(), v2.ToDtype(torch.float32, scale=True), last)
    loader = DataLoader(Pictures(steps), 4, num_workers=1, collate_fn=list)
    ours, theirs = (batches(loader, *fixes)[0][0] for fixes in (["uint8_images"], []))
    assert type(ours) is type(theirs) and ours.equal(theirs)


def test_a_mask_keeps_its_soft_edges_when_images_are_resized_as_bytes():
    def soft(pixels):
        mask = torch.from_numpy(pixels[..., 0] // 128)[None, None].float()
        return torch.nn.functional.interpolate(mask, (17, 17), mode="bilinear")

    loader = DataLoader(Pictures(soft), 4, num_workers=1)
    torch.testing.assert_close(batches(loader, "uint8_resize"), batches(loader), rtol=0, atol=0)
