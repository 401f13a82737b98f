import csv
import io
import json
import shutil

import numpy as np
import pytest
import torch

from dlprof.datasets.multicam import Multicam
from dlprof.errors import ConfigError, DataError

from support import QUICK, unwrapped
from videos import CAMERAS, POINT, numbers_in, write_numbered, write_taco

VIEWS = ["dataset.context_views=2", "dataset.target_views=1"]


@pytest.fixture(scope="module")
def taco(tmp_path_factory):
    return write_taco(tmp_path_factory.mktemp("taco"))


@pytest.fixture
def copy(taco, tmp_path):
    return shutil.copytree(taco, tmp_path / "taco")


def multicam(root, resolution="48x64", **options):
    return Multicam(str(root), resolution, **{"context_views": 2, "target_views": 1} | options)


def test_a_sample_is_one_snippet_from_every_view(taco):
    dataset = multicam(taco, stride=6, masks=True)
    sample = dataset[6]
    assert len(dataset) == 7
    assert sample["context_rgb"].shape == (2, 4, 48, 64, 3)
    assert (sample["target_rgb"].shape, sample["target_rgb"].dtype) == (
        (1, 4, 48, 64, 3),
        torch.uint8,
    )
    assert [numbers_in(clip) for clip in (*sample["context_rgb"], *sample["target_rgb"])] == [
        [36, 37, 38, 39]
    ] * 3
    assert sorted(sample["context_cameras"] + sample["target_cameras"]) == list(CAMERAS)
    assert sample["context_masks"].shape == (2, 4, 48, 64)
    assert sample["context_masks"][0, :, 0, 0].tolist() == [7, 7, 7, 7]  # clamped from 7, 7, 8, 8
    assert dataset[1]["context_masks"][0, :, 0, 0].tolist() == [1, 1, 2, 2]
    assert dataset.dlprof_notes == ["Skipped 1 row without video: no video"]


@pytest.mark.parametrize("resize", ["decoder", "after", "after_float"])
@pytest.mark.parametrize("resolution", ["native", "60x200", 64])
def test_a_projected_point_lands_on_its_spot(taco, resolution, resize):
    sample = multicam(taco, resolution, resize=resize)[0]
    for role in ("context", "target"):
        views = zip(
            *(sample[f"{role}_{part}"] for part in ("rgb", "intrinsics", "extrinsics")), strict=True
        )
        for clip, intrinsics, extrinsics in views:
            seen = intrinsics.numpy() @ (extrinsics.numpy() @ [*POINT, 1])[:3]
            spot = (
                np.argwhere((clip[0, ..., 0].int() - clip[0, ..., 1] > 128).numpy()).mean(axis=0)
                + 0.5
            )
            assert spot[::-1] == pytest.approx(seen[:2] / seen[2], abs=0.75)


def test_native_views_keep_their_own_sizes(taco):
    sample = multicam(taco, "native", masks=True)[0]
    for camera, clip, masks in zip(
        *(sample[f"context_{part}"] for part in ("cameras", "rgb", "masks")), strict=True
    ):
        assert clip.shape[1:3] == masks.shape[1:] == CAMERAS[camera][::-1]


def test_views_are_seeded_change_with_the_epoch_and_can_be_chosen(taco):
    def views(dataset, epoch):
        dataset.set_epoch(epoch)
        return [dataset[index]["context_cameras"] for index in range(4)]

    assert views(multicam(taco), 0) == views(multicam(taco), 0) != views(multicam(taco), 1)
    assert views(multicam(taco, seed=1), 0) != views(multicam(taco), 0)
    own = multicam(taco, view_sampler=lambda cameras, *_: (cameras[:1], cameras[:1]))
    assert own[0]["target_cameras"] == ["00000017"]


def resaved(text, delimiter=",", header=str, before="", line_end="\n", cell=str):
    first, *rows = csv.reader(io.StringIO(text))
    out = io.StringIO()
    writer = csv.writer(out, delimiter=delimiter, lineterminator=line_end)
    writer.writerows([map(header, first), [""] * len(first), *(map(cell, row) for row in rows)])
    return before + out.getvalue()


SAVED_AS = {
    "excel": ("utf-8-sig", {"delimiter": ";", "line_end": "\r\n", "before": "sep=;\r\n"}),
    "unicode text": ("utf-16", {"delimiter": "\t"}),
    "titled": (
        "cp1252",
        {"before": "Séquences, all\n\n", "header": lambda h: f" {h.replace('_', ' ').title()} "},
    ),
    "windows paths": (
        "utf-8",
        {"cell": lambda c: c.replace("/", "\\") if c.startswith("videos") else c},
    ),
    "numbers": ("utf-8", {"cell": lambda c: {"40": "40.0"}.get(c, c.replace("00000017", "17"))}),
}


@pytest.mark.parametrize(("encoding", "options"), SAVED_AS.values(), ids=SAVED_AS)
def test_an_index_as_spreadsheets_save_it_gives_the_same_samples(taco, tmp_path, encoding, options):
    index = tmp_path / "saved.csv"
    index.write_bytes(resaved((taco / "taco_info.csv").read_text(), **options).encode(encoding))
    assert multicam(taco, index=str(index)).sequences == multicam(taco).sequences


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("camera_ids", "cams", "no header row with the columns camera_ids"),
        (",40,", ",many,", "line 2: n_frames is 'many'"),
        ('"', "", "line 2 has more cells than the header"),
    ],
)
def test_an_index_that_cannot_be_understood_says_where(copy, old, new, message):
    index = copy / "taco_info.csv"
    index.write_text(index.read_text().replace(old, new))
    with pytest.raises(DataError, match=message):
        multicam(copy)


@pytest.mark.parametrize("name", ["22070938.mp4", "22070938_masks.npy", "calibration.json"])
def test_a_missing_file_is_named(copy, name):
    next(copy.rglob(name)).unlink()
    with pytest.raises(ConfigError, match=f"no usable sequence.*{name}"):
        multicam(copy, masks=True)


def test_a_camera_without_calibration_is_left_out_and_named(copy):
    calibration = json.loads((copy / "calibration.json").read_text())
    del calibration["22070938"]
    (copy / "calibration.json").write_text(json.dumps(calibration), "utf-8-sig")
    dataset = multicam(copy, context_views=1)
    assert dataset.sequences[0].cameras == ("00000017", "22139905")
    assert f"22070938 in {copy}/calibration.json" in dataset.dlprof_notes[0]


def test_a_sequence_shorter_than_a_snippet_or_than_its_index_is_named(copy):
    with pytest.raises(ConfigError, match=r"shorter than a snippet of 41 frames: .*20230927_017"):
        multicam(copy, past_frames=40)
    write_numbered(next(copy.rglob("22070938.mp4")), frames=20)
    with pytest.raises(DataError, match=r"22070938\.mp4 has 20 frames, and the index says 40"):
        multicam(copy)[0]


@pytest.mark.exhaustive
def test_the_video_profile_is_one_report(cli, taco):
    steps = "+video_profile=overview,sample_native,workers_2"
    done = cli(
        "experiment=video_profile",
        steps,
        f"dataset.root={taco}",
        *VIEWS,
        "dataset.masks=true",
        "dataset.stride=1",
        *QUICK,
    )
    assert done.code == 0, done.stderr
    overview = done.one("overview", 0)
    assert (overview["length"], overview["sequences"]) == (37, 1)
    assert {
        (s["width"], s["codec"], s["keyframe_spacing"], s["files"]) for s in overview["sources"]
    } == {(128, "h264", 12, 2), (256, "h264", 12, 1)}
    rgb = next(field for field in overview["fields"] if field["path"] == "context_rgb")
    assert (rgb["shape"], rgb["dtype"], rgb["bytes"]) == (
        [2, 4, 376, 512, 3],
        "uint8",
        24 * 376 * 512,
    )
    latency = done.one("latency", 1)
    assert 0 < latency["p1_s"] <= latency["p50_s"] <= latency["p99_s"]
    assert 0 < latency["stages_s"] < latency["staged_sample_s"]
    assert [(t["width"], t["height"]) for t in done.records("source_time", 1)] == [
        (128, 96),
        (256, 128),
    ]
    assert {"open", "decode", "resize", "calibration", "masks"} < {
        s["name"] for s in done.records("stage", 2)
    }
    for words in (
        "keyframes every",
        "sum of named stages",
        "by source",
        "workers_2",
        "1 row without video",
    ):
        assert words in unwrapped(done.stdout)
