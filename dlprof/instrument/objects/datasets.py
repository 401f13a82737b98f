"""Finds what a dataset is made of: the datasets inside it, and the file behind each sample."""

import os
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from torch.utils.data import ConcatDataset, Dataset, Subset

from dlprof.instrument.core.guard import is_from_signal_handler, quietly
from dlprof.instrument.core.proxies import DatasetProxy
from dlprof.instrument.objects.walk import is_a, pipeline_stages

Locator = Callable[[Any], str | None]

# Attributes under which datasets commonly list their files, one entry for each sample.
FILE_LISTS = (
    "samples",
    "imgs",
    "files",
    "paths",
    "images",
    "filenames",
    "file_list",
    "file_paths",
    "image_paths",
    "image_files",
    "img_paths",
    "video_paths",
    "items",
)
ROOT_ATTRIBUTES = ("root", "root_dir", "data_dir", "data_root", "folder", "directory", "path")


def layers(dataset: Any, depth: int = 8) -> Iterator[Any]:
    """Yield the dataset, then those that it wraps, outermost first."""
    yield dataset
    fields = getattr(dataset, "__dict__", {})
    parts = fields.get("datasets")
    named = [fields["dataset"]] if "dataset" in fields else []
    inner = named or [value for value in fields.values() if isinstance(value, Dataset)]
    for part in (parts if isinstance(parts, list | tuple) else inner) if depth else ():
        yield from layers(part, depth - 1)


def find_dataset_hook(dataset: Any, name: str) -> Any:
    """Return the first `dlprof_<name>` attribute of the dataset or one inside it, or None."""
    for layer in layers(dataset):
        attribute = f"dlprof_{name}"
        if hasattr(type(layer), attribute) or attribute in getattr(layer, "__dict__", {}):
            return getattr(layer, attribute)
    return None


def reads_batches(dataset: Any) -> bool:
    """Return whether the dataset reads all of a batch's samples in one call."""
    while _passes_indices_on(dataset):
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))


def _passes_indices_on(dataset: Any) -> bool:
    """Return whether `__getitems__` only forwards indices, as in a Subset or some fixes' proxy."""
    is_a_subset = getattr(type(dataset), "__getitems__", None) is Subset.__getitems__
    return is_a_subset or (type(dataset) is DatasetProxy and dataset.reads_one_by_one)


def shard_count(stream: Any) -> int | None:
    """Return the shard count of a Hugging Face or WebDataset stream. Workers get whole shards."""
    for layer in layers(stream):
        if any(kind.__module__ == "datasets.iterable_dataset" for kind in type(layer).__mro__):
            return int(layer.num_shards)
        for stage in pipeline_stages(layer):
            if is_a(stage, "SimpleShardList"):
                return len(stage.urls)
    return None


def files_of(dataset: Any) -> set[Path]:
    """Return the files that the dataset, or those inside it, list or have below their root."""
    return {file for layer in layers(dataset) for file in _own_files(layer)}


def _own_files(dataset: Any) -> Iterable[Path]:
    if hasattr(type(dataset), "dlprof_files"):
        return map(Path, dataset.dlprof_files())
    if len(list(islice(layers(dataset), 2))) > 1:  # a wrapper
        return ()
    if (locate := locator(dataset)) and os.path.isfile(locate(0) or ""):
        return map(Path, filter(None, map(locate, range(len(dataset)))))
    for name in ROOT_ATTRIBUTES:
        root = getattr(dataset, "__dict__", {}).get(name)
        if root and isinstance(root, str | Path) and os.path.exists(root):
            return filter(Path.is_file, [Path(root), *Path(root).rglob("*")])
    return ()


def locator(dataset: Any) -> Locator | None:
    """Return a function from index to file that reads no sample and never raises, or None."""
    locate = quietly(_locator, dataset)
    if locate is None:
        return None

    def file_of(index: Any) -> str | None:
        try:
            file = locate(index)
            return file if type(file) is str else os.fsdecode(file)
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            return None

    return file_of


def _locator(dataset: Any) -> Callable[[Any], Any] | None:
    if hasattr(type(dataset), "dlprof_file"):
        return dataset.dlprof_file  # type: ignore[no-any-return]
    if isinstance(dataset, Subset):
        inner = locator(dataset.dataset)
        return inner and (lambda index: inner(dataset.indices[index]))
    if isinstance(dataset, ConcatDataset):
        return _concatenated(dataset)
    for name in FILE_LISTS:
        files = getattr(dataset, "__dict__", {}).get(name)
        if isinstance(files, list | tuple) and len(files) == len(dataset) and _names_files(files):
            return _listed(files)
    return None


def _listed(files: Any) -> Callable[[Any], Any]:
    has_labels = isinstance(files[0], list | tuple)
    return (lambda index: files[index][0]) if has_labels else lambda index: files[index]


def _concatenated(dataset: ConcatDataset[Any]) -> Locator | None:
    parts = [locator(part) for part in dataset.datasets]
    starts = [0, *dataset.cumulative_sizes]

    def locate(index: int) -> str | None:
        nth = bisect_right(starts, index) - 1
        part = parts[nth]
        return part(index - starts[nth]) if part else None

    return locate if any(parts) else None


def _names_files(entries: Any) -> bool:
    """Return whether the entries look like file names rather than, say, lines of text."""
    first = entries[0][0] if isinstance(entries[0], list | tuple) else entries[0]
    if not isinstance(first, str | os.PathLike):
        return False
    stem, _, suffix = os.fsdecode(first).rpartition(".")
    return bool(stem) and suffix.isalnum()
