"""Notes what a worker reads from outside its process while it makes a sample."""

import builtins
import functools
import gc
import os
import pathlib
import re
import stat
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from dlprof.instrument.core.guard import is_probe_file
from dlprof.instrument.core.hooks import for_good, hook, now_and_after_imports
from dlprof.instrument.core.side_table import SideTable
from dlprof.instrument.sampling.sampler import stack_sampler
from dlprof.instrument.worker import requests
from dlprof.system.code_owners import (
    Owner,
    owner_of,
    scan_import_path,
)

# A file that is written again within one tick of its clock keeps its time. Some tick this slowly.
SETTLED_NS = 2_000_000_000
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
NOT_DATA = ("/proc/", "/sys/", "/dev/")
NETWORK = "it reads over a network, and not as objects whose ETags can be listed"
THREADS = "it reads in threads of its own"
PROGRAM = "it runs another program"
DOUBTS = {
    "socket.connect": NETWORK,
    "socket.sendto": NETWORK,
    "sqlite3.connect": "it reads a database",
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.fork", "os.posix_spawn"), PROGRAM),
    **dict.fromkeys(("os.remove", "os.rename", "os.mkdir"), "it changes files"),
}
# Errors that would recur. Any other may be transient, so the dataset's fallback is not cached.
PERMANENT_ERRORS = (
    StopIteration,
    GeneratorExit,
    LookupError,
    AttributeError,
    FileNotFoundError,
    ImportError,
)
VARIABLE = "\0"  # no path has it, so it marks the name of an environment variable
# A sample's steps are single instructions up to this many, and then lines, which cost less.
FINE_STEPS = 2000
OPENING = ("open", "os.listdir", "os.scandir")
# These open their file where Python does not see it.
NATIVE_READERS = (
    ("cv2", "imread"),
    ("torchvision.io.image", "read_file"),
    ("torchvision.io", "read_file"),
    ("soundfile", "SoundFile.__init__"),
    ("h5py", "File.__init__"),
    ("av", "open"),
    ("decord", "VideoReader.__init__"),
    ("torchcodec.decoders", "VideoDecoder.__init__"),
    ("torchcodec.decoders", "AudioDecoder.__init__"),
    ("safetensors.torch", "load_file"),
    ("safetensors.numpy", "load_file"),
)
# A library may keep these from one sample to the next, so each of their reads counts.
KEPT_OPEN = ("VideoReader", "VideoDecoder", "AudioDecoder")
DECODING = re.compile(r"__getitem__|next$|get_(batch|frames?_|samples_)")

Stamp = tuple[int, ...] | None  # None for a file that is not there


@dataclass
class Sources:
    """The files, objects and environment variables that were read, and the code that ran."""

    # By their paths as the dataset gave them, and by whether it read them or only looked.
    files: dict[tuple[str, bool], Stamp] = field(default_factory=dict)
    objects: list[tuple[str, str, str]] = field(default_factory=list)  # origin, key and ETag
    doubt: str | None = None  # why these may not be all
    is_settled: bool = True  # else it may be made differently next time, as after a passing error
    writes: bool = False
    is_remote: bool = False
    uses_threads: bool = False
    # Only if it is traced: each function that ran, with its globals, and the steps of the user's.
    calls: dict[int, tuple[CodeType, dict[str, Any]]] = field(default_factory=dict)
    steps: set[tuple[int, int]] = field(default_factory=set)
    events: int = 0

    @property
    def path(self) -> set[object]:
        return {*self.calls, *self.steps}

    def add(self, other: "Sources") -> None:
        self.files |= other.files
        self.objects += other.objects
        self.calls |= other.calls
        self.steps |= other.steps
        self.is_settled &= other.is_settled
        self.writes |= other.writes
        self.is_remote |= other.is_remote
        self.uses_threads |= other.uses_threads
        self.doubt = self.doubt or other.doubt


class _Unnoted:
    """Marks reads to ignore: dlprof's own, and those of a reader whose file is already noted."""


UNNOTED = _Unnoted()
_current: ContextVar[Sources | _Unnoted | None] = ContextVar("sources", default=None)
_stat = os.stat
_strays = [0]  # reads by threads that make no sample, but may be helping one
_is_listening = False
_opened: SideTable[Any] = SideTable()  # the path of each decoder's file, or None for bytes
before_a_write: list[Callable[[], object]] = []


@contextmanager
def noting(traces: bool = False) -> Iterator[Sources]:
    """Yield the `Sources` that the block reads.

    With `traces`, also note the code that runs and the errors that it catches, which is slow.
    """
    sources, strays, outer, tracer = Sources(), _strays[0], current_sources(), sys.gettrace()
    token = _current.set(sources)
    if pauses_collector := traces and gc.isenabled():  # whose callbacks are no part of a sample
        gc.disable()
    if traces:
        sys.settrace(_trace)
    try:
        yield sources
    finally:
        if traces:
            sys.settrace(tracer)
        if pauses_collector:
            gc.enable()
        _current.reset(token)
        if _strays[0] != strays:
            sources.doubt, sources.uses_threads = THREADS, True
        if outer:
            outer.add(sources)


@functools.cache  # it is asked at every call, where looking up an Enum's members would show
def _ownership(file: str) -> tuple[bool, bool]:
    """Return whether a file is dlprof's, and whether it is the user's."""
    return owner_of(file) is Owner.DLPROF, owner_of(file) is Owner.USER


def _trace(frame: FrameType, event: str, detail: Any) -> Any:
    if type(sources := _current.get()) is not Sources:
        return None
    code = frame.f_code
    if event == "call":
        is_ours, is_users = _ownership(code.co_filename)
        if not is_ours:
            sources.calls[id(code)] = code, frame.f_globals
        if not is_users:
            return None
        frame.f_trace_opcodes = sources.events < FINE_STEPS
    elif event == "exception":
        sources.is_settled &= issubclass(detail[0], PERMANENT_ERRORS)
    else:
        sources.steps.add((id(code), frame.f_lasti))
        sources.events += 1
        frame.f_trace_opcodes = sources.events < FINE_STEPS
    return _trace


@contextmanager
def unnoted() -> Iterator[None]:
    token = _current.set(UNNOTED)
    try:
        yield
    finally:
        _current.reset(token)


def is_unnoted() -> bool:
    return _current.get() is UNNOTED


def current_sources() -> Sources | None:
    sources = _current.get()
    return sources if type(sources) is Sources else None


def are_current(files: dict[tuple[str, bool], Stamp]) -> bool:
    return first_changed(files) is None


def first_changed(files: dict[tuple[str, bool], Stamp]) -> str | None:
    changed = (path for (path, is_read), stamp in files.items() if _stamp(path, is_read) != stamp)
    return next((path.replace(VARIABLE, "$") for path in changed), None)


def install_hooks() -> None:
    """Install the hooks that note reads, in a worker only."""
    global _is_listening
    if not _is_listening:
        _is_listening = True
        sys.addaudithook(_audit)
        requests.listeners.append(lambda _: doubt(NETWORK))
        for owner, name in ((os, "stat"), (os, "lstat"), (os, "access"), (pathlib.Path, "stat")):
            hook(owner, name, _stat_hook, for_good)
        hook(type(os.environ), "__getitem__", _environ_hook, for_good)
        hook(builtins, "__import__", _untraced_hook, for_good)
        now_and_after_imports(__name__, _hook_libraries)


def _hook_libraries() -> None:
    with unnoted():
        scan_import_path()
    requests.watch_requests(for_good)
    for module, dotted in NATIVE_READERS:
        kind, _, name = dotted.rpartition(".")
        holder = getattr(sys.modules.get(module), kind, None) if kind else sys.modules.get(module)
        if holder and hasattr(holder, name):
            hook(holder, name, _reader_hook, for_good)
        for method in list(vars(holder)) if holder and kind in KEPT_OPEN else ():
            if DECODING.match(method):
                hook(holder, method, _decoding_hook, for_good)


def _stamp(path: str, is_read: bool) -> Stamp:
    if path.startswith(VARIABLE):
        with unnoted():
            value = os.environ.get(path[1:])
        return None if value is None else (zlib.crc32(os.fsencode(value)),)
    try:
        found = _stat(path)
    except (OSError, ValueError):
        return None
    if stat.S_ISDIR(found.st_mode) and not is_read:
        return ()
    return found.st_mtime_ns, found.st_ctime_ns, found.st_size, found.st_ino, found.st_mode


def _note(path: Any, is_read: bool) -> None:
    """Stamp `path` before it is read, so that a change during the read shows later."""
    if not isinstance(path, str | bytes | os.PathLike) or (sources := _current.get()) is UNNOTED:
        return
    if is_probe_file(path := os.fsdecode(path)) or threading.get_ident() == stack_sampler.thread:
        return
    is_data = not path.startswith(NOT_DATA) or path.startswith("/dev/shm/")
    if type(sources) is not Sources:
        _strays[0] += is_read and is_data
        return
    stamp = sources.files.setdefault((path, is_read), _stamp(path, is_read)) if is_data else None
    is_a_stream = stamp and not (stat.S_ISREG(stamp[-1]) or stat.S_ISDIR(stamp[-1]))
    if is_read and (is_a_stream or not is_data):
        sources.doubt = f"it reads {path}, which is no ordinary file"
    elif stamp and abs(time.time_ns() - stamp[0]) < SETTLED_NS:
        sources.is_settled = False


def note(path: Any, sources: Sources) -> None:
    """Add to `sources` a file that is about to be read."""
    token = _current.set(sources)
    try:
        _note(path, is_read=True)
    finally:
        _current.reset(token)


def doubt(reason: str) -> None:
    if type(sources := _current.get()) is Sources:
        sources.doubt = reason
        sources.is_remote |= reason == NETWORK
    elif sources is None and reason == NETWORK:
        _strays[0] += 1


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event in OPENING:
        if event == "open" and args[2] & WRITING and not isinstance(args[0], int):
            if not is_probe_file(path := os.fsdecode(args[0])):
                doubt("it writes files")
                if "__pycache__" not in path:
                    _note_a_write()
        else:
            _note("." if args[0] is None else args[0], is_read=True)
    elif event in DOUBTS:
        doubt(DOUBTS[event])
        if DOUBTS[event] == PROGRAM:
            _note_a_write()  # another program may write anything


def _note_a_write() -> None:
    if sources := current_sources():
        for listener in before_a_write:
            listener()
        sources.writes = True


def _stat_hook(own: Callable[..., Any]) -> Callable[..., Any]:
    def look(path: Any, *args: Any, **kwargs: Any) -> Any:
        if current_sources():
            _note(path, is_read=False)
        return own(path, *args, **kwargs)

    return look


def _untraced_hook(own: Callable[..., Any]) -> Callable[..., Any]:
    def import_module(*args: Any, **kwargs: Any) -> Any:
        """A first import runs a great deal of code, which is no part of how a sample is made."""
        if sys.gettrace() is not _trace:
            return own(*args, **kwargs)
        sys.settrace(None)
        try:
            return own(*args, **kwargs)
        finally:
            sys.settrace(_trace)

    return import_module


def _environ_hook(own: Callable[..., Any]) -> Callable[..., Any]:
    def look_up(environment: Any, name: Any) -> Any:
        if type(name) is str and (sources := current_sources()):
            sources.files.setdefault((VARIABLE + name, False), _stamp(VARIABLE + name, False))
        return own(environment, name)

    return look_up


def _reader_hook(own: Callable[..., Any]) -> Callable[..., Any]:
    def read(*args: Any, **kwargs: Any) -> Any:
        given = (*args[:2], *kwargs.values())[:2]  # the first may be `self`
        path = next((each for each in given if isinstance(each, str | os.PathLike)), None)
        _note(path, is_read=True)
        if args and own.__name__ == "__init__":
            names = (getattr(each, e, None) for each in given[1:] for e in ("path", "name"))
            with suppress(TypeError):  # it takes no weak reference
                _opened.put(args[0], path or next(filter(None, names), None))
        # A path that is not a file may be a URL or a pattern, so its reads are still noted.
        with unnoted() if path and os.path.isfile(path) else nullcontext():
            return own(*args, **kwargs)

    return read


def _decoding_hook(own: Callable[..., Any]) -> Callable[..., Any]:
    def decode(decoder: Any, *args: Any, **kwargs: Any) -> Any:
        if current_sources() and id(decoder) not in _opened:
            doubt("it reads from a decoder that was opened before its worker started")
        elif current_sources():
            _note(_opened[id(decoder)], is_read=True)
        return own(decoder, *args, **kwargs)

    return decode
