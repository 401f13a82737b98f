"""Each fix, on real workers, against the loader as it was written."""

import copy
import gc
import io
import os
import pickle
import re
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from PIL.JpegImagePlugin import JpegImageFile
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, get_worker_info
from torchvision import datasets, transforms
from torchvision.transforms import v2

import dlprof
from dlprof.datasets.sample_data import synthetic_photo
from dlprof.fixes import FIXES, parse_fixes, shared_records
from dlprof.fixes.base import Candidate, Fix, LoaderHooks
from dlprof.fixes.fixed_loader import make_fixed_loader, refusals
from dlprof.fixes.handover import buffers, packing
from dlprof.fixes.handover.packing import Packed
from dlprof.fixes.images import casts
from dlprof.fixes.images import deferred as pending
from dlprof.fixes.images.lazy_jpeg import Deferral, with_lazy_jpegs
from dlprof.instrument.objects.pieces import pieces_of
from dlprof.trial.switching.survey import survey

import traps
from support import profile
from traps import MEAN, STD

EXACT = ["whole_batch", "one_buffer", "gc_freeze", "reuse_memory", "uint8_images", "jpeg_rows"]
EXACT += ["jitter_tables"]


def fixed(loader, *names):
    return make_fixed_loader(loader, parse_fixes(list(names)))


def contents(batches):
    torch.manual_seed(0)
    return [[piece for piece, _ in pieces_of(batch, 4)] for batch in batches]


def suggested(loader):
    found = survey(loader, profile())
    assert not found["failures"]
    return [each["fix"] for each in found["candidates"]], found["risk"]


@pytest.mark.parametrize("case", traps.CASES)
def test_no_trap_changes_a_batch_even_if_every_exact_fix_is_forced(case, pictures):
    plain, loader = (traps.loader_of(case, pictures) for _ in range(2))
    fixes = [each for each in parse_fixes(EXACT) if each.name not in refusals(loader, [each])]
    assert "whole_batch" not in [each.name for each in fixes]
    twin = make_fixed_loader(loader, fixes)
    assert contents(traps.batches(case, twin, 2)) == contents(traps.batches(case, plain, 2))


@pytest.mark.parametrize(
    ("case", "is_suggested", "state"),
    [
        ("plain", True, None),
        ("subclassed_transform", False, None),
        ("collate_reads_floats", False, None),
        ("stateful", True, "seen changes"),
        ("own_generator", True, "repeat the draws of OwnGenerator.generator"),
        ("counts_in_an_array", True, "dataset.visits changes"),
        ("seeds_itself", True, "seeds a global generator"),
        ("steered_by_the_loop", True, None),
    ],
)
def test_the_survey_tells_what_fits(case, is_suggested, state, pictures):
    names, found = suggested(traps.loader_of(case, pictures))
    assert ("uint8_images" in names) == is_suggested
    assert state in found if state else found is None


class Views(Dataset):
    rows = torch.zeros(8, 2)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.rows[index]


def test_a_dataset_that_the_loop_could_change_stays_where_it_is():
    def risk(**options):
        return suggested(DataLoader(Views(), 4, **options))[1]

    assert "share their memory" in risk(collate_fn=list)
    assert "worker_init_fn" in risk(worker_init_fn=str)
    assert risk() is None


def test_workers_are_not_kept_if_they_load_something_anew():
    class Lazy(Views):
        labels = None

        def __getitem__(self, index):
            self.labels = self.labels or list(range(8))
            return self.labels[index]

    assert "keep_workers" in suggested(DataLoader(Views(), 4, num_workers=1))[0]
    assert "keep_workers" not in suggested(DataLoader(Lazy(), 4, num_workers=1))[0]


def test_a_reduced_decode_keeps_boxes_and_masks_in_step(pictures):
    loader = traps.loader_of("boxes_and_masks", pictures)
    torch.manual_seed(0)
    plain = list(loader)
    torch.manual_seed(0)
    for ours, theirs in zip(fixed(loader, "reduced_jpeg"), plain, strict=True):
        assert ours["box"].equal(theirs["box"]) and ours["mask"].equal(theirs["mask"])
        assert 0 < (ours["image"] - theirs["image"]).abs().mean() * 255 < 3


TAILS = {
    "v1": [transforms.ToTensor(), transforms.Normalize(MEAN, STD, inplace=True)],
    "v1 grey": [transforms.Grayscale(), transforms.ToTensor()],
    "v1 half": [transforms.PILToTensor(), transforms.ConvertImageDtype(torch.float16)],
    "v2": [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)],
    "v2 pure": [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True), v2.ToPureTensor()],
}


@pytest.mark.parametrize("tail", TAILS)
def test_images_travel_as_bytes_and_arrive_exact(tail, pictures):
    steps = v2.Compose([v2.RandomResizedCrop(31 + len(tail) % 2), *TAILS[tail]])
    loader = DataLoader(datasets.ImageFolder(pictures, steps), 4, True, num_workers=1)
    assert "uint8_images" in suggested(loader)[0]
    expected = contents(loader)
    assert contents(fixed(loader, "uint8_images", "one_buffer")) == expected
    assert contents(fixed(loader, {"uint8_images": {"device": "cpu"}})) == expected
    assert type(next(iter(fixed(loader, "uint8_images")))[0]) is torch.Tensor


@pytest.mark.parametrize("fix", ["uint8_images", "one_buffer"])
def test_a_kept_batch_survives_the_reuse_of_its_buffer(fix, pictures, monkeypatch):
    monkeypatch.setattr(packing, "PIPE_BYTES", 1)
    monkeypatch.setattr(buffers, "LARGE_BYTES", 1)
    loader = DataLoader(traps.Photos(pictures), 1, num_workers=1)
    torch.manual_seed(0)
    kept = list(fixed(loader, fix))
    assert contents(kept) == contents(loader)
    list(fixed(loader, fix))
    assert len(buffers._workers) == 1  # those of ended workers are let go


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x.numpy().sum(),
        lambda x: np.asarray(x).sum(),
        lambda x: torch.as_tensor(x).sum(),
        lambda x: torch.cat([x, x]).sum(),
        lambda x: torch.stack([x, x], 1)[0, 1].sum(),
        lambda x: (x.unsqueeze_(0), x.ndim)[1],
        lambda x: (x[0].zero_(), x.sum())[1],
        lambda x: copy.deepcopy(x).sum(),
        lambda x: pickle.loads(pickle.dumps(x)).sum(),
        lambda x: v2.RandomErasing(1, (1, 1), (1, 1))(x).sum(),
        lambda x: (transforms.Normalize(MEAN, STD)(x), x.sum())[1],
        lambda x: (transforms.Normalize(MEAN, STD, inplace=True)(x), x.sum())[1],
    ],
)
def test_whatever_looks_at_a_pending_image_sees_its_floats(use):
    image = Image.fromarray(synthetic_photo(16, 16, 0))
    with casts.deferring():
        waiting = transforms.ToTensor()(image)
        assert pending.is_deferred(waiting)
        found = use(waiting)
    assert found == use(transforms.ToTensor()(image))


def jpeg(size=(203, 157), mode="RGB", **options):
    Image.fromarray(synthetic_photo(*size, 1)).convert(mode).save(
        file := io.BytesIO(), "JPEG", **options
    )
    return file.getvalue()


def rotated():
    (exif := Image.Exif())[274] = 6
    return jpeg(exif=exif)


KINDS = {
    "4:2:0": jpeg(),
    "4:4:4": jpeg(subsampling=0),
    "4:2:2": jpeg(subsampling=1),
    "progressive": jpeg(progressive=True),
    "restarts": jpeg(restart_marker_rows=1),
    "grey": jpeg(mode="L"),
    "CMYK": jpeg(mode="CMYK"),
    "rotated": rotated(),
    "trailer": jpeg() + b"more",
}
USES = [
    *(lambda i, end=end: i.convert("RGB").crop((3, 5, 90, end)) for end in range(6, 157, 5)),
    lambda i: i.convert("RGB").crop((10, 10, 100, 100)).crop((5, 5, 20, 20)).resize((9, 9)),
    lambda i: i.convert("RGB").crop((-5, 0, 300, 20)),
    lambda i: ImageOps.exif_transpose(i),
    lambda i: (i.thumbnail((40, 40)), i)[1],
    lambda i: (i.load(), i.paste(0, (0, 0, 9, 9)), i)[2],
    lambda i: (i.load().__setitem__((1, 1), i.getpixel((9, 9))), i)[1],
    lambda i: pickle.loads(pickle.dumps(i.convert("RGB"))),
    lambda i: copy.deepcopy(i.convert("RGB")).convert("L"),
]


@pytest.mark.parametrize("kind", KINDS)
def test_a_lazy_jpeg_is_pillows_own_to_the_bit(kind):
    def read(_):
        return [use(Image.open(io.BytesIO(KINDS[kind]))) for use in USES]

    for ours, theirs in zip(
        with_lazy_jpegs(read, None, may_reduce=False)(None), read(None), strict=True
    ):
        assert ours == theirs and type(ours) is type(theirs)


def test_an_original_that_a_sample_keeps_is_not_decoded_again_unless_it_is_used():
    with Deferral(may_reduce=True):
        kept = Image.open(io.BytesIO(jpeg()))
        kept.convert("RGB").resize((9, 9))
    assert type(kept) is not JpegImageFile
    assert kept.resize((9, 9)) == Image.open(io.BytesIO(jpeg())).resize((9, 9))
    assert type(kept) is JpegImageFile


def test_decoding_is_still_timed_once_jpegs_have_been_lazy(pictures):
    with Deferral(may_reduce=False):
        loader = DataLoader(datasets.ImageFolder(pictures, transforms.ToTensor()))
    assert "decode" in {stage.name for stage in dlprof.profile(loader, epochs=1).stages}


def test_the_rows_below_a_crop_are_really_skipped():
    with Deferral(may_reduce=False) as deferral:
        Image.open(io.BytesIO(jpeg())).convert("RGB").crop((0, 0, 9, 9)).tobytes()
    assert deferral.crops == 1


@pytest.mark.parametrize(
    "damage", [lambda d: d[:3000], lambda d: d[:3000] + b"\xff\xc1" + d[3000:]]
)
def test_a_damaged_jpeg_still_fails_inside_the_users_try(damage):
    def read(_):
        noise = torch.rand(1).item()
        try:
            image = Image.open(io.BytesIO(damage(jpeg()))).convert("RGB")
        except OSError:
            return "skipped", noise
        return image.crop((0, 0, 9, 9)).resize((4, 4)), noise

    torch.manual_seed(0)
    ours = with_lazy_jpegs(read, None, may_reduce=True)(None)
    torch.manual_seed(0)
    assert ours == read(None) and ours[0] == "skipped"


def test_a_load_that_only_checks_a_file_still_fails_with_the_datasets_own_draws():
    dataset = SimpleNamespace(generator=np.random.default_rng(0))

    def read(_):
        noise = dataset.generator.random()
        try:
            Image.open(io.BytesIO(jpeg()[:3000] + b"\xff\xc1" + jpeg()[3000:])).load()
        except OSError:
            return noise

    assert (
        with_lazy_jpegs(read, dataset, may_reduce=False)(None) == np.random.default_rng(0).random()
    )


def test_packed_tensors_arrive_as_they_were_with_storages_of_their_own():
    table, twice = torch.arange(200_000.0).view(-1, 4), torch.ones(2)
    batch = {
        "view": table[7],
        "column": table[100:200, 1],
        "kinds": [torch.ones(3, dtype=each) for each in (torch.bool, torch.bfloat16, torch.int16)],
        "odd": (torch.tensor(3), torch.empty(0, 4), torch.rand(2, 3).T, "text", np.ones(2)),
        "twice": [twice, twice],
        "many": [torch.rand(1000) for _ in range(100)],
    }
    arrived = pickle.loads(pickle.dumps(Packed(batch)))
    assert contents([arrived]) == contents([batch])
    assert arrived["view"].untyped_storage().nbytes() == 16
    assert arrived["twice"][0] is arrived["twice"][1]
    assert arrived["odd"][2].stride() == batch["odd"][2].stride()


class Arrays(Dataset):
    def __init__(self):
        self.x, self.y = np.random.rand(16, 3), torch.arange(16)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        """A row."""
        x = torch.from_numpy(self.x[index]).float()
        return {"x": x, "target": x, "raw": self.x[index], "y": self.y[index]}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "dataset",
    [Arrays(), Subset(TensorDataset(torch.rand(3, 20).T, torch.arange(20)), range(3, 18))],
)
def test_a_whole_batch_is_indexed_at_once(dataset, workers):
    loader = DataLoader(dataset, 4, True, num_workers=workers)
    assert "whole_batch" in suggested(loader)[0]
    expected = contents(loader)
    for batch in fixed(loader, "whole_batch"):  # as a loop may
        next(iter(batch.values() if isinstance(batch, dict) else batch)).zero_()
        assert isinstance(batch, list) or batch["target"].all()
    assert contents(fixed(loader, "whole_batch")) == expected


class Listed(Dataset):
    def __init__(self, writes=False):
        self.records, self.writes = [{"id": n, "tags": [str(n)]} for n in range(200)], writes

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.records[index]["id"] += self.writes
        facts = type(self.records).__name__, gc.get_freeze_count() > 0, self.records[-2:][0]["id"]
        return self.records[index], *facts, get_worker_info().dataset is self


def test_workers_read_records_from_a_buffer_unless_they_change_them(monkeypatch):
    monkeypatch.setattr(shared_records, "LONG", 100)
    loader = DataLoader(Subset(Listed(), range(8)), 4, num_workers=1, collate_fn=list)
    assert "shared_records" in suggested(loader)[0]
    first = next(iter(fixed(loader, "shared_records")))[1]
    assert first[:4] == ({"id": 1, "tags": ["1"]}, "Records", True, 198)
    assert type(loader.dataset.dataset.records) is list
    records = shared_records.Records([1, 2, 3])
    records[0] = records.pop()
    assert list(records) == [3, 2]
    assert "shared_records" not in suggested(DataLoader(Listed(True), 4, num_workers=1))[0]


class Surroundings(Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        is_own = get_worker_info().dataset is self
        return torch.get_num_threads(), len(os.sched_getaffinity(0)), is_own


def crowd(_worker):
    torch.set_num_threads(3)
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])


def test_workers_get_their_threads_and_cores_after_the_users_own_start(monkeypatch):
    cores = os.sched_getaffinity(0)
    monkeypatch.setenv("DLPROF_CORES", " ".join(map(str, cores)))
    loader = DataLoader(Surroundings(), num_workers=1, worker_init_fn=crowd, collate_fn=list)
    assert list(loader) == [[(3, 1, True)]]
    twin = fixed(loader, "worker_threads", "worker_affinity", "jpeg_rows")
    assert list(twin) == [[(1, len(cores), True)]]


@pytest.mark.exhaustive
def test_fixes_reach_spawned_workers(pictures):
    loader = DataLoader(traps.Photos(pictures), 4, num_workers=1, multiprocessing_context="spawn")
    assert contents(fixed(loader, *EXACT[1:])) == contents(loader)


@pytest.mark.parametrize(("held", "device"), [([0, 0], "cuda"), ([512, 10**9], "cuda:1")])
def test_images_go_to_the_gpu_that_has_the_model(held, device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "memory_allocated", held.__getitem__)
    (fix,) = parse_fixes([{"uint8_images": {"device": "cuda"}}])
    assert fix.install(DataLoader([]), [fix]).read.args[0].args[0].device == device


def test_the_manual_describes_every_fix():
    manual = (traps.Path(traps.__file__).parents[2] / "docs" / "fix.md").read_text()
    assert set(FIXES) <= set(re.findall(r"`(\w+)`(?=.* \| )", manual))


@pytest.mark.parametrize(("own", "ahead"), [({"num_workers": 1, "prefetch_factor": 8}, 8), ({}, 2)])
def test_other_workers_keep_the_loaders_own_prefetch(own, ahead):
    twin = fixed(DataLoader(range(4), **own), {"workers": {"num_workers": 2}})
    assert (twin.num_workers, twin.prefetch_factor) == (2, ahead)


@dataclass(frozen=True)
class Doubling(Fix):
    """All that a new fix needs, besides its line in the registry."""

    name = "doubling"
    needs_workers = False

    @classmethod
    def candidates(cls, context):
        if "hot_spot" in context.profile["findings"]:
            raise KeyError("a fault of the fix's")
        yield Candidate(cls(), f"double {context.batch.tolist()}", "dataset", None)

    def install(self, loader, fixes):
        return LoaderHooks(read=lambda read, _: lambda indices: [2 * x for x in read(indices)])


class Counting(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(5))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("dataset", [range(5), Counting()])
def test_a_new_fix_is_found_and_installed_on_a_stream_too(dataset, workers, monkeypatch):
    monkeypatch.setitem(FIXES, "doubling", Doubling)
    loader = DataLoader(dataset, 2, num_workers=workers)
    assert "doubling" in suggested(loader)[0]
    assert torch.cat(list(fixed(loader, "doubling"))).tolist() == [0, 2, 4, 6, 8]


def test_a_fix_that_fails_to_look_is_named_and_the_others_go_on(monkeypatch):
    monkeypatch.setitem(FIXES, "doubling", Doubling)
    seen = profile("gc_pauses", "hot_spot")
    found = survey(DataLoader(range(5), 2), seen)
    assert "KeyError" in found["failures"]["doubling"]
    assert "gc_freeze" in [each["fix"] for each in found["candidates"]]
