"""The sample cache, on real workers. Its batches are always compared with the plain loader's."""

import argparse
import collections
import dataclasses
import functools
import json
import multiprocessing
import operator
import os
import pickle
import random
import shutil
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset
from torchvision import datasets, transforms, tv_tensors
from torchvision.transforms import v2

from dlprof.datasets.sample_data import synthetic_photo
from dlprof.fixes import notices, parse_fixes
from dlprof.fixes.cache import checks, choosing, codec
from dlprof.fixes.cache.checks import SpotChecks
from dlprof.fixes.fixed_loader import make_fixed_loader, refusals
from dlprof.fixes.state import files
from dlprof.instrument.objects.pieces import pieces_of
from dlprof.storage import store
from dlprof.trial.switching.survey import survey

import traps
from support import Tally, profile, unwrapped
from traps import MEAN, STD


class InWorkers(Tally):
    """It leaves out the forks in which a worker checks for native opens."""

    parent = os.getpid()

    def add(self):
        if self.parent in (os.getpid(), os.getppid()):
            super().add()


made = InWorkers()
GAIN = 1


@pytest.fixture(autouse=True)
def cache_dirs(tmp_path, monkeypatch):
    monkeypatch.setenv("DLPROF_SAMPLE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(files, "SETTLED_NS", 0)
    monkeypatch.setattr(notices, "_said", set())
    return tmp_path / "cache"


@pytest.fixture
def unchecked(monkeypatch):
    """So that the second guard cannot cover for the first."""
    monkeypatch.setattr(checks.SpotChecks, "is_due", lambda *_: False)


@pytest.fixture
def folder(pictures, tmp_path):
    return shutil.copytree(pictures, tmp_path / "data")


def epoch(dataset, *fixes, workers=1, **options):
    loader = DataLoader(dataset, 4, num_workers=workers, **options)
    torch.manual_seed(0)
    batches = make_fixed_loader(loader, parse_fixes(list(fixes))) if fixes else loader
    return [[piece for piece, _ in pieces_of(batch, 4)] for batch in batches]


def remade(dataset, *fixes, **options):
    """How many samples an epoch with the cache makes. It has the plain loader's batches."""
    expected = epoch(dataset, **options)
    made.take()
    assert epoch(dataset, *(fixes or ["cache"]), **options) == expected
    return made.take()


def centred(size=24):
    steps = [transforms.Resize(size), transforms.CenterCrop(24), transforms.ToTensor()]
    return transforms.Compose([*steps, transforms.Normalize(MEAN, STD)])


def brightened(image):
    return image * GAIN


class Photos(Dataset):
    def __init__(self, root, transform=None):
        self.files, self.transform = sorted(Path(root).rglob("*.jpg")), transform or centred()
        self.labels, self.weights = list(range(100)), np.ones(100)

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        made.add()
        image = self.transform(Image.open(self.files[index]).convert("RGB"))
        return image, self.labels[index], self.weights[index]


def test_a_second_epoch_makes_only_the_sample_that_it_checks(folder, cache_dirs):
    assert [remade(Photos(folder)) for _ in range(2)] == [16, 1]
    assert remade(Photos(folder), "uint8_images", "cache", workers=2, shuffle=True) == 2
    assert remade(Subset(Photos(folder), [9, 3, 5, 1])) == 1
    (kept,) = map(store.summarize_cache_dir, store.cache_dirs(cache_dirs))
    assert kept.entries == 16 and kept.size_bytes == 16 * 2 * store.BLOCK  # as bytes, not floats
    assert (cache_dirs / "samples-2").stat().st_mode & 0o777 == 0o700


def in_place_of(file):
    """With the same size and time, as `cp -p` or `rsync -t` could leave it."""
    before = file.stat()
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 0x11
    time.sleep(0.02)  # beyond one tick of the filesystem's clock
    file.write_bytes(data)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def edited(self, index):
    made.add()
    return self.transform(Image.open(self.files[index]).convert("RGB")), -index


CHANGES = {
    "file": lambda data, patch: in_place_of(data.files[3]),
    "setting": lambda data, patch: setattr(data.transform.transforms[0], "size", 30),
    "label": lambda data, patch: data.labels.__setitem__(5, -1),
    "array": lambda data, patch: data.weights.__setitem__(5, 2),
    "order": lambda data, patch: data.files.reverse(),
    "method": lambda data, patch: patch.setattr(Photos, "__getitem__", edited),
    "global": lambda data, patch: patch.setitem(globals(), "GAIN", 2),
    "function": lambda d, patch: patch.setattr(brightened, "__code__", (lambda x: -x).__code__),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.slow
def test_a_change_gives_fresh_samples(change, folder, monkeypatch, unchecked):
    dataset = Photos(folder, transforms.Compose([*centred().transforms, brightened]))
    before = epoch(dataset, "cache")
    assert remade(dataset) == 0
    CHANGES[change](dataset, monkeypatch)
    assert remade(dataset) == (1 if change == "file" else 16)
    assert epoch(dataset, "cache") != before


class Numbers(Dataset):
    def __init__(self, value):
        self.value = value

    def __len__(self):
        return 8

    def __getitem__(self, index):
        made.add()
        return self.value(index)


class Slotted:
    __slots__ = ("shift",)

    def __call__(self, index):
        return index + self.shift


@pytest.mark.slow
def test_whatever_holds_a_setting_is_watched(tmp_path, monkeypatch, unchecked):
    flags, slotted, data = argparse.Namespace(step=0, rank=0), Slotted(), bytearray(1)
    slotted.shift, tensor = 0, torch.zeros(100)
    monkeypatch.setenv("SHIFT", "0")
    monkeypatch.chdir(tmp_path)
    Path("list").mkdir()
    dataset = Numbers(
        lambda index: torch.tensor(
            [
                *(flags.step, slotted(index), data[0], int(tensor[70]), int(os.environ["SHIFT"])),
                *(os.path.exists("mask"), len(os.listdir("list")), traps.MEAN[0] > 1),
            ]
        )
    )
    assert remade(dataset) == 8
    flags.rank = 1  # which it never reads
    assert remade(dataset) == 0
    for change in (
        lambda: setattr(flags, "step", 1),
        lambda: setattr(slotted, "shift", 1),
        lambda: data.__setitem__(0, 1),
        lambda: tensor.add_(1),
        lambda: monkeypatch.setenv("SHIFT", "1"),
        Path("mask").touch,
        Path("list/new").touch,
        lambda: monkeypatch.setattr(traps, "MEAN", [2]),
    ):
        change()
        assert remade(dataset) == 8


@pytest.mark.slow
def test_a_relative_path_goes_by_the_present_folder(tmp_path, monkeypatch, unchecked):
    for name in "ab":
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        Path("text").write_text(name)
        assert remade(Numbers(lambda index: Path("text").read_text())) == 8


@pytest.mark.slow
def test_a_file_that_was_just_written_is_not_kept_yet(folder, monkeypatch):
    monkeypatch.setattr(files, "SETTLED_NS", 10**18)
    assert [remade(Photos(folder)) for _ in range(2)] == [16, 16]


class ByEpoch(Numbers):
    epoch = 0

    def __getitem__(self, index):
        return index + self.epoch


@pytest.mark.slow
def test_a_dataset_that_reads_its_epoch_is_fresh_and_soon_uncached(cache_dirs, capfd, unchecked):
    loader = DataLoader(ByEpoch(None), 8, num_workers=1)
    for number in range(4):
        loader.dataset.epoch = number
        (batch,) = make_fixed_loader(loader, parse_fixes(["cache"]))
        assert batch[0] == number
    assert len(list(store.cache_dirs(cache_dirs))) == 2
    assert "dataset.epoch changes at every epoch" in capfd.readouterr().err


def test_a_failed_check_names_the_fix_that_it_ends(tmp_path, capfd, unhooked):
    SpotChecks(store.CacheDir(tmp_path), "small_copies").judge(False, "sample 3", 0)
    assert "runs without small_copies" in capfd.readouterr().err


def test_what_nothing_watches_is_caught_by_a_check(cache_dirs, capfd, monkeypatch):
    dataset = Numbers(lambda index: index + time.hidden)  # Python's own modules are not watched
    monkeypatch.setattr(time, "hidden", 0, raising=False)
    remade(dataset)
    time.hidden = 1
    assert remade(dataset) >= 8
    assert "the cache is now off" in capfd.readouterr().err
    assert remade(dataset) == 8 and "dlprof cache clear" in capfd.readouterr().err


@pytest.mark.slow
def test_a_rare_sample_that_opens_a_file_in_native_code_is_never_kept(tmp_path, unchecked):
    name = str(tmp_path / "teacher")
    dataset = Numbers(lambda index: torch.from_file(name, size=1).item() if index == 6 else 0.0)
    for label, count in ((1, 8), (2, 1), (3, 1)):
        np.float32([label]).tofile(name)
        assert remade(dataset) == count


@pytest.mark.slow
def test_a_librarys_setting_is_part_of_what_a_sample_depends_on(folder, monkeypatch, unchecked):
    os.truncate((files := sorted(folder.rglob("*.jpg")))[6], 2000)

    def decoded(index):
        try:
            return Image.open(files[index]).convert("L").getpixel((0, 0))
        except OSError:
            return -1

    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert [remade(Numbers(decoded)) for _ in range(2)] == [8, 0]
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", False)
    assert remade(Numbers(decoded)) >= 8


AUGMENTED = {
    "v1": lambda: transforms.Compose(
        [transforms.Resize(40), transforms.RandomCrop(24), transforms.ToTensor()]
    ),
    "v2": lambda: v2.Compose(
        [v2.ToImage(), v2.RandomResizedCrop(24), v2.ToDtype(torch.float32, scale=True)]
    ),
    "floats": lambda: transforms.Compose([centred(), transforms.RandomErasing(1, inplace=True)]),
}


@pytest.mark.parametrize("kind", AUGMENTED)
@pytest.mark.slow
def test_random_steps_stay_random_with_the_same_draws(kind, folder, unchecked):
    dataset, fixes = Photos(folder, AUGMENTED[kind]()), ["uint8_images", {"cache": {"steps": [1]}}]
    assert [remade(dataset, *fixes, shuffle=each) for each in (False, True)] == [16, 0]
    dataset.transform.transforms[1] = transforms.RandomCrop(20)  # which is no part of an entry
    assert remade(dataset, *fixes) == 0


class TwoViews(Photos):
    def __getitem__(self, index):
        made.add()
        with Image.open(self.files[index]) as image:
            return {"views": [self.transform(image), self.transform(image)], "index": index}


class Detection(Photos):
    def __getitem__(self, index):
        made.add()
        image = Image.open(self.files[index]).convert("RGB")
        size = image.height, image.width
        box = tv_tensors.BoundingBoxes([[5, 5, 90, 70]], format="XYXY", canvas_size=size)
        image, target = self.transform(image, {"boxes": box})
        return image, target


@pytest.mark.parametrize("kind", [TwoViews, Detection])
@pytest.mark.slow
def test_views_and_targets_go_through_the_cut(kind, folder, unchecked):
    steps = v2.Compose([v2.Resize((40, 40)), v2.RandomCrop(24), v2.ToImage()])
    both = ConcatDataset([kind(folder, steps), kind(folder, AUGMENTED["v2"]())])
    assert [remade(both, {"cache": {"steps": [1, 1]}}) for _ in range(2)] == [32, 0]


@pytest.mark.parametrize("case", traps.CASES)
@pytest.mark.slow
def test_no_trap_changes_a_batch_even_if_a_cache_is_forced(case, pictures, unchecked):
    def contents(loader):
        torch.manual_seed(0)
        return [[e for e, _ in pieces_of(each, 4)] for each in traps.batches(case, loader, 2)]

    plain, loader = (traps.loader_of(case, pictures) for _ in range(2))
    fixes = [e for e in parse_fixes([{"cache": {"steps": [0]}}]) if not refusals(loader, [e])]
    assert contents(make_fixed_loader(loader, fixes)) == contents(plain)


@pytest.mark.slow
def test_a_rare_draw_is_never_stored(unchecked):
    dataset = Numbers(lambda index: random.random() if index == 6 else 0.5)
    remade(dataset)
    assert remade(dataset) == 8  # the second batch, twice


def suggestion(dataset, name="cache", workers=1):
    found = survey(DataLoader(dataset, 4, num_workers=workers), profile())["candidates"]
    return next(each for each in found if name in str(each["fix"]))


@pytest.fixture
def any_gain(monkeypatch):
    """Times then play no part: every option is offered, and the smallest entry wins."""
    for name, value in {"CHEAP_S": 0, "WORTH_THE_DISK": 0, "AS_GOOD": 1e9}.items():
        monkeypatch.setattr(choosing, name, value)


@pytest.mark.slow
def test_the_experiment_cuts_before_the_first_draw(folder, any_gain):
    found = suggestion(Photos(folder, AUGMENTED["v1"]()))
    assert found["fix"] == {"cache": {"keeps": "samples", "steps": [1]}} and not found["refusal"]
    assert found["title"] == "cache up to RandomCrop" and found["share"] == 1


class Lazy(Numbers):
    table = None

    def __getitem__(self, index):
        self.table = self.table or json.loads(Path(self.value).read_text())
        return self.table[0]


class UsesTheResult(Photos):
    def __getitem__(self, index):
        try:
            return super().__getitem__(index)[0].shape
        except Exception:
            return 0


def in_a_thread(file, index):
    (thread := threading.Thread(target=file.read_text)).start()
    thread.join()
    return index


@pytest.mark.slow
def test_it_is_not_offered_where_it_cannot_tell(folder, tmp_path, any_gain):
    (text := tmp_path / "text").write_text("[1]     ")
    np.save(array := tmp_path / "array.npy", np.arange(8))
    counter, mapped = multiprocessing.Value("i"), np.load(array, mmap_mode="r")
    with text.open() as file:
        for dataset, reason in (
            (Numbers(lambda index: random.random()), "draws random numbers outside"),
            (Numbers(lambda index: time.time() // 1e9), "which uses time"),
            (Numbers(lambda index: time.perf_counter()), "differ from one reading"),
            (Numbers(lambda index: counter.value), "a value that processes share"),
            (Numbers(lambda index: int(mapped[index])), "mapped or shared memory"),
            (Numbers(lambda index: file.tell()), "an open file"),
            (Numbers(lambda index: torch.from_file(str(text), size=1)), "in native code"),
            (Numbers(lambda index: (tmp_path / "log").write_text("")), "writes files"),
            (Numbers(functools.partial(in_a_thread, text)), "threads of its own"),
            (Lazy(str(text)), "dataset.table changes"),
            (ByEpoch(None), "knows the epoch"),
            (UsesTheResult(folder, AUGMENTED["v1"]()), "goes on to use"),
        ):
            assert reason in suggestion(dataset)["refusal"]
    assert not suggestion(Numbers(lambda index: np.load(array)))["refusal"]


@pytest.mark.slow
def test_a_file_that_torchvision_opens_itself_is_watched(folder, any_gain, unchecked):
    from torchvision import io as vision

    names = sorted(map(str, folder.rglob("*.jpg")))
    dataset = Numbers(lambda index: vision.read_file(names[index])[:4000].sum())
    assert not suggestion(dataset)["refusal"]
    assert remade(dataset) == 8
    in_place_of(Path(names[0]))
    assert remade(dataset) == 1


@pytest.mark.slow
def test_small_copies_keep_the_draws_and_the_boxes(tmp_path, any_gain, cache_dirs):
    for number in range(4):
        Image.fromarray(synthetic_photo(640, 480, number)).save(tmp_path / f"{number}.jpg")
    dataset = Detection(tmp_path, v2.Compose([v2.RandomResizedCrop(32), v2.ToImage()]))
    found = suggestion(dataset, "small_copies")
    assert found["fix"]["small_copies"]["shortest_side"] == 96
    batches = []
    for fixes in ([], [found["fix"]], [found["fix"]]):
        torch.manual_seed(0)
        batches += make_fixed_loader(DataLoader(dataset, 4, num_workers=1), parse_fixes(fixes))
    (image, target), (first, first_target), (later, _) = batches
    assert first.equal(later) and first_target["boxes"].equal(target["boxes"])
    assert 0 < (first.float() - image.float()).abs().mean() < 2
    assert next(store.cache_dirs(cache_dirs)).size_bytes < 640 * 480 * 3


def entries_in(cache_dirs):
    return sorted(cache_dirs.glob("samples-2/*/??/*"))


def test_damage_costs_only_that_entry(folder, cache_dirs, unchecked):
    remade(Photos(folder))
    cut, flipped, emptied, swapped, other, *_ = entries_in(cache_dirs)
    os.truncate(cut, 100)
    in_place_of(flipped)
    emptied.write_bytes(b"")
    shutil.copy(other, swapped)
    assert [remade(Photos(folder)) for _ in range(2)] == [4, 0]


@pytest.mark.slow
def test_a_dataset_that_does_not_fit_is_cached_in_part(folder, cache_dirs, monkeypatch, unchecked):
    monkeypatch.setenv("DLPROF_CACHE_LIMIT", str(10 * 2 * store.BLOCK))
    assert [remade(Photos(folder)) for _ in range(2)] == [16, 6]


@pytest.mark.slow
def test_a_full_disk_costs_only_the_entries(folder, cache_dirs):
    def fill_the_disk(_worker):
        def full(*_):
            raise OSError(28, "No space left on device")

        store.CacheDir._add = full

    assert remade(Photos(folder), worker_init_fn=fill_the_disk) == 16
    assert not entries_in(cache_dirs)


def test_room_is_made_only_from_shelves_that_no_job_holds():
    held, idle, new = (store.open_cache_dir(letter * 32, letter) for letter in "abc")
    descriptor = held.hold()
    for _ in range(2):
        new.sweep()
    os.close(descriptor)
    assert [each.folder.exists() for each in (held, idle, new)] == [True, False, True]


def test_writers_that_are_killed_at_random_leave_no_wrong_entry():
    cache_dir, draws = store.open_cache_dir("a" * 32, "test"), random.Random(0)

    def value(number):
        return bytes([number]) * 300_000

    def write():
        while True:
            cache_dir.put(b"%d" % (number := random.randrange(8)), value(number))

    cache_dir.put(b"0", value(0))
    for _ in range(8):
        writers = [multiprocessing.Process(target=write) for _ in range(2)]
        for each in writers:
            each.start()
        time.sleep(draws.uniform(0, 0.04))
        for each in writers:
            os.kill(each.pid, signal.SIGKILL)
            each.join()
        found = {number: cache_dir.get(b"%d" % number) for number in range(8)}
        assert found[0] and all(e == value(number) for number, e in found.items() if e)


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Record:
    name: Path


def test_values_come_back_with_their_types_and_layouts():
    tensor = torch.rand(2, 3, 4).permute(2, 0, 1).bfloat16()
    array = np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3))
    image = Image.fromarray(synthetic_photo(9, 7, 0)).quantize(5)
    plain = [Pair(np.float32(2), b"x"), Record(Path("é")), torch.Size([1]), {3: (None, 1.5)}]
    empty = torch.zeros(0, 4), np.zeros((0, 2)), torch.tensor(True)
    back = codec.loads(codec.dumps([tensor, array, image, plain, empty]))
    assert back[0].equal(tensor) and back[0].stride() == tensor.stride()
    assert (back[1] == array).all() and back[1].strides == array.strides and back[1].flags.writeable
    assert back[2] == image and repr(back[3]) == repr(plain) and repr(back[4]) == repr(empty)


def test_reading_an_entry_runs_no_code(tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(pickle.UnpicklingError):
        codec.Frame(pickle.dumps(Planted()), []).decode()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_cache_is_listed_and_cleared(version, cache_dirs, cli):
    shutil.copytree(Path(__file__).parents[1] / "stored" / f"cache{version}", cache_dirs)
    if version == store.VERSION:
        image, label = codec.loads(next(store.cache_dirs(cache_dirs)).get(b"0"))
        assert image.tolist() == [[0, 1], [2, 3]] and label == "seven"
    assert "Stored of train.py" in cli("cache").stdout
    assert "Removed" in cli("cache", "clear").stdout and not list(store.cache_dirs(cache_dirs))


def test_a_mapped_entry_is_private_and_any_change_to_its_file_shows(cache_dirs):
    cache_dir, data = store.open_cache_dir("a" * 32, "test"), os.urandom(1 << 20)
    cache_dir.put(b"0", data)
    descriptors = len(os.listdir("/dev/fd"))
    entries = [cache_dir.get(b"0") for _ in range(50)]
    entries[0][:4] = b"mine"
    assert entries[1] == data == cache_dir.get(b"0") and len(os.listdir("/dev/fd")) == descriptors
    in_place_of(*entries_in(cache_dirs))
    assert cache_dir.get(b"0") is None


def test_the_command_lists_and_clears_only_what_is_cached(pictures, cache_dirs, cli, monkeypatch):
    assert "No samples are cached" in unwrapped(cli("cache").stdout)
    epoch(datasets.ImageFolder(pictures, centred()), "cache")
    others = [cache_dirs / "images-1" / "0.jpg", cache_dirs / "samples-2" / "mine" / "notes"]
    for file in others:
        file.parent.mkdir()
        file.touch()
    listed = unwrapped(cli("cache").stdout)
    assert "ImageFolder of" in listed and " 16 " in listed and "128 KiB" in listed
    monkeypatch.setenv("DLPROF_CACHE_LIMIT", "lots")
    assert "Give a size" in cli("cache").stderr
    assert "Removed 128 KiB" in unwrapped(cli("cache", "clear").stdout)
    assert not entries_in(cache_dirs) and all(file.exists() for file in others)


@pytest.mark.exhaustive
def test_spawned_workers_share_it(pictures, cache_dirs):
    dataset = datasets.ImageFolder(pictures, centred())
    assert epoch(dataset, "cache", multiprocessing_context="spawn") == epoch(dataset)
    times = [each.stat().st_ino for each in entries_in(cache_dirs)]
    assert epoch(dataset, "cache", multiprocessing_context="spawn") == epoch(dataset)
    assert len(times) == 16 and [each.stat().st_ino for each in entries_in(cache_dirs)] == times


def flaky(index):
    try:
        if index == 5 and time.is_down:
            raise OSError(5, "Input/output error")
        return index
    except OSError:
        return -1


@pytest.mark.slow
def test_a_stand_in_for_a_passing_error_is_not_kept(monkeypatch, unchecked):
    monkeypatch.setattr(time, "is_down", True, raising=False)
    remade(Numbers(flaky))
    time.is_down = False
    assert remade(Numbers(flaky)) == 1


@pytest.mark.slow
def test_what_is_remembered_or_looked_up_is_watched(tmp_path, monkeypatch, unchecked):
    file = tmp_path / "label"
    label = functools.cache(lambda: file.read_text())
    dataset = Numbers(lambda index: label() + os.path.expandvars("$SOME_ROOT/"))
    for text, root in ("a1", "b1", "b2"):
        file.write_text(text)
        monkeypatch.setenv("SOME_ROOT", root)
        label.cache_clear()
        label()
        assert remade(dataset) == 8


class SharesItsDraws(Photos):
    def __getitem__(self, index):
        image, state = Image.open(self.files[index]).convert("RGB"), torch.get_rng_state()
        first = self.transform(image)
        operator.methodcaller("set_" + "rng_state", state)(torch)
        return first, self.transform(image)


class Retrying(Photos):
    def __getitem__(self, index):
        while True:
            try:
                return super().__getitem__(index)[0].float()
            except:  # noqa: E722
                index = (index + 1) % len(self)


@pytest.mark.slow
def test_a_cut_is_refused_where_the_dataset_relies_on_the_moment(folder, any_gain, monkeypatch):
    monkeypatch.setattr("dlprof.fixes.overlap._waits", lambda _: True)  # whose check must end too
    assert "other results" in suggestion(SharesItsDraws(folder, AUGMENTED["v1"]()))["refusal"]
    assert "goes on to use" in suggestion(Retrying(folder, AUGMENTED["v1"]()))["refusal"]


@pytest.mark.slow
def test_a_table_of_labels_is_part_of_the_state(any_gain, unchecked):
    import pandas

    table = pandas.DataFrame({"name": list("abcdefgh"), "label": range(8)})
    dataset = Numbers(lambda index: int(table.iloc[index]["label"]))
    assert not suggestion(dataset)["refusal"]
    assert [remade(dataset) for _ in range(2)] == [8, 0]
    table.loc[3, "label"] = 9
    assert remade(dataset) == 8
