"""Spares storing a large array that only feeds another cached call, as a photo does its resize.

The dataset gets a real array whose memory is still blank, and its code is traced while that array
lives. Before any step that was not seen to leave such an array alone, the memory is filled. The
kernel shows which pages were touched, by native code too. That is how steps are cleared, and how a
batch is stopped if a cleared step does read a blank.
"""

import os
import sys
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property
from types import CodeType, FrameType
from typing import Any

from dlprof.fixes.base import SpoiledBatch
from dlprof.fixes.cache import codec
from dlprof.fixes.calls import CallCache
from dlprof.fixes.calls.keys import digest, form_of
from dlprof.fixes.calls.serving import CallStore
from dlprof.fixes.state import files
from dlprof.system import mappings
from dlprof.system.code_owners import Owner, owner_of

MOST_STEPS, MOST_CLEARED = 5000, 50_000  # of one array, and of one site
SPOILED = "the dataset read an array in a place where it had only passed it on before"


@dataclass
class Site:
    """What is known of the arrays of one kind that one chain of calls returns."""

    name: str
    is_read: bool = False  # the dataset itself reads them, so they are stored whole
    cleared: set[int] = field(default_factory=set)


class Blank:
    """An array that the dataset has, and whose numbers may not have been made."""

    def __init__(
        self, site: Site, facts: Any, make: Callable[[], Any], keep: Callable[[Any], None]
    ):
        """`make` returns the true array, and `keep` stores that if the dataset does read it."""
        self.site, self._make, self.keep = site, make, keep
        self._pickled, size, self.digest = facts
        self._file = mappings.blank_file(size)
        try:
            self.mapping = mappings.PrivateMapping(self._file, size)
        except OSError:
            os.close(self._file)
            raise
        self.is_filled = self.is_consumed = self.is_spoiled = False
        self.steps: list[int] = []

    def lend(self) -> Any:
        memory = self.mapping.as_array()
        self.memory = weakref.ref(memory)
        self.form = form_of(array := codec.Frame(self._pickled, [memory]).decode())
        return array

    @cached_property
    def real(self) -> Any:
        """The true array, which the dataset never gets."""
        real = self._make()
        self.is_spoiled |= real is None or digest(real) != self.digest
        return real

    def take_step(self, step: int) -> None:
        """Until the next call has taken the array, a step counts with the whole way to it."""
        way = self.steps[-1] if self.steps and not self.is_consumed else 0
        self.steps.append(step := hash((way, step)))
        if step not in self.site.cleared:
            self.fill()

    def fill(self) -> None:
        if not self.is_filled:
            self.is_filled = True
            self.is_spoiled |= self.mapping.was_touched()
            if self.real is not None and not self.is_spoiled:
                with open(self._file, "wb", closefd=False) as file:
                    file.write(codec.encode(self.real).buffers[0])

    def end(self) -> bool:
        """Stop following the array. Return whether the dataset has read it, or still may."""
        if is_alive := self.memory() is not None:
            self.fill()
        is_touched = self.mapping.was_touched()
        self.is_spoiled |= is_touched and not self.is_filled
        os.close(self._file)
        return is_alive or is_touched


class Blanks:
    """Lends blank arrays to one worker's dataset, and learns where that is safe."""

    def __init__(self, store: CallStore, run: str) -> None:
        """Steps that were cleared count for one `run`, as another may give them other work."""
        self._store, self._run, self._thread = store, run, threading.get_ident()
        self._sites: dict[str, Site] = {}
        self._lent: list[Blank] = []
        self._is_paused = self._is_spoiled = False

    def site(self, name: str) -> Site | None:
        """Return the site, or None if its arrays cannot be blank now."""
        is_free = self._lent or (sys.gettrace() is None and mappings.shows_touches())
        if not (is_free and threading.get_ident() == self._thread):
            return None
        if name not in self._sites:
            is_read, run, cleared = self._store.recall(f"site {name}") or (False, None, [])
            self._sites[name] = Site(name, is_read, set(cleared if run == self._run else ()))
        return None if self._sites[name].is_read else self._sites[name]

    def lend(self, blank: Blank) -> Any:
        """Return the blank's array, and trace the code that runs from here on."""
        array, frame = blank.lend(), _outside(sys._getframe())
        self._lent.append(blank)
        blank.take_step(_step_at(frame))
        while frame := _outside(frame):
            frame.f_trace, frame.f_trace_opcodes = self._trace, _facts(frame.f_code)[1]
            frame = frame.f_back
        sys.settrace(self._trace)
        return array

    def is_lent(self, blank: Blank) -> bool:
        return blank in self._lent and threading.get_ident() == self._thread

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Trace nothing within the block, whose code gets no blank."""
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def _trace(self, frame: FrameType, event: str, _: Any) -> Any:
        if self._is_paused or not self._lent:
            return None
        if event == "call":
            if _facts(frame.f_code)[0] is None:
                return None
            frame.f_trace_opcodes = _facts(frame.f_code)[1]
        # After a return, the rest of the caller's line runs without an event.
        step = _step_at(_outside(frame.f_back) if event == "return" else frame)
        for blank in tuple(self._lent):
            if blank.memory() is None or len(blank.steps) > MOST_STEPS:
                self._end(blank)
            else:
                blank.take_step(step)
        return self._trace

    def _end(self, blank: Blank) -> None:
        self._lent.remove(blank)
        if not self._lent:
            sys.settrace(None)
        site = blank.site
        with files.unnoted(), self.paused():
            is_read = blank.end() or len(site.cleared) > MOST_CLEARED
        self._is_spoiled |= blank.is_spoiled
        if is_read or blank.is_filled:
            site.is_read |= is_read or blank.is_spoiled
            site.cleared.update(blank.steps)
            self._store.remember(f"site {site.name}", (site.is_read, self._run, list(site.cleared)))
        if is_read and not blank.is_spoiled:
            blank.keep(blank.real)

    def end_all(self) -> None:
        """Fill the arrays that are still alive, and stop tracing."""
        for blank in tuple(self._lent) if threading.get_ident() == self._thread else ():
            self._end(blank)

    def settle(self) -> None:
        """End a batch. Raise `SpoiledBatch` if an array was read while it was blank."""
        self.end_all()
        if self._is_spoiled:
            self._is_spoiled = False
            raise SpoiledBatch(f"{CallCache.name}: {SPOILED}")


@cache
def _facts(code: CodeType) -> tuple[int | None, bool]:
    """Return a number for the code, or None for dlprof's, and whether it is the user's."""
    owner, name = owner_of(code.co_filename), f"{code.co_filename}:{code.co_firstlineno}"
    number = zlib.crc32(name.encode(errors="replace") + code.co_code)
    return None if owner is Owner.DLPROF else number, owner is Owner.USER


def _outside(frame: Any) -> Any:
    """Return the first frame from here outwards that is not dlprof's."""
    while frame and _facts(frame.f_code)[0] is None:
        frame = frame.f_back
    return frame


def _step_at(frame: FrameType | None) -> int:
    return hash((_facts(frame.f_code)[0], frame.f_lasti)) if frame else 0
