"""Records a loader's first batches, in the form that a proof's runs leave."""

import json
import time
import zlib
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from dlprof.fixes.base import Fix, LoaderHooks, Read, has_indices
from dlprof.fixes.fixed_loader import make_fixed_loader
from dlprof.instrument.objects.batches import count_samples
from dlprof.instrument.objects.generators import generators_of, reseed
from dlprof.instrument.objects.pieces import pieces_of
from dlprof.wire.recordings import value_file

SAMPLES, SECONDS, FEWEST_BATCHES, MOST_BATCHES = 256, 1.0, 2, 256
KEPT_BYTES = 64 << 20


def _read_aligned(read: Read, dataset: Any) -> Read:
    """Make a batch's draws depend on its indices, and not on the worker that makes it."""

    def read_reseeded(indices: Any) -> Any:
        reseed(zlib.crc32(repr(indices).encode()), generators_of([dataset]))
        return read(indices)

    return read_reseeded


def record(
    loader: Any,
    fixes: list[Fix],
    beat: Callable[[], None],
    folder: str,
    name: str,
    batches: int | None,
    is_aligned: bool,
    keeps_values: bool,
) -> int:
    """Returns how many batches there were. Without that number, it goes by time and samples."""
    reseed(0)
    is_aligned = is_aligned and not isinstance(loader.dataset, IterableDataset)
    twin = make_fixed_loader(loader, fixes, LoaderHooks(read=_read_aligned if is_aligned else None))
    if is_aligned and has_indices(loader):  # a sampler may draw as it goes
        vars(twin)["batch_sampler"] = list(islice(loader.batch_sampler, MOST_BATCHES))
    size = getattr(loader.batch_sampler, "batch_size", None)
    began, number, samples, room = time.monotonic(), 0, 0, KEPT_BYTES if keeps_values else 0
    with Path(folder, "0.jsonl").open("w") as file:
        for batch in islice(twin, batches or MOST_BATCHES):
            beat()
            pieces = list(pieces_of(batch, count := count_samples(batch, size) or 1))
            for piece, values in pieces:
                if values is not None and (room := room - piece.bytes) > 0:
                    np.save(Path(folder, value_file(name, 0, number, piece)), values)
            line = {"loader": name, "epoch": 0, "number": number, "samples": count}
            print(json.dumps(line | {"pieces": [piece for piece, _ in pieces]}), file=file)
            number, samples = number + 1, samples + count
            has_enough = samples >= SAMPLES or time.monotonic() > began + SECONDS
            if has_enough and not batches and number >= max(FEWEST_BATCHES, loader.num_workers + 1):
                break
    return number
