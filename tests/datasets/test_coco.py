import itertools
import json

import pytest
import torch
from PIL import Image, ImageDraw

from dlprof.datasets.coco import Coco
from dlprof.datasets.detection import DetectionMapper
from dlprof.errors import ConfigError, DataError
from dlprof.loaders.endless import EndlessSampler
from dlprof.loaders.torch_loader import torch_loader

import support

BOX = {
    "image_id": 7,
    "category_id": 90,
    "bbox": [20, 10, 60, 40],
    "segmentation": [[20, 10, 80, 10, 80, 50]],
}
CONTENT = {
    "images": [{"id": 7, "file_name": "é.png", "width": 200, "height": 100}],
    "annotations": [
        BOX,
        BOX | {"iscrowd": 1, "segmentation": {"counts": []}},
        BOX | {"bbox": [5, 5, 0, 0]},
    ],
    "categories": [{"id": 90, "name": "thing"}, {"id": 3, "name": "other"}],
}


@pytest.fixture
def root(tmp_path):
    for folder in ("annotations", "val2017"):
        (tmp_path / folder).mkdir()
    image = Image.new("RGB", (200, 100))
    ImageDraw.Draw(image).rectangle((20, 10, 79, 49), "white")
    image.save(tmp_path / "val2017/é.png")
    (tmp_path / "annotations/instances_val2017.json").write_text(json.dumps(CONTENT))
    return tmp_path


def test_boxes_and_outlines_follow_the_resize_and_the_flip(root):
    torch.manual_seed(0)
    dataset, lefts = Coco(str(root), mapper=DetectionMapper([640, 800])), set()
    for sample in (dataset[0] for _ in range(12)):
        height, width = sample["image"].shape[1:]
        assert 640 <= height <= 667 and width <= 1333
        white = (sample["image"][0] > 127).nonzero().flip(1)
        seen = [*white.min(0).values.tolist(), *(white.max(0).values + 1).tolist()]
        assert sample["boxes"].tolist() == [pytest.approx(seen, abs=1)]
        assert sample["polygons"][0][0].max(0).tolist() == pytest.approx(seen[2:], abs=1)
        assert sample["labels"].tolist() == [2]
        lefts.add(seen[0] < width / 2)
    assert lefts == {True, False}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_serialized_records_are_the_plain_ones_however_the_file_was_saved(root, encoding):
    plain = Coco(str(root), serialize=False).records
    (root / "saved.json").write_text(
        json.dumps(CONTENT, ensure_ascii=False, indent=1), encoding, newline="\r\n"
    )
    assert list(Coco(str(root), "saved.json", "val2017").records) == plain


def test_a_wrong_file_or_folder_is_named(root):
    (root / "wrong.json").write_text(json.dumps({"annotations": []}))
    with pytest.raises(DataError, match=r"wrong\.json is not in COCO's format \(it lacks 'images'"):
        Coco(str(root))
    with pytest.raises(ConfigError, match=r"dataset\.images=DIR"):
        Coco(str(root), "annotations/instances_val2017.json", images="annotations")


def test_ranks_share_one_endless_stream_of_shuffles():
    streams = [list(itertools.islice(EndlessSampler(10, 0, rank, 2), 10)) for rank in (0, 1)]
    first, second = (streams[0][part] + streams[1][part] for part in (slice(5), slice(5, 10)))
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second


def test_grouped_batches_are_lists_of_one_orientation_and_an_epoch_is_the_datasets_length():
    dataset = support.build_dataset(
        "dataset=coco", "dataset.aspect_grouping=true", "dataset.mapper=null"
    )
    loader = torch_loader(dataset, 5, shuffle=True)
    batches = list(itertools.islice(loader, 500))
    assert {(type(batch), len(batch)) for batch in batches} == {(list, 5)}
    assert all(len({record["width"] for record in batch}) == 1 for batch in batches)
    assert loader.dlprof_epoch_batches == 410


def with_annotation(root, **changed):
    content = CONTENT | {"annotations": [BOX, BOX | {"id": 41} | changed]}
    (root / "annotations/instances_val2017.json").write_text(json.dumps(content))
    return Coco(str(root))[0]["annotations"]


@pytest.mark.parametrize("spell", [str, float])
def test_ids_may_be_spelled_in_other_ways(root, spell):
    clean, spelled = with_annotation(root, image_id=spell(7), category_id=spell(90))
    assert spelled == clean
    categories = [{"id": spell(number)} for number in (100, 90)]
    file = root / "annotations/instances_val2017.json"
    file.write_text(json.dumps(CONTENT | {"categories": categories}))
    assert Coco(str(root))[0]["annotations"][0]["category_id"] == 1


def test_a_polygons_numbers_may_be_text(root):
    clean, spelled = with_annotation(root, segmentation=[list(map(str, BOX["segmentation"][0]))])
    assert spelled == clean


@pytest.mark.parametrize(
    "changed",
    [{"bbox": each} for each in ([1, 2, 3], "1,2,3,4", [1, 2, "x", 4], None)]
    + [{"segmentation": each} for each in ("[[1, 2]]", [[1, 2, 3]], [1, 2], [["a", "b"]])],
    ids=str,
)
def test_a_bad_shape_names_its_annotation(root, changed):
    with pytest.raises(DataError, match=f"annotation 41: its {next(iter(changed))}"):
        with_annotation(root, **changed)
