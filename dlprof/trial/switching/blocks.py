"""Serves and times a block: a run of batches from a loader with one set of fixes."""

import math
import multiprocessing
import os
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any, cast

import psutil
import torch

from dlprof.fixes import apply, parse_fixes
from dlprof.fixes.base import Fix, LoaderHooks, Phase, Read, has_indices
from dlprof.fixes.fixed_loader import make_fixed_loader, with_settings
from dlprof.fixes.guards import moves
from dlprof.fixes.plan import PlanEntry
from dlprof.fixes.state import files
from dlprof.instrument.core.guard import is_from_signal_handler
from dlprof.instrument.core.proxies import SamplerProxy
from dlprof.instrument.dataloader import internals
from dlprof.instrument.objects.walk import fields
from dlprof.storage.folders import samples_folder
from dlprof.storage.store import LIMIT_VARIABLE
from dlprof.system import pagecache
from dlprof.system.machine import Pacer
from dlprof.trial.switching.loaders import ScriptLoader
from dlprof.trial.switching.recording import Repeating, SameDraws
from dlprof.wire import questions
from dlprof.wire.questions import Answer, BlockOptions, Question, Row


class _Excerpt(SamplerProxy):
    """Gives a part of a sampler's order, and remembers its latest batches."""

    def __init__(self, sampler: Any, remembered: int) -> None:
        super().__init__(sampler, fields(sampler))
        self.part: tuple[int, int | None] = 0, None
        self.latest: deque[Any] = deque(maxlen=remembered)

    def __len__(self) -> int:
        return len(self.proxied)

    def __iter__(self) -> Iterator[Any]:
        for indices in islice(self.proxied, *self.part):
            self.latest.append(indices)
            yield indices


class Source:
    """Makes the batches of a loader with some fixes as `apply` would, epoch after epoch."""

    def __init__(
        self,
        own: ScriptLoader,
        fixes: list[Fix],
        order: Any = None,
        patience_s: float = 0.0,
        is_guarded: bool = True,
    ) -> None:
        """`order` takes the place of the loader's sampler."""
        self._own, self._fixes, self._is_guarded = own, fixes, is_guarded
        self._plain = with_settings(own.loader, [])
        if fixes and patience_s and self._plain.num_workers:
            self._plain.timeout = patience_s
        settled = with_settings(own.loader, fixes)
        ahead = settled.num_workers * (settled.prefetch_factor or 0)
        sampler = internals.index_sampler(own.loader) if order is None else order
        self.sampler = _Excerpt(sampler, remembered=ahead + 2)
        if not own.is_stream:
            internals.set_index_sampler(self._plain, self.sampler)
        self._fixed: Any = None
        self._iterator: Any = None
        self._is_between_epochs = True
        self.position = 0  # of the next batch, in its epoch
        own.history.dropped.clear()
        own.history.reasons.clear()
        own.history.short_starts = 0
        own.history.audit_at = math.inf  # one would weigh on a block as thousands do on a run

    def next_batch(self) -> Any:
        """Return the next batch. Raise StopIteration if the loader has run out for good."""
        may_rewind = True
        while True:
            if is_first := self._is_between_epochs:
                self._begin_epoch()
            try:
                batch = next(self._iterator)
            except StopIteration:
                if is_first and not may_rewind:
                    raise
                if is_first:
                    self._own.rewind_sampler()
                    may_rewind = False
                self.end_epoch()
            else:
                self.position += 1
                self._own.beat()
                return batch

    def _begin_epoch(self) -> None:
        own, plain = self._own, self._plain
        if self._fixed is None or not plain.persistent_workers:
            self._iterator, self._fixed = None, plain
            if self._fixes and self._is_guarded:
                entry = PlanEntry(own.name, self._fixes, own.fingerprint)
                self._fixed = apply.with_plan(plain, [entry], own.history)
            elif self._fixes:
                self._fixed = make_fixed_loader(plain, self._fixes)
        self._iterator, self._is_between_epochs = iter(self._fixed), False

    def end_epoch(self) -> None:
        self._is_between_epochs, self.position = True, 0
        self.sampler.part = self.sampler.part[1] or 0, None  # one that was cut short goes on

    def repeat_without_fixes(self) -> None:
        """Make the latest batches again as the script would. Raise any error that it then gets."""
        order = None if self._own.is_stream else list(self.sampler.latest)
        plain = Source(self._own, [], order)
        try:
            for _ in range(self.position + 1 if order is None else len(order)):
                plain.next_batch()
        finally:
            plain.stop()

    def worker_bytes(self) -> int:
        """Return the memory that the workers do not share."""
        total = 0
        for worker in internals.workers_of(self._iterator):
            with suppress(psutil.Error):
                total += psutil.Process(worker.pid).memory_full_info().uss
        return total

    def stop(self) -> None:
        for iterator in (self._iterator, *(each.iterator.inner for each in self._own.history.kept)):
            with suppress(RuntimeError):  # torch's notice of a worker that has died
                internals.stop_workers(iterator)
        self._own.history.kept.clear()
        self._fixed = self._iterator = None
        self._is_between_epochs = True


class Block:
    """Gives a loop a set number of batches, whatever goes wrong, so that its ranks keep in step."""

    def __init__(self, own: ScriptLoader, question: Question) -> None:
        self.loader, self.options = own, cast(BlockOptions, question["options"])
        self._fixes, self._patience_s = parse_fixes(question["fixes"]), question["patience_s"]
        self._undo = ExitStack()
        self._undo.enter_context(environment(question["variables"]))
        self._source: Source | None = None
        self._rows: list[Row] = []
        self._served = 0
        self._began = 0.0, 0.0  # by the clock, and in CPU time
        self._arrived: float | None = None
        self._problem: str | None = None

    @property
    def is_over(self) -> bool:
        return self._served >= self.options["batches"]

    def next_batch(self) -> Any:
        own = self.loader
        if self.options["step_s"] is None and own.position >= (own.length or 0):
            if not self.options["may_overrun"]:
                raise StopIteration
            own.page[questions.HAS_OVERRUN] = True
        self._served += 1
        try:
            return self._timed_batch()
        except StopIteration:
            self._served, self._problem = self.options["batches"], "the loader has run out"
            raise
        except Exception as error:
            if self._fixes and not is_from_signal_handler(error):
                return self._batch_after(error)
            own.page[questions.FAILED_AT] = own.page[questions.STEPS]
            raise

    def _timed_batch(self) -> Any:
        source = self._source = self._source or self._start()
        asked = time.perf_counter()
        batch = source.next_batch()
        self._arrived = time.perf_counter()
        self._rows.append((source.position - 1, self._arrived - asked, None))
        return batch

    def _batch_after(self, error: Exception) -> Any:
        """Go on without the fixes. They are to blame unless the loader fails without them too."""
        failed, self._fixes = self._source, []
        self._source = Source(self.loader, [])
        if failed:
            failed.stop()
            try:
                failed.repeat_without_fixes()
            except StopIteration:
                pass
            except Exception:
                self.loader.page[questions.FAILED_AT] = self.loader.page[questions.STEPS]
                self._problem = "the loader failed as it does without any fix"
                raise
        self._problem = describe_failure(error)
        self._served -= 1
        return self.next_batch()

    def _start(self) -> Source:
        own, options = self.loader, self.options
        is_later = options["cached_share"] is not None
        fixes = [*self._fixes, Repeating()] if is_later and own.is_stream else self._fixes
        fixes = [*fixes, SameDraws()] if is_later and any(f.repeats_draws for f in fixes) else fixes
        order = self._later_epoch(fixes) if is_later else None
        fixes = [*fixes, _Evicting()] if options["is_cold"] else fixes
        source = Source(own, fixes, order, self._patience_s, options["is_guarded"])
        start = 0
        # Other samples than the last block's, which would be in the page cache by now.
        if order is None and not moves.unknown_sampler(source.sampler):
            is_room = own.drawn + 2 * options["batches"] <= (own.length or 0)
            start = own.drawn if is_room else 0
            own.drawn = start + options["batches"]
        self._began = time.perf_counter(), _cpu_s()
        source.sampler.part = start, options["first_epoch"] and start + options["first_epoch"]
        return source

    def _later_epoch(self, fixes: list[Fix]) -> list[Any] | None:
        """Fill the cache with its share of a few batches. Return an epoch that repeats them."""
        own, share = self.loader, self.options["cached_share"] or 0.0
        if not (own.repeated or own.is_stream):
            own.repeated = list(
                islice(internals.index_sampler(own.loader), self.options["repeated"])
            )
        key = repr([fix for fix in self._fixes if fix.warms_up or fix.sameness == "close"])
        if any(fix.warms_up for fix in self._fixes) and key not in own.filled:
            count = math.ceil(share * self.options["repeated"])
            parts = (
                None if own.is_stream else _part_of(own.repeated, share, has_indices(own.loader))
            )
            filling = Source(own, fixes, parts, self._patience_s, is_guarded=False)
            try:
                for _ in range(count if parts is None else len(parts)):
                    filling.next_batch()
            finally:
                filling.stop()
            own.filled.add(key)
            for file in samples_folder().glob("*/*/*/*") if self.options["is_cold"] else ():
                pagecache.evict(file)  # which writes it out, as only then can it be dropped
        if share < 1:
            self._undo.enter_context(environment({LIMIT_VARIABLE: "1"}))
        length = own.length or self.options["batches"]
        return None if own.is_stream else list(islice(cycle(own.repeated), length))

    def end_step(self) -> None:
        """Note that the loop asks for another batch."""
        if self._arrived is not None:
            position, wait_s, _ = self._rows[-1]
            if self.is_over or position + 1 == self.options["warm_up"]:
                _wait_for_gpus()  # or the host could be whole steps ahead of them
            self._rows[-1] = position, wait_s, time.perf_counter() - self._arrived
            self._arrived = None

    def begin_epoch(self) -> None:
        """Note that the script has begun another epoch, as the block's workers must too."""
        self._arrived = None
        if self._source and self._source.position:
            self._source.end_epoch()

    def finish(self) -> Answer:
        worker_bytes = self._source.worker_bytes() if self._source else 0
        busy_cores = (_cpu_s() - self._began[1]) / (time.perf_counter() - self._began[0])
        if self._source:
            self._source.stop()
        self._undo.close()
        if self._problem:
            return {"problem": self._problem, "cause": "fix"}
        if reason := next(iter(self.loader.history.reasons.values()), None):
            return {"problem": reason, "cause": "guards"}
        timed = questions.TimedBlock(
            rows=self._rows, worker_bytes=worker_bytes, busy_cores=busy_cores
        )
        return {"value": timed}

    def run_with_pauses(self) -> Answer:
        """Take the block's batches in place of the script's loop."""
        pacer, step_s = Pacer(), self.options["step_s"] or 0.0
        try:
            while not self.is_over:
                batch = self.next_batch()  # noqa: F841 (a loop holds it while it asks for the next)
                if step_s:
                    pacer.sleep_until(time.perf_counter() + step_s, step_s)
                self.end_step()
        except StopIteration:
            pass
        except BaseException as error:
            self.finish()
            if not isinstance(error, Exception):
                raise
            return {"problem": describe_failure(error), "cause": "script"}
        return self.finish()


def _part_of(batches: list[Any], share: float, is_batched: bool) -> list[Any]:
    """Return that share of each batch, rounded so that the whole comes out right."""
    parts, count = [], 0
    for batch in batches:
        indices = list(batch) if is_batched else [batch]
        size = math.ceil(share * (count + len(indices))) - math.ceil(share * count)
        parts += [indices[:size] if is_batched else batch] * bool(size)
        count += len(indices)
    return parts


def describe_failure(error: Exception) -> str:
    name = type(error).__name__
    cause = str(error).strip().rpartition("\n")[2]  # that of a worker ends its traceback
    if cause.startswith("DataLoader timed out"):
        return "it hung"
    return f"it failed ({name}: {cause.removeprefix(f'{name}: ')})"


@contextmanager
def environment(variables: dict[str, str]) -> Iterator[None]:
    """Set some environment variables within the block. An empty value unsets one."""

    def change(values: dict[str, str]) -> None:
        for name, value in values.items():
            os.environ.pop(name, None)
            os.environ.update({name: value} if value else {})

    before = {name: os.environ.get(name, "") for name in variables}
    change(variables)
    try:
        yield
    finally:
        change(before)


def _cpu_s() -> float:
    """Return the CPU time of this process and of its workers, living or not."""
    workers = multiprocessing.active_children()  # which first reaps those that have ended
    total = sum(os.times()[:4])
    for worker in workers:
        with suppress(psutil.Error):
            total += sum(psutil.Process(worker.pid).cpu_times()[:2])
    return total


def _wait_for_gpus() -> None:
    """Wait for each GPU on which this process holds memory. That makes no new CUDA context."""
    for index in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
        if torch.cuda.memory_reserved(index):
            torch.cuda.synchronize(index)


@dataclass(frozen=True)
class _Evicting(Fix):
    """Drops each file from the page cache once it has been read, as a larger dataset would."""

    name = "evicting"
    phase = Phase.SEND
    depends_on = ()
    needs_workers = False

    def install(self, loader: Any, fixes: Sequence[Fix]) -> LoaderHooks:
        return LoaderHooks(read=_read_evicting)


_opened: list[list[Any]] = []  # has one list while a batch is being read


def _read_evicting(read: Read, _dataset: Any) -> Read:
    def note(event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and _opened and isinstance(args[0], str | os.PathLike):
            _opened[0].append(args[0])

    def read_and_evict(indices: Any) -> Any:
        paths: list[Any] = []
        _opened[:] = [paths]
        with files.noting() as sources:  # for native readers. It leaves out the cache's entries
            samples = read(indices)
        _opened.clear()
        with files.unnoted():
            for path in {*paths, *(path for path, is_read in sources.files if is_read)}:
                with suppress(OSError):
                    pagecache.drop(Path(path))
        return samples

    if torch.utils.data.get_worker_info():
        files.install_hooks()
    sys.addaudithook(note)
    return read_and_evict
