"""Reads and sets the private state of DataLoaders and their iterators. It imports no torch."""

import copy
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.process import BaseProcess
from typing import Any

from dlprof.instrument.core.hooks import defining_class, patched
from dlprof.instrument.objects.walk import fields, is_a

ITERATION = ("_get_iterator", "_index_sampler", "_auto_collation")


def _torch_data() -> Any:
    return sys.modules["torch"].utils.data


def iterates_as_torch_does(kind: type) -> bool:
    """Return whether a subclass of DataLoader leaves the making of its iterators to torch."""
    return all(defining_class(kind, name) is _torch_data().DataLoader for name in ITERATION)


def has_thread_workers(loader: Any) -> bool:
    """Return whether the workers are threads, as MONAI's can be. No probe can be put in those."""
    kind = getattr(loader.multiprocessing_context, "Process", None)
    return bool(loader.num_workers) and isinstance(kind, type) and not issubclass(kind, BaseProcess)


def is_batched(loader: Any) -> bool:
    """Return whether the loader collates samples into batches itself."""
    return bool(loader._auto_collation)


def index_sampler(loader_or_iterator: Any) -> Any:
    """Return the sampler that gives one item for each batch."""
    return loader_or_iterator._index_sampler


def set_index_sampler(loader: Any, sampler: Any) -> None:
    vars(loader)["batch_sampler" if is_batched(loader) else "sampler"] = sampler


def persistent_iterator(loader: Any) -> Any:
    """Return the iterator that holds the loader's persistent workers, or None."""
    own = fields(loader)
    return own.get("_iterator") if own.get("persistent_workers") else None


def set_persistent_iterator(loader: Any, iterator: Any) -> None:
    vars(loader)["_iterator"] = iterator


def set_iterator_factory(loader: Any, create: Callable[[], Any]) -> None:
    vars(loader)["_get_iterator"] = create


@contextmanager
def persistent_workers_set_aside(loader: Any) -> Iterator[None]:
    """Make the loader start new workers inside the block, and restore its own afterwards."""
    with ExitStack() as undo:
        if isinstance(loader, _torch_data().DataLoader) and "_iterator" in vars(loader):
            undo.enter_context(patched(loader, "_iterator", None))
        yield


def is_torch_iterator(value: Any) -> bool:
    return is_a(value, "_BaseDataLoaderIter")


def dataset_of(iterator: Any) -> Any:
    return iterator._dataset


def workers_of(iterator: Any) -> list[Any]:
    return getattr(iterator, "_workers", [])


def stop_workers(iterator: Any) -> None:
    if workers_of(iterator):
        iterator._shutdown_workers()


def queued_batches(iterator: Any) -> int | None:
    """Return how many batches are queued or arrived out of order, or None if that is unknown."""
    try:
        early = len(iterator._task_info) - iterator._tasks_outstanding
        return int(iterator._data_queue.qsize() + max(0, early))
    except (NotImplementedError, AttributeError):  # macOS has no such count
        return None


def restart_sampler(iterator: Any) -> None:
    iterator._sampler_iter = iter(iterator._index_sampler)


def fetches_a_stream(fetcher: Any) -> bool:
    return hasattr(fetcher, "dataset_iter")


def is_stream_kind(dataset_kind: int) -> bool:
    """Return whether `dataset_kind`, as the `CREATE_FETCHER` hook gets it, means a stream."""
    return bool(dataset_kind == _torch_data()._DatasetKind.Iterable)


def pin(batch: Any) -> Any:
    return _torch_data()._utils.pin_memory.pin_memory(batch)


def seed_as_a_new_worker(base_seed: int) -> None:
    """Seed this worker as torch seeds one that it has just started."""
    worker = _torch_data()._utils.worker
    worker._worker_info = info = copy.copy(worker._worker_info)
    object.__setattr__(info, "seed", seed := base_seed + info.id)
    random.seed(seed)
    sys.modules["torch"].manual_seed(seed)
    sys.modules["numpy"].random.seed(worker._generate_state(base_seed, info.id))
