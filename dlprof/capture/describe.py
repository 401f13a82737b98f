"""The facts about a loader and its dataset that go into the `loader` record."""

import multiprocessing
import re
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from dlprof.probes.guard import quietly
from dlprof.probes.heaps import largest_collection
from dlprof.probes.search import fields
from dlprof.probes.sources import hook, reads_batches
from dlprof.records import schema
from dlprof.system.machine import default_start_method
from dlprof.wire import events


def describe(loader: Any, dataset: Any, is_watched: bool = False) -> schema.Description:
    is_stream = isinstance(dataset, IterableDataset)
    workers = _setting(loader, "num_workers")
    sampler = getattr(loader, "batch_sampler", None)
    sampler = getattr(sampler, "sampler", sampler)
    if sampler is None:
        sampler = getattr(loader, "sampler", None)
    description: schema.Description = {
        "batch_size": _setting(loader, "batch_size"),
        "num_workers": workers,
        "prefetch_factor": _setting(loader, "prefetch_factor"),
        "persistent_workers": _setting(loader, "persistent_workers"),
        "pin_memory": _setting(loader, "pin_memory"),
        "drop_last": _setting(loader, "drop_last"),
        "in_order": _setting(loader, "in_order"),
        "timeout": _setting(loader, "timeout"),
        "type": None if loader is None else _type_name(loader),  # none behind --fetch
        "sampler": None if is_stream or sampler is None else _type_name(sampler),
        "shuffles": _shuffles(dataset if is_stream else sampler, is_stream),
        "reads_batches": reads_batches(dataset),
        "largest_collection": largest_collection(dataset) if workers else None,
        "is_training": torch.is_grad_enabled(),
        "start_method": _start_method(loader) if workers else None,
        "dropped_options": getattr(loader, "dlprof_dropped", []),
        "length": _batches(loader, is_stream, is_watched),
        "dataset_type": None if dataset is None else _type_name(dataset),
        "dataset_length": harmless_length(dataset) if is_watched else length(dataset),
        "is_stream": is_stream,
        "sample_data": bool(hook(dataset, "sample_data")),
        "notes": hook(dataset, "notes") or [],
        "torch_threads": torch.get_num_threads(),
    }
    own_settings: Any = getattr(loader, "dlprof_settings", {})
    description.update(own_settings)
    return description


def pipeline_shape(loader: Any) -> events.PipelineShape:
    """How many batches the loader makes at once, and how many it may hold ahead."""
    workers = _setting(loader, "num_workers") or 0
    prefetch = _setting(loader, "prefetch_factor") or 2
    return {
        "workers": workers,
        "depth": workers * prefetch,
        "in_order": bool(getattr(loader, "in_order", True)),
    }


def length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError, AttributeError, OverflowError):
        return None


def harmless_length(dataset: Any) -> int | None:
    """A stream may count its samples by reading them."""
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
    are_torchs = all(
        getattr(each, "__module__", "").startswith("torch.") for each in counting if each
    )
    return quietly(len, loader) if are_torchs else None


def _shuffles(source: Any, is_stream: bool) -> bool:
    """Whether a sampler or a stream means to change its order with each epoch."""
    own = fields(source)
    if isinstance(own.get("shuffle"), bool):
        return bool(own["shuffle"])
    is_seeded = hasattr(type(source), "set_epoch") and (not is_stream or "seed" in own)
    return is_seeded or bool(re.search("random|shuffl", type(source).__name__, re.IGNORECASE))


def _start_method(loader: Any) -> str | None:
    if not isinstance(loader, DataLoader):
        method = getattr(loader, "start_method", None)
        return method if isinstance(method, str) else None
    if context := loader.multiprocessing_context:
        return str(context.get_start_method())
    chosen = multiprocessing.get_start_method(allow_none=True)
    return chosen or default_start_method()


def _setting(loader: Any, name: str) -> Any:
    """A number or a switch. A loader of another make may have anything under such a name."""
    value = getattr(loader, name, None)
    return value if isinstance(value, int | float) else None


def _type_name(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"
