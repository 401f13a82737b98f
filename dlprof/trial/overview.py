"""Describes a dataset, the fields of one sample, and its source files."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import IterableDataset

from dlprof.datasets import images
from dlprof.instrument.loaders.describe import length
from dlprof.instrument.objects.batches import members, weigh
from dlprof.instrument.objects.datasets import files_of, find_dataset_hook, layers
from dlprof.records import schema
from dlprof.video import SUFFIXES as VIDEO_SUFFIXES
from dlprof.video.containers import is_truncated

FILES_INSPECTED = 48
MAX_FIELDS = 200
MAX_REPR = 1000


def overview(dataset: Any, build_s: float | None) -> schema.Overview:
    sample = next(iter(dataset)) if isinstance(dataset, IterableDataset) else dataset[0]
    fields = list(_fields(sample, ""))
    sequences = [
        length(vars(d).get("sequences")) for d in layers(dataset) if hasattr(d, "__dict__")
    ]
    files, inspected = _media_files(dataset)
    found = Counter(map(source_facts, inspected))
    return {
        "kind": "overview",
        "repr": repr(dataset)[:MAX_REPR],
        "length": length(dataset),
        "sequences": sum(filter(None, sequences)) or None,
        "sample_data": bool(find_dataset_hook(dataset, "sample_data")),
        "notes": find_dataset_hook(dataset, "notes") or [],
        "sample_bytes": sum(field["bytes"] or 0 for field in fields),
        "fields": fields[:MAX_FIELDS],
        "files": len(files),
        "files_inspected": len(inspected),
        "sources": [facts.of_files(count) for facts, count in found.most_common()],
        "dataset_build_s": build_s,
    }


def _fields(value: Any, path: str) -> Iterator[schema.Field]:
    parts = members(value)
    is_plain_list = isinstance(value, list | tuple) and all(
        type(v) in (int, float, str) for v in value
    )
    if parts and not (is_plain_list and len(set(map(type, value))) == 1):
        for key, part in parts:
            yield from _fields(part, f"{path}[{key}]" if isinstance(key, int) else f"{path}.{key}")
        return
    array = np.asarray(value) if isinstance(value, Image.Image) else value
    is_array = isinstance(array, torch.Tensor | np.ndarray)
    own_shape = None if parts is None else [len(parts)]
    yield {
        "path": path.removeprefix(".") or "sample",
        "type": type(value).__name__,
        "shape": list(array.shape) if is_array else own_shape,
        "dtype": str(array.dtype).removeprefix("torch.") if is_array else None,
        "bytes": array.nbytes if is_array else weigh(value).bytes or None,
    }


def _media_files(dataset: Any) -> tuple[list[Path], list[Path]]:
    """Return the dataset's image and video files, and a seeded draw from them."""
    suffixes = VIDEO_SUFFIXES + images.SUFFIXES
    files = sorted(file for file in files_of(dataset) if file.suffix.lower() in suffixes)
    drawn = np.random.default_rng(0).permutation(len(files))[:FILES_INSPECTED]
    return files, [files[n] for n in drawn]


class SourceFacts(NamedTuple):
    codec: str
    width: int | None = None
    height: int | None = None
    keyframe_spacing: float | None = None

    def of_files(self, count: int) -> schema.Source:
        return {
            "width": self.width,
            "height": self.height,
            "codec": self.codec,
            "keyframe_spacing": self.keyframe_spacing,
            "files": count,
        }


def source_facts(file: Path) -> SourceFacts:
    unreadable = SourceFacts(f"unreadable: {file}")
    if file.suffix.lower() in VIDEO_SUFFIXES:
        from dlprof.video.facts import video_facts

        video = video_facts(str(file))
        if video is None or is_truncated(str(file)):
            return unreadable
        return SourceFacts(video.codec, video.width, video.height, video.keyframe_spacing)
    try:
        with Image.open(file) as image:
            return SourceFacts(str(image.format).lower(), image.width, image.height)
    except OSError:
        return unreadable


def source_times(seconds_by_file: dict[str, list[float]]) -> Iterator[schema.SourceTime]:
    """Yield the mean time to read a clip, for each resolution of the source videos."""
    by_size: dict[tuple[int, int], list[float]] = {}
    for file, seconds in seconds_by_file.items():
        if "://" in file:  # remote files are not inspected
            continue
        facts = source_facts(Path(file))
        by_size.setdefault((facts.width or 0, facts.height or 0), []).extend(seconds)
    for (width, height), seconds in sorted(by_size.items()):
        yield {
            "kind": "source_time",
            "width": width,
            "height": height,
            "clips": len(seconds),
            "mean_s": fmean(seconds),
        }
