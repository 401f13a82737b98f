"""Runs the call cache: the main process opens its directory at each epoch, and workers use it."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import psutil

from dlprof.fixes.base import Fix, LoaderHooks, Read, Refusal, has_indices
from dlprof.fixes.cache import REFILL_VARIABLE
from dlprof.fixes.cache.running import open_held
from dlprof.fixes.calls import THEN, CallCache, hooking, libraries, memos, pillow, readers
from dlprof.fixes.calls.blanks import Blanks
from dlprof.fixes.calls.serving import CallStore, active
from dlprof.fixes.state.checksums import innermost
from dlprof.instrument.core.hooks import now_and_after_imports
from dlprof.storage.store import CacheDir


def install(fix: CallCache, loader: Any, fixes: Sequence[Fix]) -> LoaderHooks | Refusal:
    owner = type(innermost(loader.dataset)).__name__
    cache_dir = open_held((fix.name, owner), f"calls in {owner}", fixes)
    if isinstance(cache_dir, Refusal):
        return cache_dir
    # Only a batch with indices can be made again, which a blank array may need.
    run = f"{os.getpid()} {psutil.Process().create_time()}" if has_indices(loader) else None
    worker = CallCacheWorker(fix.calls, cache_dir, REFILL_VARIABLE not in os.environ, run)
    return LoaderHooks(read=worker.start, collate=worker.call)


def install_hooks(chains: Sequence[str], observes_all: bool = False) -> None:
    """Hook the calls in `chains`, now or once they are imported."""
    names = _names_in(chains)

    def hook_imported() -> None:
        readers.hook_rows(None if observes_all else names)
        libraries.install_hooks(None if observes_all else names)
        for path in (each for each in names if ":" in each):
            hooking.route(path, readers.function_hook(path))

    now_and_after_imports(__name__, hook_imported)
    if observes_all or pillow.LOAD in names:
        pillow.install_hooks()


def _names_in(chains: Sequence[str]) -> set[str]:
    return {name for chain in chains for name in chain.split(THEN)}


@contextmanager
def using(store: CallStore, blanks: Blanks | None = None) -> Iterator[None]:
    tokens = active.set(store), readers.lender.set(blanks)
    try:
        yield
    finally:
        active.reset(tokens[0])
        readers.lender.reset(tokens[1])
        if blanks:
            blanks.settle()


def with_memo(store: CallStore, read: Read, dataset: Any) -> Read:
    """Return `read`, which also keeps the dataset's own cache if the store wants that."""
    chain = next((each for each in memos.sizes(dataset) if each in store.chains), None)
    return memos.MemoReader(store, chain, read, dataset) if chain else read


@dataclass
class CallCacheWorker:
    chains: list[str]
    cache_dir: CacheDir
    serves: bool
    run: str | None  # without it, no array is left blank

    def start(self, read: Read, dataset: Any) -> Read:
        install_hooks(self.chains)
        self._store = CallStore(self.chains, self.cache_dir, self.serves)
        self._blanks = Blanks(self._store, self.run) if self.run else None
        return partial(self.call, with_memo(self._store, read, dataset))

    def call(self, function: Callable[[Any], Any], argument: Any) -> Any:
        """Read or collate a batch through the cache."""
        if self.cache_dir.off:
            return function(argument)
        with using(self._store, self._blanks):
            return function(argument)
