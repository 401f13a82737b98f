"""Runs the video fixes: the main process opens their directory, and workers use it."""

import gc
import os
import platform
import resource
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from dlprof.fixes.base import Fix, LoaderHooks, Read, Refusal
from dlprof.fixes.cache import REFILL_VARIABLE
from dlprof.fixes.cache.running import open_held
from dlprof.fixes.calls import THEN
from dlprof.fixes.settings import keep_freed_memory
from dlprof.fixes.video import FrameCache, VideoFix, VideoReaders, pyav, readers, steps
from dlprof.fixes.video.clips import Lender
from dlprof.fixes.video.frames import FrameStore
from dlprof.fixes.video.videos import MOST_FILES, MOST_READERS
from dlprof.instrument.core.hooks import now_and_after_imports
from dlprof.storage.store import CacheDir
from dlprof.system import mappings

DECODERS = (*readers.READER_CLASSES, pyav.DECODER)


def install(fix: VideoFix, fixes: Sequence[Fix]) -> LoaderHooks | Refusal:
    cache = next((each for each in fixes if isinstance(each, FrameCache)), None)
    kept_open = next((each for each in fixes if isinstance(each, VideoReaders)), None)
    if fix is not (cache or kept_open):  # the cache does the work of both
        return LoaderHooks()
    if not mappings.shows_touches():
        return Refusal("it needs Linux, with /proc")
    cache_dir = open_held("video", "video frames", fixes)
    if isinstance(cache_dir, Refusal):
        return cache_dir
    worker = VideoWorker(fix, cache, kept_open, cache_dir, REFILL_VARIABLE not in os.environ)
    return LoaderHooks(start_worker=_make_room, read=worker.start, collate=worker.call)


def _make_room(dataset: Any) -> None:
    """Frames are large, and each of the script's readers may now take a second descriptor."""
    gc.freeze()  # or the first full collection, which stand-ins bring on, copies the parent's heap
    if platform.libc_ver()[0] == "glibc":
        keep_freed_memory(dataset)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (min(soft + MOST_FILES + MOST_READERS, hard), hard)
        )


def hook_decoders(adopts: bool = False) -> None:
    for each in readers.READER_CLASSES:
        each.adopts |= adopts
    now_and_after_imports(DECODERS, lambda: [each.hook() for each in DECODERS])


def install_hooks(chains: Sequence[str] | None) -> None:
    """Hook the decoders, and the functions in `chains` or all, now or once they are imported."""
    names = chains and {name for chain in chains for name in chain.split(THEN)}
    hook_decoders()
    now_and_after_imports(__name__, partial(steps.hook_functions, names or None))


@dataclass
class VideoWorker:
    fix: VideoFix
    cache: FrameCache | None
    kept_open: VideoReaders | None
    cache_dir: CacheDir
    serves: bool

    def start(self, read: Read, _dataset: Any) -> Read:
        install_hooks(self.fix.calls)
        store = FrameStore(self.cache_dir, self.cache, self.kept_open, self.serves)
        self._lender = Lender(self.fix.name, self.fix.calls, store)
        return partial(self.call, read)

    def call(self, function: Callable[[Any], Any], argument: Any) -> Any:
        """Read or collate a batch, with its frames served."""
        if self.cache_dir.off:
            return function(argument)
        with self._lender.lending():
            return function(argument)
