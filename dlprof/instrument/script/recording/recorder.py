"""Records one process's batches, until there are as many as the plan asks for."""

import itertools
import json
import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import repeat, starmap
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from dlprof.instrument.core.proxies import SamplerProxy
from dlprof.instrument.dataloader import internals
from dlprof.instrument.objects.generators import generators_of, reseed
from dlprof.instrument.objects.pieces import pieces_of
from dlprof.instrument.script.naming import NOT_TRAINING
from dlprof.instrument.script.recording import plan
from dlprof.instrument.script.recording.draws import EpochIndices
from dlprof.instrument.script.recording.seeds import seed_for
from dlprof.wire.recordings import FULL_FILE, PEEK, Indices, Piece, value_file

# However large or slow they are, so many batches are recorded.
FEWEST_BATCHES = 4
# A sampler may be endless, and is read no further than this.
MOST_INDICES = 2_000_000


@dataclass
class _RecordedLoader:
    name: str
    is_awaited: bool
    samples: int = 0
    batches: int = 0
    ended_epochs: int = 0
    deadline: float = math.inf
    real_epochs: int = 0  # that were more than a peek
    samplers_read: int = 0
    length: int | None = None  # in batches
    began: float = math.inf  # with its first batch
    first_batches: int = 0  # of its first epoch, recorded or not
    later_batches: int = 0

    def is_full(self) -> bool:
        has_enough = self.samples >= plan().samples or time.monotonic() > self.deadline
        return (has_enough and self.batches >= FEWEST_BATCHES) or self.ended_epochs >= plan().epochs

    def seeks_a_second_epoch(self) -> bool:
        """Return whether to run on into a second epoch. Give up if the first looks too long."""
        is_wanted = plan().second_epoch_s and self.ended_epochs < plan().epochs
        if not is_wanted or self.later_batches >= FEWEST_BATCHES:
            return False
        stretch = max(1, (self.length or 0) / max(1, self.first_batches))
        took_s = time.monotonic() - self.began
        return bool(self.ended_epochs or self.later_batches) or (
            took_s * stretch < plan().second_epoch_s
        )


class Recorder:
    """Writes one rank's file of a recording, and decides when the recording is full."""

    def __init__(self, folder: Path, rank: int | None) -> None:
        self.folder, self.is_full = folder, False
        self.rank, self._file = _claim_file(folder, rank or 0)
        self.kept = set(plan().kept)
        self._loaders: dict[str, _RecordedLoader] = {}
        self._epochs = itertools.count()
        self._lock = threading.Lock()
        self._patient_until = time.monotonic() + plan().patience_s

    def begin_epoch(self, name: str, length: int | None) -> "EpochRecorder":
        is_training = torch.is_grad_enabled() and not NOT_TRAINING.search(name)
        is_awaited = name == plan().loader if plan().loader else is_training
        loader = self._loaders.setdefault(name, _RecordedLoader(name, is_awaited, length=length))
        return EpochRecorder(self, loader, next(self._epochs))

    def write(self, line: dict[str, Any]) -> None:
        with self._lock:
            self._file.write(json.dumps(line).encode() + b"\n")
            self._file.flush()

    def has_enough(self, loader: _RecordedLoader) -> bool:
        if loader.is_awaited:
            self._patient_until = time.monotonic() + plan().patience_s
        has_given_up = loader.batches and time.monotonic() > self._patient_until
        is_done = loader.is_full() and not loader.seeks_a_second_epoch()
        if is_done if loader.is_awaited else has_given_up:
            self.is_full = True
            (self.folder / FULL_FILE).write_text(json.dumps(loader.is_awaited and loader.name))
        return self.is_full


def _claim_file(folder: Path, rank: int) -> tuple[int, BinaryIO]:
    """Create the rank's file, or the next free one, for processes that are no ranks of one job."""
    try:
        return rank, (folder / f"{rank}.jsonl").open("xb")
    except FileExistsError:
        return _claim_file(folder, rank + 1)


class EpochRecorder:
    """Records one epoch of one loader, and gives it the plan's order and seeds."""

    def __init__(self, recorder: Recorder, loader: _RecordedLoader, number: int) -> None:
        self._recorder, self._loader, self._number = recorder, loader, number
        self._batches = self._recorded = 0
        self._iterator: weakref.ref[Any] | None = None
        self._order = plan().orders.get(loader.name, {}).get(str(recorder.rank), [])
        self._position = self._written = 0  # in that order
        self._read_ahead: deque[Any] = deque()
        self._epoch = loader.real_epochs
        self._is_sampler_due = plan().is_aligned and loader.samplers_read <= plan().epochs
        self.has_one_worker = loader.name in plan().with_one_worker
        self._align("iter")

    def has_enough(self) -> bool:
        return self._recorder.has_enough(self._loader)

    def asking(self) -> None:
        self._align(self._batches)

    def got(self, batch: Any, samples: int) -> None:
        loader = self._loader
        self._batches += 1
        if self._batches > PEEK:
            loader.real_epochs = self._epoch + 1
        loader.began = min(loader.began, time.monotonic())
        loader.first_batches += not self._epoch
        loader.later_batches += bool(self._epoch)
        is_later_start = loader.is_awaited and self._epoch and self._recorded == self._batches - 1
        if loader.is_full() and not is_later_start:
            if self._recorded == self._batches - 1:
                self._write(is_partial=True)
            return
        try:
            pieces = list(self._pieces(batch, samples))
        except Exception as error:  # a batch that is left out would pass for the same
            pieces = [Piece("batch", None, f"{type(batch).__name__} ({error!r})", [], None, 0)]
        self._write(number=loader.batches, samples=samples, pieces=pieces)
        loader.deadline = min(loader.deadline, time.monotonic() + plan().seconds)
        loader.batches += 1
        loader.samples += samples
        self._recorded = self._batches

    def ran_out(self) -> None:
        if self._recorded == self._batches:
            self._write(has_ended=True)
        self._loader.ended_epochs += 1
        self._loader.real_epochs = self._epoch + 1

    def takes_indices_of(self, iterator: Any) -> bool:
        """Return whether `iterator` is the loader's own, which is the first of torch's, and not a
        dataset's. Under `apply` another may take over, and redraws what the loop has not had."""
        is_fixed = isinstance(internals.index_sampler(iterator), SamplerProxy)
        if self._iterator is None or (is_fixed and self._iterator() is not iterator):
            self._iterator, self._position = weakref.ref(iterator), self._batches
            self._read_ahead.clear()
        return self._iterator() is iterator

    def next_indices(self, iterator: Any, own_next: Callable[[], Any]) -> Any:
        """Return the plan's indices for this position, or else the sampler's next item."""
        if self._is_sampler_due:
            self._read_sampler(iterator, own_next)
        own = self._read_ahead.popleft() if self._read_ahead else own_next()
        planned = self._order[self._position] if self._position < len(self._order) else None
        self._position += 1
        chosen = own if planned is None or _plain(own) is None else planned
        if self._position > self._written and not self._loader.is_full():
            self._written = self._position
            self._write(indices=_plain(chosen))
        if plan().is_aligned and type(chosen) is list:
            chosen = EpochIndices(chosen)
            chosen.epoch = self._epoch
        return chosen

    def _read_sampler(self, iterator: Any, own_next: Callable[[], Any]) -> None:
        """Reseed, restart and record the whole sampler. It is restarted because torch begins a
        sampler once without workers, and twice with them."""
        self._is_sampler_due = False
        self._loader.samplers_read += 1
        self._align("sampler", generators_of([internals.index_sampler(iterator)]))
        internals.restart_sampler(iterator)
        sampled: list[list[int]] = []
        count = 0
        for item in starmap(own_next, repeat(())):  # iter() would compare arrays with a sentinel
            self._read_ahead.append(item)
            if (indices := _plain(item)) is None or count >= MOST_INDICES:
                return
            sampled.append(indices if isinstance(indices, list) else [indices])
            count += len(sampled[-1])
        self._write(sampled=sampled)

    def _pieces(self, batch: Any, samples: int) -> Iterator[Piece]:
        recorder, loader = self._recorder, self._loader
        for piece, values in pieces_of(batch, samples):
            if recorder.kept and values is not None:
                file = value_file(loader.name, recorder.rank, loader.batches, piece)
                if file in recorder.kept:
                    np.save(recorder.folder / file, values)
            yield piece

    def _align(self, moment: object, generators: Iterable[Any] = ()) -> None:
        if plan().is_aligned:
            reseed(seed_for(self._recorder.rank, self._epoch, moment), generators)

    def _write(self, **values: Any) -> None:
        self._recorder.write({"loader": self._loader.name, "epoch": self._number, **values})


def _plain(item: Any) -> Indices | None:
    if isinstance(item, int | np.integer):
        return int(item)
    is_plain = type(item) is list and all(isinstance(each, int | np.integer) for each in item)
    return list(map(int, item)) if is_plain else None
