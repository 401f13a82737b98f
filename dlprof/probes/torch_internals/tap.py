"""Steps in where a DataLoader creates its iterator."""

import functools
import multiprocessing.connection
import multiprocessing.queues
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from torch.utils.data import DataLoader

from dlprof.probes.maker import Maker, Receipt, Settings
from dlprof.probes.pickles import weighing_pickles
from dlprof.probes.torch_internals.fetcher import Fetcher
from dlprof.probes.torch_internals.originals import original, patched, torch_data
from dlprof.probes.torch_internals.tickets import pin_loop, tapped_class
from dlprof.probes.torch_internals.worker import work

_starting = threading.RLock()


@contextmanager
def own_workers(loader: Any) -> Iterator[None]:
    """Set a loader's persistent workers aside, so that probed ones take their place meanwhile."""
    with ExitStack() as undo:
        if isinstance(loader, DataLoader) and "_iterator" in vars(loader):
            undo.enter_context(patched(loader, "_iterator", None))
        yield


def route(current_tap: Callable[[], "Tap | None"]) -> None:
    """From now on, each DataLoader that starts iterating goes to the tap of that moment."""
    DataLoader._get_iterator = _get_iterator_with(current_tap)  # type: ignore[method-assign]


def _get_iterator_with(current_tap: Callable[[], "Tap | None"]) -> Any:
    def get_iterator(loader: Any) -> Any:
        tap = current_tap()
        if tap is None or tap.is_fetching or os.getpid() != tap.pid:  # a loader inside a dataset
            return original["DataLoader._get_iterator"](loader)
        with _starting:  # torch's names are patched meanwhile, for every thread
            return tap.iterator(loader)

    return get_iterator


class Tap:
    """Follows the DataLoaders that one measured loader iterates."""

    def __init__(
        self, settings: Settings, on_iterator: Callable[[Any, dict[str, Any]], None]
    ) -> None:
        self.settings = settings
        self.receipts: deque[Receipt] = deque(maxlen=64)  # of the batches just delivered
        self.undo = ExitStack()
        self._on_iterator = on_iterator
        self._workers: list[Any] = []
        self._makers: dict[int, Maker] = {}
        self.pid = os.getpid()
        self.is_fetching = False

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Tap every DataLoader that starts iterating meanwhile."""

        with self.undo, patched(DataLoader, "_get_iterator", _get_iterator_with(lambda: self)):
            yield

    def exits(self, error: BaseException) -> dict[int, int]:
        """The exit code of each worker that has ended badly, by process id."""
        if self._workers and isinstance(error, ConnectionError | EOFError | FileNotFoundError):
            # A dying worker's connection breaks a moment before its exit code is known.
            with suppress(RuntimeError):  # torch's own notice of the same death
                multiprocessing.connection.wait([each.sentinel for each in self._workers], 1.0)
                time.sleep(0.05)
        return {worker.pid: worker.exitcode for worker in self._workers if worker.exitcode}

    def thread_fetcher(
        self, worker: int, dataset: Any, collate: Any
    ) -> Callable[[Any], tuple[Any, Receipt]]:
        """For loaders with threads of their own: makes a batch from indices, as a worker would."""
        maker = Maker(self.settings, worker, dataset, self.undo)
        self.undo.callback(maker.close)
        maker.begin_pass(collate)

        def fetch(indices: Any) -> Any:
            if getattr(dataset, "__getitems__", None):
                maker.all_at_once(indices)
                samples = dataset.__getitems__(indices)
            else:
                samples = [dataset[index] for index in maker.each_quickly(indices)]
            return maker.collate(collate, samples, len(indices))

        return functools.partial(maker.make, fetch)

    @staticmethod
    def pin(batch: Any) -> Any:
        return torch_data._utils.pin_memory.pin_memory(batch)

    def iterator(self, loader: Any) -> Any:
        def create(*args: Any) -> Any:
            if args[1] is not loader.dataset:
                return original["_DatasetKind.create_fetcher"](*args)
            return Fetcher(self._main_maker, *args)

        worker_loop = functools.partial(work, self.settings)
        with (
            patched(self, "is_fetching", True),
            patched(torch_data._DatasetKind, "create_fetcher", create),
            patched(torch_data._utils.worker, "_worker_loop", worker_loop),
            patched(torch_data._utils.pin_memory, "_pin_memory_loop", pin_loop),
            weighing_pickles(loader.dataset) as pickled,
        ):
            iterator = original["DataLoader._get_iterator"](loader)
        iterator.__class__ = tapped_class(iterator.__class__)
        iterator._dlprof_tap = self
        self._workers = list(getattr(iterator, "_workers", ()))
        self._on_iterator(loader, pickled)
        return iterator

    def _main_maker(self, dataset: Any) -> Maker:
        if id(dataset) not in self._makers:
            maker = Maker(self.settings, 0, dataset, self.undo)
            self._makers = {id(dataset): maker}  # a script's earlier datasets must be freed
            self.undo.callback(maker.close)
        return self._makers[id(dataset)]
