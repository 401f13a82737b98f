"""Collects the facts about a loader and its dataset that go into the `loader` record."""

import multiprocessing
import re
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from dlprof.instrument.core.guard import quietly
from dlprof.instrument.core.source import frame_at, lines_of, matching, methods
from dlprof.instrument.loaders.adapters import adapter_for
from dlprof.instrument.loaders.base import BatchFunction
from dlprof.instrument.objects.datasets import find_dataset_hook, layers, reads_batches, shard_count
from dlprof.instrument.objects.holdings import largest_collection
from dlprof.instrument.objects.walk import fields
from dlprof.instrument.sampling.sampler import NOT_SAMPLED, has_a_gil
from dlprof.records import schema
from dlprof.system.code_owners import is_library
from dlprof.system.machine import default_start_method
from dlprof.wire import events


def describe(loader: Any, dataset: Any = None, is_watched: bool = False) -> schema.Description:
    """Describe a loader and its dataset. Pass `dataset` if the loader does not expose its own."""
    adapter = adapter_for(loader)
    dataset, inner = _first(adapter.dataset(loader), dataset), adapter.data_loader(loader)
    base, own = _first(inner, loader), adapter.settings(loader)
    is_stream = isinstance(dataset, IterableDataset)
    workers = own.get("num_workers", _setting(base, "num_workers"))
    batches = getattr(base, "batch_sampler", None)
    sampler = _first(getattr(batches, "sampler", batches), getattr(base, "sampler", None))
    is_counted = base is loader or adapter.passes_batches_on(loader)
    description: schema.Description = {
        "batch_size": own.get("batch_size", _batch_size(base)),
        "num_workers": workers,
        "prefetch_factor": _setting(base, "prefetch_factor"),
        "persistent_workers": _setting(base, "persistent_workers"),
        "pin_memory": _setting(base, "pin_memory"),
        "drop_last": _setting(base, "drop_last"),
        "in_order": own.get("in_order", _setting(base, "in_order")),
        "timeout": _setting(base, "timeout"),
        "type": None if isinstance(loader, BatchFunction) else _type_name(loader),
        "sampler": None if is_stream or sampler is None else _type_name(sampler),
        "shuffles": _shuffles(dataset if is_stream else sampler, is_stream),
        "reads_batches": reads_batches(dataset),
        "largest_collection": largest_collection(dataset) if workers else None,
        "is_training": torch.is_grad_enabled(),
        "start_method": (own.get("workers_are") or _start_method(base)) if workers else None,
        "dropped_options": getattr(loader, "dlprof_dropped", []),
        "length": _batches(base, is_stream, is_watched) if is_counted else None,
        "dataset_type": None if dataset is None else _type_name(dataset),
        "dataset_length": harmless_length(dataset) if is_watched else length(dataset),
        "is_stream": is_stream,
        "sample_data": bool(find_dataset_hook(dataset, "sample_data")),
        "notes": [*(find_dataset_hook(dataset, "notes") or []), *[NOT_SAMPLED] * (not has_a_gil())],
        "torch_threads": torch.get_num_threads(),
    }
    if is_stream and (shards := quietly(shard_count, dataset)):
        description["shards"] = shards
    if entry := quietly(dataset_entry_point, dataset):
        description["dataset_at"] = entry
    if not sends_batch_info(loader):
        if untold := adapter.cannot_tell(loader):
            description["cannot_tell"] = untold
        if (spelling := adapter.spelling(loader)) is not None:
            description["spelling"] = spelling
        if inner is None:
            description["is_a_dataloader"] = False
    own_settings: Any = getattr(loader, "dlprof_settings", {})
    description.update(own_settings)
    return description


def sends_batch_info(loader: Any) -> bool:
    """Return whether the loader supplies its own batch info, as `loader=spdl` does."""
    return hasattr(type(loader), "dlprof_probe")


def pipeline_shape(loader: Any) -> events.PipelineShape:
    """Return how many batches the loader makes at once, and how many it may hold ahead."""
    adapter = adapter_for(loader)
    base, own = _first(adapter.data_loader(loader), loader), adapter.settings(loader)
    workers = own.get("num_workers", _setting(base, "num_workers")) or 0
    depth = own.get("batches_ahead", workers * (_setting(base, "prefetch_factor") or 2))
    if "batches_ahead" in own and own.get("workers_are") == "threads":  # they share each batch
        workers = min(1, workers)
    in_order = own.get("in_order", getattr(base, "in_order", True))
    return {"workers": workers, "depth": depth, "in_order": bool(in_order)}


def shuffles(loader: Any) -> bool:
    own = fields(loader)
    batches = fields(own.get("batch_sampler"))
    return _shuffles(_first(batches.get("sampler"), own.get("sampler")), is_stream=False)


def dataset_entry_point(dataset: Any) -> schema.Frame | None:
    name = "__iter__" if isinstance(dataset, IterableDataset) else "__getitem__"
    codes = (methods(type(layer)).get(name) for layer in layers(dataset))
    own = (code for code in codes if code and not is_library(code.co_filename))
    return next((frame_at(code, code.co_firstlineno) for code in own), None)


def _first(*choices: Any) -> Any:
    return next((each for each in choices if each is not None), None)


def _batch_size(loader: Any) -> int | None:
    """Return the loader's batch size, or its batch sampler's, since it then has none itself."""
    batches = fields(fields(loader).get("batch_sampler"))
    sizes = (_setting(loader, "batch_size"), batches.get("batch_size"))
    return next((size for size in sizes if type(size) is int), None)


def length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError, AttributeError, OverflowError):
        return None


def harmless_length(dataset: Any) -> int | None:
    """Return the dataset's length, or None for a stream, which may count by reading samples."""
    return None if isinstance(dataset, IterableDataset) else quietly(len, dataset)


def _batches(loader: Any, is_stream: bool, is_watched: bool) -> int | None:
    if is_stream:  # its length may be wrong, and asking its loader makes torch warn about that
        return None
    if not is_watched:
        return length(loader)
    # Samplers of one's own often count their batches by drawing them, which moves the generator.
    batches = getattr(loader, "batch_sampler", None)
    sampler = getattr(loader if batches is None else batches, "sampler", None)
    counting = [getattr(type(each), "__len__", None) for each in (loader, batches, sampler)]
    modules = (getattr(each, "__module__", "") for each in counting if each)
    are_torchs = all(module.startswith(("torch.", "torchdata.")) for module in modules)
    return quietly(len, loader) if are_torchs else None


def _shuffles(source: Any, is_stream: bool) -> bool:
    """Return whether a sampler or a stream means to change its order with each epoch."""
    own = fields(source)
    if isinstance(own.get("shuffle"), bool):
        return bool(own["shuffle"])
    is_seeded = hasattr(type(source), "set_epoch") and (
        not is_stream or "seed" in own or _mentions_shuffling(type(source))
    )
    return is_seeded or bool(re.search("random|shuffl", type(source).__name__, re.IGNORECASE))


def _mentions_shuffling(kind: type) -> bool:
    return bool(quietly(matching, r"shuffle\(|perm\w*\(", lines_of(methods(kind).values())))


def _start_method(loader: Any) -> str | None:
    if not isinstance(loader, DataLoader):
        method = getattr(loader, "start_method", None)
        return method if isinstance(method, str) else None
    if context := loader.multiprocessing_context:
        return str(context.get_start_method())
    chosen = multiprocessing.get_start_method(allow_none=True)
    return chosen or default_start_method()


def _setting(loader: Any, name: str) -> Any:
    """Return the attribute if it is a number or a bool. Other libraries may reuse the name."""
    value = getattr(loader, name, None)
    return value if isinstance(value, int | float) else None


def _type_name(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"
