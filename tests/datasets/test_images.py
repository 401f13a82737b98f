import shutil
import subprocess
import sys

import pytest
import torch
from PIL import Image
from torchvision import datasets, transforms

from dlprof.datasets import sample_data
from dlprof.datasets.images import SUFFIXES
from dlprof.errors import ConfigError, DataError

from support import build_dataset


def folder(root, *overrides):
    return build_dataset(*overrides, root=root)


def test_the_standard_pipeline_is_torchvisions_to_the_bit(images):
    normalise = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor(), normalise]
    theirs, ours = datasets.ImageFolder(images, transforms.Compose(steps)), folder(images)
    assert ours.samples == theirs.samples
    assert all(torch.equal(ours[n][0], theirs[n][0]) for n in range(12))


@pytest.mark.parametrize("pipeline", ["standard", "fast"])
@pytest.mark.parametrize(
    ("resolution", "size"), [(64, (64, 64)), ("376x512", (376, 512)), ("native", (400, 270))]
)
def test_the_output_follows_the_resolution(images, pipeline, resolution, size):
    dataset = folder(images, f"dataset.resolution={resolution}", f"dataset.pipeline={pipeline}")
    assert dataset[0][0].shape == (3, *size)


@pytest.mark.parametrize("resolution", [224, 56])
def test_the_fast_pipeline_shows_the_same_picture(images, resolution):
    standard = folder(images, f"dataset.resolution={resolution}")
    fast = folder(images, f"dataset.resolution={resolution}", "dataset.pipeline=fast")
    for index in range(12):
        assert fast[index][0].dtype is torch.uint8
        levels = (fast.dlprof_on_device(fast[index])[0] - standard[index][0]).abs() * 0.226 * 255
        assert levels.mean() < 6


def test_the_fast_pipeline_refuses_transforms_that_it_would_ignore(images):
    with pytest.raises(Exception, match="They are: ToTensor"):
        folder(
            images,
            "dataset.pipeline=fast",
            "dataset.transforms=[{_target_:torchvision.transforms.ToTensor}]",
        )


def test_copies_are_deep(images):
    dataset = folder(images, "dataset.copies=3")
    assert len(dataset) == 36
    assert dataset.samples[0] == dataset.samples[12]
    assert dataset.samples[0][0] is not dataset.samples[12][0]


@pytest.mark.parametrize("pipeline", ["standard", "fast"])
def test_a_flat_folder_as_people_have_it(tmp_path, pipeline):
    for name, mode in {"a.JPG": "L", "b.jpeg": "CMYK", "c.png": "RGBA", "d.gif": "P"}.items():
        Image.new(mode, (50, 40)).save(tmp_path / name)
    (tmp_path / "__MACOSX").mkdir()
    for junk in ("._a.JPG", "__MACOSX/a.jpg", "notes.txt"):
        (tmp_path / junk).write_text("junk")
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "e.jpg").symlink_to(tmp_path / "a.JPG")
    dataset = folder(tmp_path, f"dataset.pipeline={pipeline}")
    assert [
        (image.shape, label) for image, label in map(dataset.__getitem__, range(len(dataset)))
    ] == [((3, 224, 224), 0)] * 5


@pytest.mark.parametrize("pipeline", ["standard", "fast"])
@pytest.mark.parametrize(("kept", "why"), [(0, "not an image"), (2000, "truncated")])
def test_a_damaged_image_is_named(images, tmp_path, pipeline, kept, why):
    (tmp_path / "bad.jpg").write_bytes((images / "cats/00.jpg").read_bytes()[:kept])
    with pytest.raises(DataError, match=f"bad.jpg: .*{why}"):
        folder(tmp_path, f"dataset.pipeline={pipeline}")[0]


GENERATOR = """
import time
from dlprof.datasets.sample_data import generate_once
def generate(folder):
    print("generating"); time.sleep(1); (folder / "last").touch()
assert (generate_once("set", generate) / "last").exists()
"""


def test_two_runs_that_start_together_generate_once(tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/left-by-a-killed-run").touch()
    options = {"env": {"DLPROF_CACHE": str(tmp_path)}, "stdout": subprocess.PIPE}
    runs = [subprocess.Popen([sys.executable, "-c", GENERATOR], **options) for _ in range(2)]
    assert sorted(run.communicate()[0] for run in runs) == [b"", b"generating\n"]
    assert [run.returncode for run in runs] == [0, 0]
    assert not (tmp_path / "set/left-by-a-killed-run").exists()


def test_an_unusable_cache_folder_is_a_clear_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("DLPROF_CACHE", str(tmp_path / "file"))
    with pytest.raises(ConfigError, match="DLPROF_CACHE"):
        sample_data.generate_once("set", shutil.rmtree)


def test_rarer_formats_are_read_and_those_that_cannot_be_are_told_of(tmp_path):
    formats = {".jfif": "JPEG"} | ({".avif": "AVIF"} if ".avif" in SUFFIXES else {})
    for suffix, kind in formats.items():
        Image.new("RGB", (300, 300)).save(tmp_path / f"a{suffix}", kind)
    for name in ("b.HEIC", "c.heic", "labels.txt"):
        (tmp_path / name).touch()
    dataset = build_dataset(root=tmp_path)
    assert [image.shape for image, _ in dataset] == [(3, 224, 224)] * len(formats)
    assert "left out: 2 .heic." in dataset.dlprof_notes[0]
