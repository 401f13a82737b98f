"""Finds the result of a call in a cache directory, or makes and stores it."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from dlprof.fixes import notices
from dlprof.fixes.cache import codec
from dlprof.fixes.cache.checks import SpotChecks
from dlprof.fixes.cache.reader import FULL_S
from dlprof.fixes.calls import THEN, CallCache
from dlprof.fixes.calls.keys import Key, Subject, Subjects
from dlprof.fixes.layout import span
from dlprof.fixes.state import files, library_settings, native_opens
from dlprof.storage.store import CacheDir
from dlprof.system.code_owners import INSTALLED

DRAWS = "it draws random numbers"
CHANGES = "it changes its arguments, or the objects that it uses"


@dataclass
class Call:
    chain: str  # its name, after those of the calls whose result it takes
    key: Key
    run: Callable[[], Any]
    settings: str = ""
    # These are for a call that no table vouches for, and so is watched as it runs.
    subjects: Sequence[Subject] = ()
    inputs: Any = None
    sources: files.Sources = field(default_factory=files.Sources)
    took_s: float = 0.0
    obstacle: str | None = None  # why it is not to be stored
    suspect: codec.Frame | None = None  # the entry that it is made again to check
    code: str = ""  # how a user would write it, with {} for its input
    input_bytes: int = 0  # of the result that it takes
    is_a_reader: bool = False  # its first input is a file, which will come again


class Entry(NamedTuple):
    """A stub has no frame, and only `facts` about its result."""

    facts: Any
    frame: codec.Frame | None


active: "ContextVar[CallStore | None]" = ContextVar("call cache", default=None)


class CallStore:
    """One worker's use of a cache directory, for one epoch."""

    is_observing = False

    def __init__(self, chains: Sequence[str], cache_dir: CacheDir, serves: bool = True) -> None:
        self.chains, self._cache_dir, self._serves = set(chains), cache_dir, serves
        self._followed = {each.rpartition(THEN)[0] for each in chains}
        self.subjects, self.obstacles = Subjects(), dict[str, str]()
        self._checks = SpotChecks(cache_dir, CallCache.name)
        self._paths = native_opens.ClearedPaths()
        self._full_until = 0.0

    def wants(self, chain: str) -> bool:
        return chain in self.chains and not self._checks.has_failed

    def is_followed(self, chain: str) -> bool:
        return chain in self._followed

    def serve(self, call: Call) -> Any:
        """Return the call's result."""
        if (entry := self.find(call)) and entry.frame:
            with suppress(Exception):  # such as a class that has gone
                return self.result_of(call, entry)
        self.keep(call, result := self.make(call))
        return result

    def result_of(self, call: Call, entry: Entry) -> Any:
        assert entry.frame
        result = entry.frame.decode()
        if call.key.stream is not None:
            call.key.stream.seek(entry.facts)
        return result

    def find(self, call: Call) -> Entry | None:
        """Return the call's entry, or None if it is missing, stale or due for a spot check."""
        entry = None
        with files.unnoted(), suppress(Exception):  # such as an entry that was put there by hand
            entry = self._find(call) if self._serves else None
        if entry and (outer := files.current_sources()):  # for the guards
            outer.files |= call.sources.files
        return entry

    def _find(self, call: Call) -> Entry | None:
        if not (data := self._cache_dir.get(call.chain.encode() + call.key.name)):
            return None
        head, *frames = codec.frames_in(data)
        stamps, (names, settings), took_s, facts = head.decode()
        if not files.are_current(stamps) or library_settings.checksum(names) != settings:
            return None
        if frames and self._checks.is_time(took_s):
            call.suspect = frames[0]
            return None
        call.sources.files, call.settings, call.took_s = stamps, names, took_s
        notices.ledger.unreported_hits += bool(frames)
        return Entry(facts, frames[0] if frames else None)

    def make(self, call: Call) -> Any:
        """Run the call, and note what it read."""
        is_traced = any(each.reaches_user_code for each in call.subjects)
        marks = [each.generators.mark() for each in call.subjects]
        if call.subjects:
            with files.unnoted():
                files.install_hooks()
        began = time.perf_counter()
        with self.inside(call), files.noting(is_traced) as call.sources:
            call.sources.add(call.key.sources)
            with nullcontext() if call.subjects else files.unnoted():
                result = call.run()
        call.took_s = time.perf_counter() - began
        if any(each.generators.has_moved(m) for each, m in zip(call.subjects, marks, strict=True)):
            call.obstacle = DRAWS
        elif call.subjects and not call.key.still_fits(call.inputs):
            call.obstacle = CHANGES
        elif any(_shares_memory(result, each) for each in call.key.arrays):
            call.obstacle = "it returns a part of its argument"
        for subject in (each for each in call.subjects if each.has_changed):
            if subject.reaches_user_code:
                call.obstacle = call.obstacle or CHANGES
            else:  # a library's transform that is marked as fixed may keep notes
                subject.accept()
        return result

    @contextmanager
    def inside(self, call: Call | None = None) -> Iterator[None]:
        """Within the block, nothing is cached: the outermost call has all of the result."""
        token = active.set(None)
        try:
            yield
        finally:
            active.reset(token)

    def keep(self, call: Call, result: Any) -> None:
        """Store a result that has just been made."""
        if result is not None and self.may_store(call, result):  # which is how OpenCV fails
            try:
                frame = codec.encode(result, keeps_identity=True)
            except codec.Unstorable as error:
                return self.refuse(call, f"it returns {error}")
            stream = call.key.stream
            with suppress(OSError, ValueError):  # it has closed the file
                self.store(call, None if stream is None else stream.tell(), frame)

    def may_store(self, call: Call, result: Any = None) -> bool:
        sources = call.sources
        if reason := call.obstacle or sources.doubt or (sources.objects and files.NETWORK):
            self.refuse(call, reason)
            return False
        if not sources.is_settled or (time.monotonic() < self._full_until and not call.suspect):
            return False
        if sources.calls and not self._paths.is_accounted_for(
            sources.path, lambda: self._repeats(call, result)
        ):
            self.refuse(call, native_opens.NATIVE)
            return False
        return True

    def _repeats(self, call: Call, result: Any) -> bool:
        """Return whether, in a fork, the call gives one result and opens no file unseen."""
        known = None
        with suppress(codec.Unstorable):
            known = None if result is None else codec.checksum(result)
        with self.inside():
            found = native_opens.try_in_fork(lambda: codec.checksum(call.run()), known)
        return found.repeats and not found.opens_unseen

    def refuse(self, call: Call, reason: str) -> None:
        """Note why a call is not stored. It is simply made each time."""
        self.obstacles[call.chain] = reason

    def store(self, call: Call, facts: Any, frame: codec.Frame | None) -> None:
        """Write the entry, or a stub. After a spot check, compare it instead."""
        if call.suspect and frame:
            is_same = not files.are_current(call.sources.files) or _are_same(call.suspect, frame)
            return self._checks.judge(is_same, f"a result of {call.chain}", call.took_s)
        names = call.settings or library_settings.read_by(call.sources.calls)
        stamps = {k: v for k, v in call.sources.files.items() if not _is_code(k[0], call)}
        head = stamps, (names, library_settings.checksum(names)), call.took_s, facts
        with files.unnoted():
            name, parts = call.chain.encode() + call.key.name, frame.parts() if frame else ()
            if not self._cache_dir.put(name, codec.dumps(head), *parts):
                self._full_until = time.monotonic() + FULL_S

    def recall(self, name: str) -> Any:
        """Return what some worker has learnt under this name, or None."""
        with files.unnoted(), suppress(Exception):
            return codec.loads(self._cache_dir.get(name.encode()))
        return None

    def remember(self, name: str, value: Any) -> None:
        with files.unnoted():
            self._cache_dir.put(name.encode(), codec.dumps(value))


def _is_code(path: str, call: Call) -> bool:
    """Return whether a call only touched this path to import a module."""
    is_given = (path, True) in call.key.sources.files
    is_imported = path.endswith((".py", ".pyc", ".so")) or path in sys.path
    return not is_given and (is_imported or bool(INSTALLED.search(f"{path}/")))


def _shares_memory(result: Any, given: Any) -> bool:
    if type(result) in (tuple, list):
        return any(_shares_memory(each, given) for each in result[:16])
    if type(result) is dict:
        return _shares_memory(list(result.values()), given)
    if type(result) not in (np.ndarray, torch.Tensor):
        return False
    (start, end), (other_start, other_end) = span(result), span(given)
    return start < other_end and other_start < end


def _are_same(ours: codec.Frame, theirs: codec.Frame) -> bool:
    if not len(ours.pickled):  # only pixels
        return ours.buffers == theirs.buffers
    return codec.checksum(ours.decode()) == codec.checksum(theirs.decode())
