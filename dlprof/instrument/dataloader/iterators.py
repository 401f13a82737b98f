"""Lets the fixes' guards drive one of torch's iterators step by step, and stand in for it."""

from collections.abc import Collection
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter


class DrivenIterator:
    """Wraps one of torch's iterators, and takes its batches without going through `NEXT`."""

    def __init__(self, loader: Any) -> None:
        self.inner: Any = DataLoader._get_iterator(loader)

    @property
    def base_seed(self) -> int:
        return int(self.inner._base_seed)

    @property
    def is_stopped(self) -> bool:
        return bool(self.inner._shutdown)

    @property
    def awaited_tasks(self) -> Collection[int]:
        """The numbers of the batches that workers were asked for, and that were not yet taken."""
        return getattr(self.inner, "_task_info", ())

    def next_batch(self, refills: bool) -> Any:
        """Return the next batch. Unless it `refills`, no worker is asked for another."""
        vars(self.inner).update({} if refills else {"_try_put_index": bool})
        try:
            return self.inner._next_data()
        finally:
            vars(self.inner).pop("_try_put_index", None)

    def refill(self) -> None:
        self.inner._try_put_index()

    def begin_epoch(self, loader: Any, base_seed: int) -> None:
        self.inner._base_seed = base_seed
        self.inner._reset(loader)


class IteratorProxy(_BaseDataLoaderIter):
    """Stands in for torch's iterator in a script, and forwards unknown attributes to it."""

    def __init__(self) -> None:
        self._num_yielded = 0

    def current(self) -> DrivenIterator:
        raise NotImplementedError

    def next_batch(self) -> Any:
        raise NotImplementedError

    def begin_epoch(self) -> None:
        """Start another epoch on the script's persistent workers."""
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        return getattr(self.current().inner, name)

    def _next_data(self) -> Any:
        return self.next_batch()

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self._num_yielded = 0
        self.begin_epoch()
