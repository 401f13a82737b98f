"""Makes a copy of a DataLoader that has fixes. The user's own loader is left as it is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterDataPipe, MapDataPipe, get_worker_info

from dlprof.fixes import notices
from dlprof.fixes.base import Collated, Fix, LoaderHooks, Read, Refusal
from dlprof.instrument.core.hooks import Call
from dlprof.instrument.core.proxies import DatasetProxy, note_copy
from dlprof.instrument.dataloader import hooks, internals
from dlprof.instrument.dataloader.hooks import Layer


def why_not_fixable(loader: Any) -> str | None:
    """Return why no fix can be applied to `loader`, or None."""
    kind = type(loader)
    if not issubclass(kind, DataLoader):
        return f"{kind.__name__} is no torch DataLoader"
    if not internals.iterates_as_torch_does(kind):  # the copy is a plain DataLoader
        return f"{kind.__name__} makes its iterators in a way of its own"
    if internals.has_thread_workers(loader):
        return "its workers are threads"
    if isinstance(loader.dataset, IterDataPipe | MapDataPipe):
        return "its dataset is a DataPipe"
    return None


def with_settings(loader: Any, fixes: Sequence[Fix]) -> Any:
    """Return a copy of `loader` that has the fixes' settings, and none of their hooks."""
    copy = object.__new__(DataLoader)
    vars(copy).update(vars(loader))
    internals.set_persistent_iterator(copy, None)
    note_copy(copy, loader)
    for fix in fixes:
        vars(copy).update(fix.settings())
    if copy.num_workers and not copy.prefetch_factor:  # it had no workers
        vars(copy).update(prefetch_factor=2)
    return copy


def refusals(loader: Any, fixes: Sequence[Fix]) -> dict[str, str]:
    """Return, by name, why some of the fixes cannot be applied to `loader`."""
    if reason := why_not_fixable(loader):
        return {fix.name: reason for fix in fixes}
    settled = with_settings(loader, [fix for fix in fixes if not fix.needs_workers])
    reasons = {}
    for nth, fix in enumerate(fixes):
        if fix.group and any(fix.group == earlier.group for earlier in fixes[:nth]):
            reasons[fix.name] = f"the loader has a {fix.group} already"
        elif reason := fix.refusal(settled):
            reasons[fix.name] = reason
    return reasons


def make_fixed_loader(loader: Any, fixes: Sequence[Fix], *outermost: LoaderHooks) -> Any:
    """Return a copy of `loader` with the fixes installed, and any further hooks around them."""
    copy, installed = with_settings(loader, fixes), []
    for fix in sorted(fixes, key=lambda fix: fix.phase):
        if isinstance(result := fix.install(copy, fixes), Refusal):
            notices.give_up(fix.name, result.reason)
        else:
            installed.append(result)
    installed += outermost
    copy.collate_fn = _Collate(loader.collate_fn, installed, bool(copy.num_workers))
    copy.worker_init_fn = _StartWorker(loader.worker_init_fn, installed)
    return copy


def plain_read(dataset: Any, is_batched: bool = True) -> Read:
    """Return the `Read` that torch itself would use for a map-style dataset."""
    read: Read | None = getattr(dataset, "__getitems__", None) if is_batched else None
    return read or (lambda indices: [dataset[index] for index in indices])


@dataclass(frozen=True)
class _StartWorker:
    users: Callable[[int], None] | None
    installed: Sequence[LoaderHooks]

    def __call__(self, worker: int) -> None:
        if self.users is not None:
            self.users(worker)
        info: Any = get_worker_info()
        for each in self.installed:
            if each.start_worker:
                each.start_worker(info.dataset)

    def without_the_users(self) -> "_StartWorker":
        return _StartWorker(None, self.installed)


@dataclass(frozen=True)
class _Collate:
    """Collates a batch for sending, and carries the hooks to where torch makes the fetcher."""

    users: Callable[[Any], Any]
    installed: Sequence[LoaderHooks]
    is_in_a_worker: bool

    def __call__(self, samples: Any) -> Any:
        collate = self.users
        for each in self.installed:
            collate = partial(each.collate, collate) if each.collate else collate
        batch = samples.batch if type(samples) is Collated else collate(samples)
        for each in self.installed if self.is_in_a_worker else ():
            batch = each.send(batch) if each.send else batch
        return batch


def _read_stream(dataset: Any) -> Read:
    samples = iter(dataset)
    return lambda indices: [next(samples) for _ in indices]


def _create_fetcher(
    proceed: Call, kind: int, dataset: Any, is_batched: bool, collate: Any, *rest: Any
) -> Any:
    """Give the fetcher of a loader with fixes a dataset that reads through them."""
    installed = collate.installed if type(collate) is _Collate else ()
    wraps = [each.read_one for each in installed] + [each.read for each in installed]
    if any(wraps):
        is_stream = internals.is_stream_kind(kind)
        read = _read_stream(dataset) if is_stream else plain_read(dataset, is_batched)
        for wrap in filter(None, wraps):
            read = wrap(read, dataset)
        is_one_by_one = not any(each.reads_whole_batches for each in installed)
        dataset = DatasetProxy(dataset, read, is_one_by_one)
    return proceed(kind, dataset, is_batched, collate, *rest)


# Subscribed at import, since that is how the hook gets into a spawned worker.
hooks.CREATE_FETCHER.subscribe(Layer.FIXES, _create_fetcher)
