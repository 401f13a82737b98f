"""What a dataset is, what one sample holds, and what its source files are."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import IterableDataset

from dlprof.capture.describe import length
from dlprof.datasets import images
from dlprof.probes.sources import files_of, hook, layers
from dlprof.probes.structure import members, weigh
from dlprof.records import Record
from dlprof.video import SUFFIXES as VIDEO_SUFFIXES
from dlprof.video.containers import is_truncated

FILES_INSPECTED = 48
MAX_FIELDS = 200
MAX_REPR = 1000


def overview(dataset: Any) -> Record:
    sample = next(iter(dataset)) if isinstance(dataset, IterableDataset) else dataset[0]
    fields = list(_fields(sample, ""))
    sequences = [
        length(vars(d).get("sequences")) for d in layers(dataset) if hasattr(d, "__dict__")
    ]
    return {
        "repr": repr(dataset)[:MAX_REPR],
        "length": length(dataset),
        "sequences": sum(filter(None, sequences)) or None,
        "sample_data": bool(hook(dataset, "sample_data")),
        "notes": hook(dataset, "notes") or [],
        "sample_bytes": sum(field["bytes"] or 0 for field in fields),
        "fields": fields[:MAX_FIELDS],
        **_sources(dataset),
    }


def _fields(value: Any, path: str) -> Iterator[Record]:
    parts = members(value)
    is_plain_list = isinstance(value, list | tuple) and all(
        type(v) in (int, float, str) for v in value
    )
    if parts and not (is_plain_list and len(set(map(type, value))) == 1):
        for key, part in parts:
            yield from _fields(part, f"{path}[{key}]" if isinstance(key, int) else f"{path}.{key}")
        return
    field = {"path": path.removeprefix(".") or "sample", "type": type(value).__name__}
    array = np.asarray(value) if isinstance(value, Image.Image) else value
    if isinstance(array, torch.Tensor | np.ndarray):
        dtype = str(array.dtype).removeprefix("torch.")
        yield field | {"shape": list(array.shape), "dtype": dtype, "bytes": array.nbytes}
    else:
        shape = None if parts is None else [len(parts)]
        yield field | {"shape": shape, "dtype": None, "bytes": weigh(value)[0] or None}


def _sources(dataset: Any) -> Record:
    """A seeded draw from the image and video files, grouped by what they hold."""
    suffixes = VIDEO_SUFFIXES + images.SUFFIXES
    files = sorted(file for file in files_of(dataset) if file.suffix.lower() in suffixes)
    drawn = [files[n] for n in np.random.default_rng(0).permutation(len(files))[:FILES_INSPECTED]]
    found = Counter(tuple(source_facts(file).items()) for file in drawn)
    sources = [dict(facts) | {"files": count} for facts, count in found.most_common()]
    return {"files": len(files), "files_inspected": len(drawn), "sources": sources}


def source_facts(file: Path) -> Record:
    unreadable = {
        "width": None,
        "height": None,
        "codec": f"unreadable: {file}",
        "keyframe_spacing": None,
    }
    if file.suffix.lower() in VIDEO_SUFFIXES:
        from dlprof.video.facts import video_facts

        video = video_facts(str(file))
        if video is None or is_truncated(str(file)):
            return unreadable
        keys = ("width", "height", "codec", "keyframe_spacing")
        return {key: getattr(video, key) for key in keys}
    try:
        with Image.open(file) as image:
            codec = str(image.format).lower()
            return unreadable | {"width": image.width, "height": image.height, "codec": codec}
    except OSError:
        return unreadable


def source_times(seconds_by_file: dict[str, list[float]]) -> Iterator[Record]:
    """The time to read a clip, by the size of its source."""
    by_size: dict[tuple[int, int], list[float]] = {}
    for file, seconds in seconds_by_file.items():
        facts = source_facts(Path(file))
        by_size.setdefault((facts["width"] or 0, facts["height"] or 0), []).extend(seconds)
    for (width, height), seconds in sorted(by_size.items()):
        yield {"width": width, "height": height, "clips": len(seconds), "mean_s": fmean(seconds)}
