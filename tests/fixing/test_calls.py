"""The call cache and hoisting, on real workers and libraries, against the plain loader."""

import copy
import functools
import io
import json
import os
import random
import tarfile
import time
import zipfile
from pathlib import Path

import cv2
import h5py
import numpy as np
import pytest
import soundfile
import torch
import yaml
from cv2 import imread
from PIL import Image, ImageFile, ImageOps
from torch.utils.data import DataLoader, Dataset, IterableDataset

from dlprof.datasets.sample_data import synthetic_photo
from dlprof.fixes import notices, parse_fixes
from dlprof.fixes.cache import choosing as sample_choosing
from dlprof.fixes.cache import codec
from dlprof.fixes.calls import choosing, hoisting, serving
from dlprof.fixes.fixed_loader import make_fixed_loader
from dlprof.fixes.notices import ledger
from dlprof.fixes.state import files
from dlprof.instrument.objects.generators import reseed
from dlprof.instrument.objects.pieces import pieces_of
from dlprof.storage import store
from dlprof.trial.switching.survey import survey

from support import Tally, profile

COUNT = 4
hits = Tally()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Times play no part: all that repeats is offered, and no hit is made again."""
    monkeypatch.setenv("DLPROF_SAMPLE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    monkeypatch.setattr(files, "SETTLED_NS", 0)
    monkeypatch.setattr(notices, "_said", set())
    monkeypatch.setattr("dlprof.fixes.cache.checks.CHECKS_APART_S", 1e9)
    monkeypatch.setattr(choosing, "SAVED_SHARE", -1e9)
    monkeypatch.setattr(choosing, "FUNCTION_SHARE", 2)
    for name, value in {"CHEAP_S": 0, "WORTH_THE_DISK": 0}.items():
        monkeypatch.setattr(sample_choosing, name, value)
    find = serving.CallStore.find

    def counted(self, call):
        if (entry := find(self, call)) and entry.frame:
            hits.add()
        return entry

    monkeypatch.setattr(serving.CallStore, "find", counted)
    cv2.setNumThreads(0)
    return tmp_path / "cache"


class Stateful(Dataset):
    """It counts and draws, so that no whole sample could be cached."""

    def __init__(self, read):
        self.read, self.served = read, 0

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        self.served += 1
        return self.read(index), self.served, random.random()


def contents(batches):
    reseed(0)
    return [[piece for piece, _ in pieces_of(batch, 2)] for batch in batches]


def loader_of(read, **options):
    dataset = read if isinstance(read, Dataset) else Stateful(read)
    return DataLoader(dataset, 2, **{"num_workers": 1, "collate_fn": list} | options)


def cached(*calls):
    return {"call_cache": {"calls": list(calls)}}


def served(loader, *fixes):
    """The hits of an epoch with the fixes. It has the plain loader's batches."""
    expected = contents(loader)
    hits.take()
    assert contents(make_fixed_loader(loader, parse_fixes(list(fixes)))) == expected
    return hits.take()


def found(loader, name="call_cache"):
    survey_ = survey(loader, profile())
    assert not survey_["failures"]
    return next((each for each in survey_["candidates"] if name in each["fix"]), None)


def calls_in(loader, name="call_cache"):
    return (each := found(loader, name)) and each["fix"][name]["calls"]


def size_of(cache):
    return sum(each.size_bytes for each in store.cache_dirs(cache))


def written(folder, suffix, write, size=(64, 48)):
    paths = [str(folder / f"{number}{suffix}") for number in range(COUNT)]
    for number, path in enumerate(paths):
        write(path, synthetic_photo(*size, number))
    return paths


def with_facts(value):
    """What code could learn about a result, besides its numbers. It is then written to."""
    if isinstance(value, np.ndarray):
        facts = repr((type(value), value.dtype, value.strides, value.flags["W"]))
        value[...] += 1
    elif isinstance(value, torch.Tensor):
        facts = repr((type(value), value.dtype, value.stride()))
        value.add_(1)
    else:
        facts = repr(value)
    return value if isinstance(value, np.ndarray | torch.Tensor) else 0, facts


def write_nifti(path, pixels):
    import nibabel

    (volume := nibabel.Nifti1Image(pixels.astype("i2"), np.eye(4))).header.set_slope_inter(0.5, 3)
    nibabel.save(volume, path)


def write_h5(path, pixels):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=pixels, compression="gzip")


def read_h5(path):
    with h5py.File(path) as file:
        return file["x"][3:20]


def write_sound(path, pixels):
    soundfile.write(path, pixels.reshape(-1) / 256, 8000)


def write_text(dump):
    return lambda path, pixels: Path(path).write_text(dump({"rows": pixels[:4].tolist()}))


def write_table(path, pixels):
    Path(path).write_text("a,b,c\n" + "".join(f"{a},{b / 7},x{c}\n" for a, b, c in pixels[0]))


def write_video(path, pixels):
    import av

    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", 8, width=64, height=48)
        for shift in range(6):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(pixels, shift, 1))))
        file.mux(stream.encode())


def library(name):
    return __import__(name, fromlist=["_"])


def from_its_file(path):
    with open(path) as file:
        return yaml.safe_load(file), file.read()


READERS = {
    "cv2.imread": (".png", cv2.imwrite, lambda p: imread(p, cv2.IMREAD_GRAYSCALE)),
    "cv2.imdecode": (".jpg", cv2.imwrite, lambda p: cv2.imdecode(np.fromfile(p, "u1"), 1)),
    "torchvision.read_image": (
        ".png",
        cv2.imwrite,
        lambda p: library("torchvision.io").read_image(p),
    ),
    "torchcodec.decode_image": (
        ".jpg",
        cv2.imwrite,
        lambda p: library("torchcodec.decoders").decode_image(Path(p).read_bytes()),
    ),
    "torchcodec.AudioDecoder.get_samples_played_in_range": (
        ".flac",
        write_sound,
        lambda p: (
            library("torchcodec.decoders").AudioDecoder(p, sample_rate=4000).get_all_samples().data
        ),
    ),
    "nibabel.ArrayProxy._get_unscaled": (
        ".nii.gz",
        write_nifti,
        lambda p: library("nibabel").load(p).get_fdata(),
    ),
    "numpy.NpzFile.__getitem__": (
        ".npz",
        lambda path, pixels: np.savez_compressed(path, x=np.asfortranarray(pixels)),
        lambda p: np.load(p)["x"],
    ),
    "h5py.Dataset.__getitem__": (".h5", write_h5, read_h5),
    "soundfile.read": (".flac", write_sound, lambda p: soundfile.read(p, dtype="float32")[0]),
    "json.loads": (".json", write_text(json.dumps), lambda p: json.loads(Path(p).read_text())),
    "yaml.load": (".yaml", write_text(yaml.dump), from_its_file),
    "numpy.loadtxt": (".txt", lambda path, pixels: np.savetxt(path, pixels[0]), np.loadtxt),
    "pandas.read_csv": (".csv", write_table, lambda p: library("pandas").read_csv(p).to_csv()),
}


@pytest.mark.slow
@pytest.mark.table
@pytest.mark.parametrize("name", READERS)
def test_a_reader_is_found_served_and_never_stale(name, tmp_path):
    suffix, write, read = READERS[name]
    paths = written(tmp_path, suffix, write)
    read(paths[0])
    loader = loader_of(lambda index: with_facts(read(paths[index])))
    assert name in calls_in(loader)
    first, second, third = (served(loader, cached(name)) for _ in range(3))
    assert first == 0 and second == third >= COUNT
    write(paths[1], synthetic_photo(64, 48, 99))
    assert served(loader, cached(name)) == second * (COUNT - 1) / COUNT


@pytest.mark.slow
def test_resampling_is_cached_by_the_sound_that_it_is_given(tmp_path):
    import soxr

    paths = written(tmp_path, ".flac", write_sound)
    loader = loader_of(lambda i: soxr.resample(soundfile.read(paths[i])[0] * 2, 8000, 6000))
    assert (calls := calls_in(loader)) == ["soundfile.read", "soxr.resample"]
    assert [served(loader, cached(*calls)) for _ in range(2)] == [0, 2 * COUNT]


class HoldsAReader:
    reader = cv2.imread

    def __call__(self, path):
        return self.reader(path)


@pytest.mark.parametrize(
    "hold",
    [
        HoldsAReader,
        lambda: functools.partial(cv2.imread, flags=0),
        lambda: functools.partial(cv2.imread),
        lambda: lambda path, read=cv2.imread: read(path),
        lambda: (lambda read: lambda path: read(path))(cv2.imread),
        lambda: (lambda table: lambda path: table["png"](path))({"png": cv2.imread}),
    ],
)
def test_a_native_reader_is_reached_however_it_is_held(hold, tmp_path):
    paths, read = written(tmp_path, ".png", cv2.imwrite), hold()
    loader = loader_of(lambda index: copy.deepcopy(read)(paths[index]))
    assert [served(loader, cached("cv2.imread")) for _ in range(2)] == [0, COUNT]


def rotated():
    (exif := Image.Exif())[274] = 6
    return exif


FORMATS = {
    "JPEG": ("RGB", "JPEG", {"exif": rotated()}),
    "CMYK": ("CMYK", "JPEG", {}),
    "PNG": ("RGBA", "PNG", {"exif": rotated()}),
    "palette": ("P", "PNG", {"transparency": 3}),
    "one bit": ("1", "PNG", {}),
    "16 bits": ("I;16", "PNG", {}),
    "WebP": ("RGB", "WEBP", {}),
    "AVIF": ("RGB", "AVIF", {}),
    "TIFF": ("RGB", "TIFF", {"compression": "tiff_lzw"}),
    "JPEG 2000": ("L", "JPEG2000", {}),
    "GIF": ("P", "GIF", {}),
}
IMAGE_USES = [
    lambda i: i.convert("RGB").resize((20, 20)),
    lambda i: (i.convert("RGB"), i.paste(0, (0, 0, 9, 9)), i)[::2],
    lambda i: ImageOps.exif_transpose(i),
    lambda i: (grey := i.convert("L"), grey.putpalette(range(255, 0, -1)), grey.convert("RGB"))[2],
    lambda i: (i.thumbnail((16, 16)), i)[1] if i.mode != "I;16" else 0,
    lambda i: (i.load(), repr((i.info, i.format, i.fp, i.readonly, i.tile, i.getpalette())), i)[1:],
]
PILLOWS = ["PIL.Image.load", "PIL.Image.load > PIL.Image.convert"]
PILLOWS += [f"{PILLOWS[1]} > PIL.Image.resize"]


@pytest.mark.slow
@pytest.mark.parametrize("calls", [PILLOWS[:1], PILLOWS])
@pytest.mark.parametrize("kind", FORMATS)
def test_pillows_images_are_as_pillow_gives_them(kind, calls, tmp_path):
    mode, name, options = FORMATS[kind]

    def write(path, pixels):
        image = Image.fromarray(pixels)
        (image.convert("L") if mode == "I;16" else image).convert(mode).save(path, name, **options)

    paths = written(tmp_path, "", write)
    loader = loader_of(lambda index: [use(Image.open(paths[index])) for use in IMAGE_USES])
    served(loader, cached(*calls))
    assert served(loader, cached(*calls)) >= 3 * COUNT


def test_a_damaged_or_turned_image_is_as_without_the_cache(tmp_path, monkeypatch):
    paths = written(tmp_path, ".jpg", cv2.imwrite)
    os.truncate(paths[0], 900)
    Image.fromarray(synthetic_photo(9, 7, 0)).save(
        paths[1], "TIFF", exif=rotated(), compression="tiff_lzw"
    )

    def read(index):
        try:
            return ImageOps.exif_transpose(Image.open(paths[index])).convert("RGB")
        except OSError:
            return "skipped"

    for is_allowed in (True, True, False):
        monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", is_allowed)
        served(loader_of(read), cached(*PILLOWS))


def test_only_the_end_of_a_chain_of_pillows_is_stored(tmp_path, cache):
    paths = written(tmp_path, ".jpg", cv2.imwrite, (640, 480))

    def read(index):
        small = Image.open(paths[index]).convert("RGB").resize((32, 32))
        return small.resize((random.randrange(8, 4000), 8))

    candidate = found(loader := loader_of(read))
    assert candidate["fix"] == cached(*PILLOWS) and candidate["sample_bytes"] < 20_000
    assert "Image.open(source).copy().convert('RGB').resize((32, 32))" in candidate["by_hand"]
    assert [served(loader, candidate["fix"]) for _ in range(2)] == [0, COUNT]
    assert size_of(cache) < 100_000


SHRUNK = ["cv2.imread", "cv2.imread > cv2.cvtColor", "cv2.imread > cv2.cvtColor > cv2.resize"]
LARGE = (800, 480)


def test_a_large_array_that_is_only_passed_on_is_neither_stored_nor_decoded(tmp_path, cache):
    paths = written(tmp_path, ".png", cv2.imwrite, LARGE)

    def read(index):
        image = cv2.cvtColor(cv2.imread(paths[index]), cv2.COLOR_BGR2RGB)
        height, width = image.shape[:2]
        return with_facts(cv2.resize(image, (width // 20, height // 20))), type(image) is np.ndarray

    assert calls_in(loader := loader_of(read)) == SHRUNK
    assert [served(loader, cached(*SHRUNK)) for _ in range(2)] == [0, COUNT]
    assert size_of(cache) < 100_000


@pytest.mark.slow
def test_albumentations_is_cached_up_to_its_first_random_transform(tmp_path, cache):
    import albumentations as A

    paths = written(tmp_path, ".png", cv2.imwrite, LARGE)
    steps = A.Compose([A.Resize(40, 40), A.RandomScale(0.5, p=1), A.RandomCrop(16, 16)], seed=1)

    def read(index):
        return steps(image=cv2.cvtColor(cv2.imread(paths[index]), cv2.COLOR_BGR2RGB))["image"]

    assert calls_in(loader := loader_of(read)) == SHRUNK
    assert [served(loader, cached(*SHRUNK)) for _ in range(2)] == [0, COUNT]
    assert size_of(cache) < 200_000


@pytest.mark.slow
@pytest.mark.parametrize("reshapes", [False, True])
def test_a_large_tensor_is_passed_on_too(reshapes, tmp_path, cache):
    from torchvision.io import decode_image
    from torchvision.transforms.functional import resize

    paths = written(tmp_path, ".png", cv2.imwrite, LARGE)

    def read(index):
        image = decode_image(paths[index])
        return resize(image.unsqueeze_(0) if reshapes else image, [20, 20])

    fix = cached("torchvision.decode_image", "torchvision.decode_image > torchvision.resize")
    assert [served(loader_of(read), fix) >= COUNT for _ in range(2)] == [False, True]
    assert reshapes or size_of(cache) < 100_000


@pytest.mark.slow
def test_an_array_from_a_file_that_is_then_closed_is_never_put_off(tmp_path):
    paths, size = written(tmp_path, ".npz", lambda p, x: np.savez_compressed(p, x=x), LARGE), [20]

    def read(index):
        with np.load(paths[index]) as file:
            image = file["x"]
        return cv2.resize(image, (size[0], 20))

    name = "numpy.NpzFile.__getitem__"
    for size[0] in (20, 20, 30):
        served(loader_of(read), cached(name, f"{name} > cv2.resize"))


def test_a_path_in_bytes_is_never_stale(tmp_path):
    paths = np.array(written(tmp_path, ".flac", write_sound), "S")
    for seed in (8, 9):
        write_sound(os.fsdecode(paths[0]), synthetic_photo(64, 48, seed))
        served(loader_of(lambda index: soundfile.read(paths[index])), cached("soundfile.read"))


LOOKS = {
    "reads": lambda image, kept: int(image.sum()),
    "writes": lambda image, kept: image.fill(7),
    "natively": lambda image, kept: cv2.mean(image),
    "keeps": lambda image, kept: kept.append(image[5:9]),
}


@pytest.mark.table
@pytest.mark.slow
@pytest.mark.parametrize("look", LOOKS)
def test_a_rare_branch_gets_the_true_numbers_of_such_an_array(look, tmp_path):
    paths, rare, kept = written(tmp_path, ".png", cv2.imwrite, LARGE), set(), []

    def read(index):
        image = cv2.imread(paths[index])
        seen = LOOKS[look](image, kept) if index in rare else None
        return cv2.resize(image, (20, 20)), seen, [each.copy() for each in kept]

    for branching in ([], [], [2], [2, 3]):
        rare.update(branching)
        served(loader_of(read), cached("cv2.imread", "cv2.imread > cv2.resize"))


@pytest.mark.slow
def test_a_batch_that_read_a_blank_array_never_reaches_the_loop(tmp_path, applied, capfd):
    paths = written(tmp_path, ".png", cv2.imwrite, LARGE)

    def read(index):
        look = (len, len, len, cv2.mean)[index]
        image = cv2.imread(paths[index])
        return look(image), cv2.resize(image, (20, 20))

    ours = list(applied(loader_of(read), cached("cv2.imread", "cv2.imread > cv2.resize")))
    assert [sample[0][0] for batch in ours for sample in batch] == [read(n)[0] for n in range(4)]
    assert "runs without call_cache: the dataset read an array" in capfd.readouterr().err


def test_reading_a_random_part_is_not_cached(tmp_path):
    paths = written(tmp_path, ".flac", write_sound)
    assert not found(loader_of(lambda i: soundfile.read(paths[i], 9, random.randrange(9000))))


def test_a_wrong_entry_is_caught_by_a_spot_check(tmp_path, monkeypatch, capfd):
    paths = written(tmp_path, ".png", cv2.imwrite)
    loader, encode = loader_of(lambda index: cv2.imread(paths[index])), codec.encode
    with monkeypatch.context() as patch:
        patch.setattr(codec, "encode", lambda v, *a, **k: encode(v // 2 if k else v, *a, **k))
        served(loader, cached("cv2.imread"))
    monkeypatch.setattr("dlprof.fixes.cache.checks.CHECKS_APART_S", -1)
    monkeypatch.setattr("dlprof.fixes.cache.checks.CHECKING_SHARE", -1)
    assert served(loader, cached("cv2.imread")) == 0
    assert "the cache is now off" in capfd.readouterr().err


class Shard(IterableDataset):
    def __init__(self, path):
        self.path = path

    def __iter__(self):
        with tarfile.open(self.path) as tar:
            members = tar.getmembers()
            for member in random.sample(members, len(members)):
                yield Image.open(io.BytesIO(tar.extractfile(member).read())).rotate(random.random())


def test_bytes_from_a_tar_stream_are_cached(tmp_path):
    with tarfile.open(shard := tmp_path / "0.tar", "w") as tar:
        for path in written(tmp_path, ".png", cv2.imwrite):
            tar.add(path)
    candidate = found(loader := loader_of(Shard(shard)))
    assert candidate["fix"] == cached("PIL.Image.load") and candidate["size_bytes"] is None
    assert [served(loader, candidate["fix"]) for _ in range(2)] == [0, COUNT]


@pytest.mark.exhaustive
def test_spawned_workers_share_it(pictures):
    from torchvision import datasets, transforms

    dataset = datasets.ImageFolder(pictures, transforms.RandomCrop(32))
    loader, inodes = loader_of(dataset, multiprocessing_context="spawn"), []
    for _ in range(2):
        served(loader, cached(*PILLOWS[:2]))
        inodes += [{e.stat().st_ino for e in store.samples_folder().glob("*/*/??/*")}]
    assert len(inodes[0]) == 2 * len(dataset) and inodes[0] == inodes[1]


@pytest.mark.slow
def test_monais_transforms_are_cached_up_to_the_first_random_one(tmp_path):
    from monai import data, transforms

    items = [{"image": path} for path in written(tmp_path, ".nii.gz", write_nifti)]
    steps = [
        transforms.LoadImaged("image", ensure_channel_first=True),
        scale := transforms.ScaleIntensityRanged("image", 0, 255, 0, 1),
        transforms.Spacingd("image", (1.5, 1.5, 1)),
        transforms.RandSpatialCropd("image", (8, 8, 2)),
    ]

    def with_meta(samples):
        images = [each["image"] for each in samples]
        return [(e.as_tensor(), e.affine, repr(e.meta), len(e.applied_operations)) for e in images]

    loader = loader_of(data.Dataset(items, steps), collate_fn=with_meta)
    assert (candidate := found(loader))["fix"] == cached("monai.Compose")
    assert "PersistentDataset" in candidate["by_hand"]
    assert [served(loader, candidate["fix"]) for _ in range(2)] == [0, COUNT]
    write_nifti(items[0]["image"], synthetic_photo(64, 48, 99))
    assert served(loader, candidate["fix"]) == COUNT - 1
    scale.scaler.a_max = 100
    assert served(loader, candidate["fix"]) == 0


def rows_of(transform, lengths=(3, 5, 2, 4)):
    import datasets

    rows = datasets.Dataset.from_dict({"tokens": [list(range(n)) for n in lengths]})
    return DataLoader(rows.with_transform(transform), 2, True, num_workers=1, collate_fn=list)


def doubled(rows):
    return {"x": [torch.tensor(each) * 2 for each in rows["tokens"]]}


def in_pieces(rows):
    return {"x": [piece for each in rows["tokens"] for piece in (each[:2], each[2:4]) if piece[1:]]}


def padded(rows):
    return {"x": torch.nn.utils.rnn.pad_sequence(doubled(rows)["x"], batch_first=True)}


@pytest.mark.slow
def test_a_hugging_face_dataset_is_cached_by_row_unless_its_batch_matters():
    fix = cached("datasets.Dataset")
    assert calls_in(rows_of(doubled)) == ["datasets.Dataset"]
    assert [served(rows_of(doubled), fix) for _ in range(2)] == [0, COUNT]
    assert served(rows_of(doubled, (3, 5, 2, 9)), fix) == COUNT - 1
    assert not found(rows_of(padded))
    assert not found(rows_of(lambda rows: {"x": [random.random() for _ in rows["tokens"]]}))
    for transform in (padded, padded, in_pieces, in_pieces):
        served(rows_of(transform), fix)


class Meshes(Dataset):
    scale = 1

    def __init__(self, paths):
        self.paths, self.served = paths, 0

    def __len__(self):
        return COUNT

    def parsed(self, index):
        return np.frombuffer(Path(self.paths[index]).read_bytes(), "u1") * self.scale

    def noting(self, index, notes):
        notes["index"] = index
        return 0

    def jittered(self, points):
        return points + random.random()

    def __getitem__(self, index):
        self.served += 1
        self.noting(index, notes := {})
        return self.jittered(self.parsed(index)), notes


@pytest.mark.slow
def test_a_method_is_cached_by_what_it_uses_of_its_dataset(tmp_path, monkeypatch):
    monkeypatch.setattr(choosing, "FUNCTION_SHARE", 0)
    monkeypatch.setattr(choosing, "MOST_FUNCTIONS", 99)
    loader = loader_of(dataset := Meshes(paths := written(tmp_path, ".png", cv2.imwrite)))
    assert (calls := calls_in(loader)) == [f"{__name__}:Meshes.parsed"]
    assert [served(loader, cached(*calls)) for _ in range(2)] == [0, COUNT]
    Path(paths[0]).write_text("other")
    assert served(loader, cached(*calls)) == COUNT - 1
    dataset.scale = 2
    assert served(loader, cached(*calls)) == 0
    for method in ("jittered", "noting"):
        assert [served(loader, cached(f"{__name__}:Meshes.{method}")) for _ in range(2)] == [0, 0]


class OwnCache(Dataset):
    def __init__(self, paths, make=lambda data: data, use=np.copy):
        self.paths, self.make, self.use, self.cache = paths, make, use, {}

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        if index not in self.cache:
            self.cache[index] = self.make(np.fromfile(self.paths[index], "u1"))
        return self.use(self.cache[index]) + random.random()


@pytest.mark.slow
def test_a_datasets_own_cache_outlives_its_workers_unless_that_would_show(tmp_path):
    paths, fix = written(tmp_path, ".png", cv2.imwrite), cached("dataset.cache")
    assert calls_in(loader := loader_of(OwnCache(paths))) == ["dataset.cache"]
    assert [served(loader, fix) for _ in range(2)] == [0, COUNT]
    Path(paths[0]).write_text("other")
    assert served(loader, fix) == COUNT - 1
    for dataset in (
        OwnCache(paths, make=lambda data: data * random.random()),
        OwnCache(paths, use=lambda data: data.__iadd__(1)),
    ):
        assert not found(loader_of(dataset))
        assert [served(loader_of(dataset), fix) for _ in range(2)] == [0, 0]


def vocabulary(path):
    return json.loads(Path(path).read_text())


def noise(size):
    return np.random.rand(size)


def hoisted(*calls):
    return {"hoist": {"calls": list(calls)}}


@pytest.fixture
def words(tmp_path, monkeypatch):
    monkeypatch.setattr(hoisting, "LEAST_SHARE", 0)
    (file := tmp_path / "words.json").write_text(json.dumps({"words": list("abcdefgh")}))
    return str(file)


@pytest.mark.slow
def test_a_call_that_every_sample_repeats_is_found(words):
    loader = loader_of(lambda index: (vocabulary(words)["words"][index], noise(2)))
    assert any(each.endswith((":vocabulary", "json:loads")) for each in calls_in(loader, "hoist"))
    assert not any("noise" in each for each in calls_in(loader, "hoist"))
    served(loader, hoisted(f"{__name__}:vocabulary", f"{__name__}:noise"))


@pytest.mark.parametrize(
    "use",
    [lambda table: table["words"].pop(), lambda table: table["words"]],
    ids=["changes", "returns"],
)
def test_a_batch_that_spoils_a_shared_result_is_made_again(use, words, applied, capfd):
    def read(index):
        table = json.loads(Path(words).read_text())
        return use(table) if index > 1 else len(table["words"])

    ours = list(applied(loader_of(read), hoisted("json:loads")))
    assert [sample[0] for batch in ours for sample in batch] == list(map(read, range(COUNT)))
    assert ours[1][0][0] is not ours[1][1][0] or isinstance(ours[1][0][0], str)
    assert "runs without hoist: a sample changed the result of json.loads" in capfd.readouterr().err


def test_an_error_that_a_spoiled_result_causes_never_reaches_the_loop(words, applied):
    loader = loader_of(lambda index: len(json.loads(Path(words).read_text()).pop("words")))
    assert [batch[0][0] for batch in applied(loader, hoisted("json:loads"))] == [8, 8]


class Popping(IterableDataset):
    def __iter__(self):
        return (json.loads('{"left": [1, 2, 3]}')["left"].pop() for _ in range(COUNT))


def test_a_streams_samples_get_copies():
    assert not served(loader_of(Popping()), hoisted("json:loads"))


def archive(kind, folder):
    paths = written(folder, ".png", cv2.imwrite)
    if kind == "h5py":
        write_h5(folder / "all", synthetic_photo(64, 48, 0))
        return lambda index: read_h5(folder / "all")[index]
    with (zipfile.ZipFile if kind == "zip" else tarfile.open)(folder / "all", "w") as file:
        for number, path in enumerate(paths):
            (file.write if kind == "zip" else file.add)(path, str(number))

    def read(index):
        with (zipfile.ZipFile if kind == "zip" else tarfile.open)(folder / "all") as file:
            return (file.open if kind == "zip" else file.extractfile)(str(index)).read()

    return read


@pytest.mark.parametrize(
    ("kind", "call"),
    [("h5py", hoisting.H5PY), ("zip", hoisting.ZIP), ("tar", "tarfile:TarFile.open")],
)
def test_a_file_that_every_sample_opens_stays_open(kind, call, tmp_path, words, monkeypatch):
    read, serve = archive(kind, tmp_path), hoisting.Hoister.serve

    def counted(self, *args):
        before, result = self.reuses.total(), serve(self, *args)
        return result if self.reuses.total() == before else (hits.add(), result)[1]

    monkeypatch.setattr(hoisting.Hoister, "serve", counted)
    assert served(loader_of(read), hoisted(call)) == COUNT - 1


def test_a_hoisted_file_that_changes_is_read_again(words):
    def read(index):
        if index == 2:
            time.sleep(0.02)  # beyond one tick of the filesystem's clock
            Path(words).write_text('{"words": [7]}')
        return vocabulary(words)["words"][0]

    loader = make_fixed_loader(loader_of(read), parse_fixes([hoisted(f"{__name__}:vocabulary")]))
    assert [sample[0] for batch in loader for sample in batch] == ["a", "a", 7, 7]


class Endless(DataLoader):
    """It keeps one iterator for all epochs, and asks torch for that directly."""

    batches = None

    def __iter__(self):
        self.batches = self.batches or self._get_iterator()
        yield next(self.batches)


def test_a_loader_that_bypasses_iter_gets_its_fixes(tmp_path, applied):
    paths = written(tmp_path, ".png", cv2.imwrite)
    loader = Endless(Stateful(lambda i: cv2.imread(paths[i])), 2, num_workers=1)
    applied(loader, cached("cv2.imread"))
    assert [batch[1].tolist() for _ in range(2) for batch in loader] == [[1, 2], [3, 4]]
    assert list(ledger.fixes["loader"]) == ["call_cache"]


class KeepsADecoder(Dataset):
    def __init__(self, path):
        self.path = path

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        if not hasattr(time, "decoder"):  # as in a library's global, which nothing watches
            time.decoder = library("torchcodec.decoders").VideoDecoder(self.path)
        return time.decoder[index]


@pytest.mark.slow
def test_whole_samples_from_a_decoder_that_stays_open_are_never_stale(tmp_path):
    loader = loader_of(KeepsADecoder(path := written(tmp_path, ".mp4", write_video)[0]))
    for seed in range(2):
        write_video(path, synthetic_photo(64, 48, seed))
        served(loader, "cache")
    assert survey(loader, profile())["spoils_forks"]
    assert not survey(loader_of(lambda index: index), profile())["spoils_forks"]
