import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

from dlprof.datasets.mixing import Concat, Repeat, SamplesPerEpoch
from dlprof.loaders.dynamic import DynamicBatches, dynamic_loader

from support import QUICK, build_dataset, custom


@pytest.fixture(scope="module")
def scenes():
    return build_dataset("dataset=multiview", "dataset.resolution=[48x32,28x56]")


def test_a_batch_is_a_dict_for_each_view(scenes):
    batch = next(iter(dynamic_loader(scenes, max_images=7, views=3, resolutions=["28x56"])))
    shapes = {key: tuple(getattr(value, "shape", ())) for key, value in batch[0].items()}
    assert len(batch) == 3
    assert shapes == {
        "img": (2, 3, 28, 56),
        "depthmap": (2, 28, 56, 1),
        "pts3d": (2, 28, 56, 3),
        "valid_mask": (2, 28, 56),
        "camera_intrinsics": (2, 3, 3),
        "camera_pose": (2, 4, 4),
        "label": (),
        "instance": (),
    }
    assert len({view["instance"][0] for view in batch}) == 3


def test_points_project_back_to_their_pixels_and_the_centre_stays_central(scenes):
    view = scenes[5, "48x32", 2][0]
    in_camera = (view["pts3d"] - view["camera_pose"][:3, 3]) @ view["camera_pose"][:3, :3]
    seen = in_camera @ view["camera_intrinsics"].T
    assert view["valid_mask"][40, 3]
    assert (seen[40, 3, :2] / seen[40, 3, 2]).tolist() == pytest.approx([3.5, 40.5], abs=1e-3)
    assert torch.allclose(in_camera[..., 2:], view["depthmap"])
    assert view["camera_intrinsics"].flatten().tolist() == pytest.approx(
        [50, 0, 16, 0, 50, 24, 0, 0, 1]
    )


@given(
    samples=st.integers(1, 200),
    ranks=st.integers(1, 4),
    budget=st.integers(1, 20),
    epoch=st.integers(0, 3),
)
def test_ranks_take_batches_in_turn_within_the_budget(samples, ranks, budget, epoch):
    def batches(rank, ranks):
        sampler = DynamicBatches(
            samples, ["a", "b"], (2, 6), budget, None, True, False, 0, rank, ranks
        )
        sampler.set_epoch(epoch)
        assert len(sampler) == len(list(sampler))
        return list(sampler)

    whole = batches(0, 1)
    assert sorted(index[0] for batch in whole for index in batch) == list(range(samples))
    assert all(len(batch) == max(1, budget // batch[0][2]) for batch in whole[:-1])
    assert all(len({index[1:] for index in batch}) == 1 for batch in whole)
    assert all(batches(r, ranks) == whole[r::ranks][: len(whole) // ranks] for r in range(ranks))


class Echo:
    def __init__(self, name, length):
        self.name, self.length = name, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.name, index


def test_mixes_pass_the_rest_of_an_index_on():
    mix = Concat([Echo("a", 2), Repeat(Echo("b", 3), 2)])
    assert len(mix) == 8
    assert [mix[1], mix[6], mix[2, 518, 4]] == [("a", 1), ("b", 1), ("b", (0, 518, 4))]


def test_each_epoch_draws_anew_even_in_persistent_workers():
    mix = Concat([SamplesPerEpoch(range(100), 10)])
    loader, drawn = DataLoader(mix, 10, num_workers=1, persistent_workers=True), []
    for epoch in (0, 1, 0):
        mix.set_epoch(epoch)
        drawn += [batch.tolist() for batch in loader]
    assert drawn[0] == drawn[2] != drawn[1]
    assert len(set(drawn[0])) == 10
    assert sorted(SamplesPerEpoch(range(3), 6)) == [0, 0, 1, 1, 2, 2]


@pytest.mark.exhaustive
def test_multiview_epochs_reports_each_loader_by_epoch_and_shape(cli):
    done = cli("experiment=multiview_epochs", "parts.scenes.resolution=[42,28x42]")
    assert done.code == 0, done.stdout
    epochs = [(e["loader"], e["epoch"], e["samples"]) for e in done.records("epoch")]
    assert epochs == [("train", 0, 96), ("train", 1, 96), ("test", 0, 72), ("test", 1, 72)]
    train, test = (
        [b for b in done.records("batch") if b["loader"] == n] for n in ("train", "test")
    )
    assert {(b["views"], *b["shape"]) for b in test} == {(4, 6, 3, 42, 42)}
    assert {b["views"] for b in train} == {2, 3, 4}
    assert all(b["name"].startswith("scene_") and b["images"] <= 12 for b in train)
    assert sum(s["batches"] for s in done.records("shape")) == len(train) + len(test)
    result = done.records("result")[1]
    assert result["images_per_s"] == pytest.approx(4 * result["samples_per_s"])
    assert done.one("summary")["loader"] == "train"
    events = EventAccumulator(str(done.out / "tensorboard")).Reload()
    assert [point.step for point in events.Scalars("test/epoch/images_per_s")] == [0, 1]


def test_test_datasets_have_their_own_batch_size(cli):
    extra = [
        "+dataset@test_datasets.val=synthetic",
        "test_datasets.val.length=10",
        "+test_datasets.val.batch_size=4",
    ]
    done = cli(*custom("Stream"), *extra, "measure.epochs=1")
    assert [b["samples"] for b in done.records("batch") if b["loader"] == "val"] == [4, 4, 2]
    assert "duplicate_samples" not in done.stdout
    assert done.records("loader")[1]["sampler"].endswith("SequentialSampler")


@pytest.mark.slow
def test_sample_and_overview_work_on_a_stream(cli):
    done = cli("-m", *custom("Stream"), "workload=overview,sample", *QUICK)
    assert done.code == 0, done.stderr
    assert done.one("overview", 0)["fields"][0]["shape"] == [4]
    assert done.one("latency", 1)["mean_s"] > 0


def test_a_spare_copy_of_the_cameras_is_no_second_scene(scenes, tmp_path):
    shutil.copytree(next(scenes.root.rglob("cameras.json")).parent, scene := tmp_path / "scene")
    shutil.copy(scene / "cameras.json", scene / "old_cameras.json")
    assert len(build_dataset("dataset=multiview", f"dataset.root={tmp_path}").sequences) == 1
