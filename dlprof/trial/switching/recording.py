"""Records a loader's first batches, in the form that a proof's runs leave."""

import json
import random
import time
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from dlprof.fixes.base import Fix, LoaderHooks, Read, copy_indices, has_indices
from dlprof.fixes.fixed_loader import make_fixed_loader
from dlprof.instrument.dataloader import internals
from dlprof.instrument.objects.batches import count_samples
from dlprof.instrument.objects.generators import generators_of, reseed
from dlprof.instrument.objects.pieces import pieces_of
from dlprof.trial.switching.loaders import ScriptLoader
from dlprof.wire.recordings import value_file

SAMPLES, SECONDS, FEWEST_BATCHES = 256, 1.0, 2
KEPT_BYTES = 64 << 20


def _read_aligned(read: Read, dataset: Any) -> Read:
    """Make a batch's draws depend on its indices, and not on the worker that makes it."""
    generators = generators_of([dataset])

    def read_reseeded(indices: Any) -> Any:
        reseed(zlib.crc32(repr(indices).encode()), generators)
        return read(indices)

    return read_reseeded


@dataclass(frozen=True)
class SameDraws(Fix):
    """Makes each sample draw the same whenever it comes, in whatever batch."""

    name = "same_draws"
    depends_on = ()

    def install(self, loader: Any, fixes: Sequence[Fix]) -> LoaderHooks:
        return LoaderHooks(read_one=_read_each_aligned if has_indices(loader) else None)


def _read_each_aligned(read: Read, dataset: Any) -> Read:
    aligned = _read_aligned(read, dataset)
    return lambda indices: [each for index in copy_indices(indices) for each in aligned([index])]


@dataclass(frozen=True)
class Repeating(Fix):
    """Makes a stream give the same samples at each start, even if it seeds itself by the clock."""

    name = "repeating"
    depends_on = ()

    def install(self, loader: Any, fixes: Sequence[Fix]) -> LoaderHooks:
        return LoaderHooks(start_worker=_ignore_seeds)


def _ignore_seeds(dataset: Any) -> None:
    reseed(getattr(get_worker_info(), "id", 0), generators_of([dataset]))
    seeds, seed = count(), random.Random.seed
    random.Random.seed = lambda self, *_, **__: seed(self, next(seeds))  # type: ignore[method-assign]


def record(
    own: ScriptLoader,
    fixes: list[Fix],
    rank: int,
    patience_s: float,
    folder: str,
    is_aligned: bool,
    keeps_values: bool,
) -> None:
    """Record the same batches as the first time, when their number went by time and samples."""
    loader, is_first = own.loader, own.compared is None
    size = getattr(loader.batch_sampler, "batch_size", None)
    fewest = max(FEWEST_BATCHES, loader.num_workers + 1)
    if own.compared is None:
        most = max(fewest, SAMPLES // (size or 1))
        own.compared = list(islice(internals.index_sampler(loader), most))
    reseed(0, generators_of([loader.dataset, loader.collate_fn]))
    is_aligned = is_aligned and not own.is_stream
    repeating = [Repeating()] if own.is_stream else []
    aligning = LoaderHooks(read=_read_aligned if is_aligned else None)
    fixed = make_fixed_loader(loader, [*fixes, *repeating], aligning)
    timeout = patience_s if fixes and fixed.num_workers else fixed.timeout
    vars(fixed).update(generator=None, in_order=True, timeout=timeout)
    if not own.is_stream:
        internals.set_index_sampler(fixed, own.compared)
    began, samples, room = time.monotonic(), 0, KEPT_BYTES if keeps_values else 0

    def write(number: int, batch: Any, held: int) -> None:
        nonlocal room
        pieces = list(pieces_of(batch, held))
        for piece, values in pieces:
            if values is not None and (room := room - piece.bytes) > 0:
                np.save(Path(folder, value_file(own.name, rank, number, piece)), values)
        line = {"loader": own.name, "epoch": 0, "number": number, "samples": held}
        with Path(folder, f"{rank}.jsonl").open("a") as file:
            print(json.dumps(line | {"pieces": [piece for piece, _ in pieces]}), file=file)

    # A thread has a heap of its own. Holes in the main one would pass to every later worker, and
    # change how often its memory faults.
    with ExitStack() as undo, ThreadPoolExecutor(1) as thread:
        undo.callback(internals.stop_workers, batches := iter(fixed))
        for number, batch in enumerate(islice(batches, len(own.compared))):
            own.beat()
            samples += (held := count_samples(batch, size) or 1)
            thread.submit(write, number, batch, held).result()
            has_enough = samples >= SAMPLES or time.monotonic() > began + SECONDS
            if is_first and has_enough and number + 1 >= fewest:
                own.compared = own.compared[: number + 1]
                break
