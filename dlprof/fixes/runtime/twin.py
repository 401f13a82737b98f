"""A DataLoader with fixes, to iterate in place of the user's. Theirs is left as it is."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, IterDataPipe, MapDataPipe, _DatasetKind, get_worker_info

from dlprof.fixes.base import Collated, Fix, Read
from dlprof.fixes.whole_batch import WholeBatch
from dlprof.probes.hooks import definer, for_good, hook
from dlprof.probes.torch_internals import has_thread_workers

# A twin is a plain DataLoader, so a subclass must not have its own of these.
TORCHS_OWN = ("_get_iterator", "_index_sampler", "_auto_collation")


def obstacle(loader: Any) -> str | None:
    """Why no fix can be applied to it."""
    kind = type(loader)
    if not issubclass(kind, DataLoader):
        return f"{kind.__name__} is no torch DataLoader"
    if any(definer(kind, name) is not DataLoader for name in TORCHS_OWN):
        return f"{kind.__name__} makes its iterators in a way of its own"
    if has_thread_workers(loader):
        return "its workers are threads"
    if isinstance(loader.dataset, IterDataPipe | MapDataPipe):
        return "its dataset is a DataPipe"
    return None


def with_settings(loader: Any, fixes: Sequence[Fix]) -> Any:
    twin = object.__new__(DataLoader)
    vars(twin).update(vars(loader), _iterator=None, dlprof_fixes=tuple(fixes))
    vars(twin).setdefault("dlprof_original", weakref.ref(loader))
    for fix in fixes:
        vars(twin).update(fix.settings())
    if twin.num_workers and not twin.prefetch_factor:  # it had no workers
        vars(twin).update(prefetch_factor=2)
    return twin


def refusals(loader: Any, fixes: Sequence[Fix]) -> dict[str, str]:
    """By name, why some of the fixes cannot be applied."""
    if reason := obstacle(loader):
        return {fix.name: reason for fix in fixes}
    settled = with_settings(loader, [fix for fix in fixes if not fix.needs_workers])
    vars(settled).update(dlprof_fixes=tuple(fixes))
    return {fix.name: reason for fix in fixes if (reason := fix.refusal(settled))}


def twin_of(loader: Any, fixes: Sequence[Fix]) -> Any:
    twin = with_settings(loader, fixes)
    fixes = [fix.for_epoch(twin) for fix in fixes]
    twin.collate_fn = _Collate(loader.collate_fn, fixes, bool(twin.num_workers))
    twin.worker_init_fn = _StartWorker(loader.worker_init_fn, fixes)
    return twin


@dataclass(frozen=True)
class _StartWorker:
    users: Callable[[int], None] | None
    fixes: Sequence[Fix]

    def __call__(self, worker: int) -> None:
        if self.users is not None:
            self.users(worker)
        info: Any = get_worker_info()
        for fix in self.fixes:
            fix.start_worker(info.dataset)

    def without_the_users(self) -> "_StartWorker":
        return _StartWorker(None, self.fixes)


@dataclass(frozen=True)
class _Collate:
    """It also carries the fixes to where the fetcher is made."""

    users: Callable[[Any], Any]
    fixes: Sequence[Fix]
    is_in_a_worker: bool

    def __call__(self, samples: Any) -> Any:
        batch = samples.batch if type(samples) is Collated else self.users(samples)
        for fix in self.fixes if self.is_in_a_worker else ():
            batch = fix.sending(batch)
        return batch


@dataclass(frozen=True)
class _Reader:
    """Only torch's fetcher sees it. `get_worker_info().dataset` is still the user's."""

    dataset: Any
    read: Read
    dlprof_reads_one_by_one: bool  # for the probes

    def __getitems__(self, indices: Any) -> Any:
        return self.read(indices)

    def __getitem__(self, index: Any) -> Any:
        """Without automatic batching."""
        return self.read([index])[0]


def plain_read(dataset: Any, is_batched: bool = True) -> Read:
    read: Read | None = getattr(dataset, "__getitems__", None) if is_batched else None
    return read or (lambda indices: [dataset[index] for index in indices])


def _fetcher_hook(torchs_create: Callable[..., Any]) -> Callable[..., Any]:
    def create(kind: int, dataset: Any, is_batched: bool, collate: Any, *rest: Any) -> Any:
        if type(collate) is _Collate and kind == _DatasetKind.Map:
            read = plain = plain_read(dataset, is_batched)
            for fix in collate.fixes:
                read = fix.reading_one(read, dataset)
            for fix in sorted(collate.fixes, key=lambda fix: fix.depth):
                read = fix.reading(read, dataset)
            if read is not plain:
                is_one_by_one = not any(isinstance(fix, WholeBatch) for fix in collate.fixes)
                dataset = _Reader(dataset, read, is_one_by_one)
        return torchs_create(kind, dataset, is_batched, collate, *rest)

    return create


# At import, since that is how it gets into a spawned worker.
hook(_DatasetKind, "create_fetcher", _fetcher_hook, for_good)
