"""`dataset=coco`: COCO-format annotations as a list of records, and a mapper that loads each."""

import json
import pickle
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dlprof.config.options import Config, PathText, Target
from dlprof.datasets.files import root_folder
from dlprof.datasets.sample_data import generate_once, synthetic_photo
from dlprof.errors import ConfigError, DataError
from dlprof.loaders.endless import AspectGroups, EndlessSampler
from dlprof.storage.locations import Location, candidate_paths, read_json
from dlprof.storage.remote import RemotePath

Record = dict[str, Any]

ANNOTATION_PATTERNS = ("*.json", "annotations/instances_train*.json", "annotations/*.json")
SAMPLE_FILES, SAMPLE_RECORDS = 32, 2048


class SerializedRecords(Sequence[Record]):
    """Records pickled into one tensor, whose pages forked workers can share. Reading a Python
    object changes its reference count, so a worker copies its page; reading bytes does not."""

    def __init__(self, records: Iterable[Record]) -> None:
        import torch

        buffer, ends = bytearray(), [0]
        for record in records:
            buffer += pickle.dumps(record, pickle.HIGHEST_PROTOCOL)
            ends.append(len(buffer))
        self._bytes = torch.frombuffer(buffer, dtype=torch.uint8).clone()
        self._ends = torch.tensor(ends)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        start, end = self._ends.numpy()[index : index + 2]
        return pickle.loads(self._bytes.numpy()[start:end].data)


class Coco:
    """A COCO-format dataset. A sample is an image's record, passed through `mapper` if given."""

    dlprof_collate = list

    def __init__(
        self,
        root: PathText | None,
        annotations: PathText | None = None,
        images: PathText | None = None,
        resolution: Any = None,  # the mapper refers to it
        mapper: Target | None = None,
        serialize: bool = True,
        aspect_grouping: bool = False,
    ) -> None:
        self.dlprof_sample_data = root is None
        self.root = folder = self.prepare({"root": root})
        self.classes, records = read_records(folder, _annotation_file(folder, annotations), images)
        self._is_wide = np.array([record["width"] > record["height"] for record in records])
        self.records: Sequence[Record] = SerializedRecords(records) if serialize else records
        self.mapper: Callable[[Record], Any] | None = mapper
        self._aspect_grouping = aspect_grouping

    @staticmethod
    def check(options: Config) -> None:
        if options["root"] is not None:
            try:
                _annotation_file(root_folder(options["root"]), options["annotations"])
            except DataError as error:
                raise ConfigError(f"annotations: {error}.") from None

    @staticmethod
    def prepare(options: Config) -> Location:
        return (
            root_folder(options["root"]) if options["root"] else generate_once("coco-1", _generate)
        )

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Any:
        record = self.records[index]
        return self.mapper(record) if self.mapper else record

    def __repr__(self) -> str:
        return f"Coco({len(self):,} images, {len(self.classes)} classes)"

    def dlprof_file(self, index: int) -> str:
        return str(self.records[index]["file_name"])

    def dlprof_sampler(self, seed: int, rank: int, ranks: int) -> EndlessSampler:
        return EndlessSampler(len(self), seed, rank, ranks)

    def dlprof_batch_sampler(self, sampler: Iterable[int], batch_size: int) -> AspectGroups | None:
        return AspectGroups(sampler, batch_size, self._is_wide) if self._aspect_grouping else None


def read_records(
    root: Location, file: Location, images: str | None
) -> tuple[list[str], list[Record]]:
    """Return the class names, and a record for each image. Classes are numbered from 1."""
    content, at = read_json(file), ""
    try:
        categories = sorted(content.get("categories", []), key=lambda category: _id(category["id"]))
        numbers = {_id(category["id"]): n for n, category in enumerate(categories, start=1)}
        by_image = defaultdict(list)
        for nth, each in enumerate(content.get("annotations", [])):
            at = f"annotation {each.get('id', f'number {nth + 1}')}: "
            by_image[_id(each["image_id"])].append(
                {
                    "bbox": _box(each["bbox"]),
                    "category_id": numbers.setdefault(_id(each["category_id"]), len(numbers) + 1),
                    "iscrowd": int(each.get("iscrowd") or 0),
                    "segmentation": _outline(each.get("segmentation") or []),
                }
            )
        at = ""
        names = [image["file_name"].replace("\\", "/") for image in content["images"]]
        folder = _image_folder(root, file, images, names[0])
        records = [
            {
                "file_name": _image_file(folder, name),
                "height": int(image["height"]),
                "width": int(image["width"]),
                "annotations": by_image.get(_id(image["id"]), []),
            }
            for image, name in zip(content["images"], names, strict=True)
        ]
    except (KeyError, IndexError, AttributeError, TypeError, ValueError) as error:
        if isinstance(error, ConfigError):
            raise
        what = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise DataError(
            f"{file} is not in COCO's format ({at}{what}). It needs images with id, file_name, "
            "height and width, and annotations with image_id, category_id and a bbox of four "
            "numbers"
        ) from None
    return [category.get("name", "") for category in categories], records


def _id(given: Any) -> tuple[int, str]:
    """Return a key that is one for 7, 7.0 and "7", and sorts numbers by their size."""
    if whole := re.fullmatch(r"(0|-?[1-9]\d*)(\.0+)?", str(given)):
        return int(whole[1]), ""
    return 0, str(given)


def _box(given: Any) -> list[float]:
    with suppress(TypeError, ValueError):
        if (box := np.asarray_chkfinite(given, float)).shape == (4,):
            return list(box.tolist())
    raise ValueError(f"its bbox is {given!r:.60}")


def _outline(given: Any) -> Any:
    """Return polygons as numbers, or a run-length mask as it is."""
    if isinstance(given, dict):
        return given
    with suppress(TypeError, ValueError):
        polygons = [np.asarray_chkfinite(each, float) for each in given]
        if isinstance(given, list) and all(e.ndim and not e.size % 2 for e in polygons):
            return [each.ravel().tolist() for each in polygons]
    raise ValueError(f"its segmentation is no list of polygons, but {given!r:.60}")


def _image_file(folder: Location, name: str) -> str:
    if isinstance(folder, RemotePath):  # a store does not resolve ./ and ../ by itself
        return str(folder / name)
    return name if name.startswith("/") else f"{folder}/{name}"


def _annotation_file(root: Location, given: str | None) -> Location:
    if given:
        found = [path for path in candidate_paths(root, given) if path.is_file()][:1]
    else:
        matches = (
            sorted((p for p in root.glob(each) if p.name[0] != "."), key=str)
            for each in ANNOTATION_PATTERNS
        )
        found = next(filter(None, matches), [])
    if len(found) != 1:
        what = (
            f"{given} does not exist" if given else f"there are {len(found)} JSON files in {root}"
        )
        raise ConfigError(f"annotations: {what}; name one with dataset.annotations=FILE.")
    return found[0]


def _image_folder(root: Location, annotations: Location, given: str | None, first: str) -> Location:
    """Find the folder that holds `first`. COCO pairs instances_val2017.json with val2017/."""
    split = annotations.stem.rpartition("_")[2]
    usual = [root, root / "images", root / split, root / "images" / split, annotations.parent]
    for folder in candidate_paths(root, given) if given else usual:
        if (folder / first).is_file():
            return folder
    raise ConfigError(
        f"dataset.images: {first}, the first image in {annotations}, is not in {given or root}; "
        "name its folder with dataset.images=DIR."
    )


def _generate(folder: Path) -> None:
    random = np.random.default_rng(0)
    sizes = [(480, 640) if number % 4 == 0 else (640, 480) for number in range(SAMPLE_FILES)]
    (folder / "images").mkdir()
    for number, size in enumerate(sizes):
        Image.fromarray(synthetic_photo(*size, number)).save(
            folder / f"images/{number}.jpg", quality=92
        )
    images, annotations = [], []
    for number in range(SAMPLE_RECORDS):
        width, height = sizes[number % SAMPLE_FILES]
        images.append(
            {
                "id": number,
                "file_name": f"{number % SAMPLE_FILES}.jpg",
                "width": width,
                "height": height,
            }
        )
        for x, y, w, h, category in random.integers(
            [0, 0, 20, 20, 1], [280, 280, 200, 200, 11], (7, 5)
        ).tolist():
            outline = [[x, y, x + w, y, x + w, y + h, x, y + h]]
            annotations.append(
                {
                    "image_id": number,
                    "category_id": category,
                    "bbox": [x, y, w, h],
                    "segmentation": outline,
                }
            )
    categories = [{"id": number, "name": f"class_{number}"} for number in range(1, 11)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "annotations.json").write_text(json.dumps(content))
