"""Times file reading and decoding in the libraries that datasets commonly use for it."""

import functools
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import BuiltinFunctionType, FunctionType
from typing import Any

from dlprof.instrument.core.guard import report_failure, safely
from dlprof.instrument.core.hooks import intercept, is_intercepted
from dlprof.instrument.core.stages import MARKED, Stopwatch, current
from dlprof.instrument.objects.batches import count_images

# Module, attribute and stage. Only modules that the pipeline has imported are touched.
READERS = (
    ("PIL.Image", "open", "read"),
    ("PIL.ImageFile", "ImageFile.load", "decode"),
    ("PIL.JpegImagePlugin", "JpegImageFile.load_read", "read"),
    ("PIL.PngImagePlugin", "PngImageFile.load_read", "read"),
    ("cv2", "imread", "read and decode"),
    ("cv2", "imdecode", "decode"),
    ("numpy", "load", "read"),
    ("torch.serialization", "load", "read"),
    ("torchvision.io", "read_file", "read"),
    ("torchvision.io", "decode_jpeg", "decode"),
    ("torchvision.io", "decode_png", "decode"),
    ("torchvision.io", "decode_image", "read and decode"),
    ("torchvision.io", "read_image", "read and decode"),
)

Reader = Callable[..., Any]


def watch_readers(undo: ExitStack) -> None:
    """Hook the readers, keeping their identity, since a dataset may compare or pickle one."""
    for module, path, name in READERS:
        owner: Any = sys.modules.get(module)
        kind, _, attribute = path.rpartition(".")
        owner = getattr(owner, kind, None) if kind else owner
        reader: Any = getattr(owner, attribute, None)
        if type(reader) is BuiltinFunctionType:
            del reader
            _replace_if_unheld(owner, attribute, name, undo)
        elif not _is_the_librarys(reader, module) or is_intercepted(reader):
            continue
        elif kind:
            setattr(owner, attribute, functools.wraps(reader)(METHODS[attribute](reader, name)))
            undo.callback(setattr, owner, attribute, reader)
        else:
            intercept(reader, functools.partial(_function, name=name), undo)


def _is_the_librarys(reader: Any, module: str) -> bool:
    """Return whether `reader` is the library's own, rather than the script's or our wrapper."""
    home = reader.__globals__.get("__name__", "") if type(reader) is FunctionType else ""
    return home.partition(".")[0] == module.partition(".")[0]


def _replace_if_unheld(cv2: Any, attribute: str, name: str, undo: ExitStack) -> None:
    """Wrap a native OpenCV reader, which cannot be edited in place, unless other code holds it.

    To find that out, compare its reference count with that of a rarely used function.
    """
    if sys.getrefcount(getattr(cv2, attribute)) > sys.getrefcount(cv2.haveImageWriter):
        return
    native = getattr(cv2, attribute)
    setattr(cv2, attribute, functools.wraps(native)(_function(native, name)))
    getattr(cv2, attribute).__module__ = cv2.__name__  # pickle finds it by that
    references = sys.getrefcount(getattr(cv2, attribute))

    def restore() -> None:
        if sys.getrefcount(getattr(cv2, attribute)) <= references:
            setattr(cv2, attribute, native)

    undo.callback(restore)


def _function(reader: Reader, name: str) -> Reader:
    def timed(*args: Any, **kwargs: Any) -> Any:
        try:
            if current.file is None and args:
                current.file = path_of(args[0])
        except Exception as error:
            report_failure(error)
        if (stopwatch := current.stopwatch) is None:
            return reader(*args, **kwargs)
        pixels = stopwatch.pixels  # one reader may call another
        result = staged(stopwatch, name, reader, *args, **kwargs)
        if "decode" in name and (decoded := safely(count_images, result)):
            stopwatch.pixels = pixels + decoded.pixels
        return result

    return timed


def _load(load: Reader, name: str) -> Reader:
    def timed(self: Any) -> Any:
        # Pillow calls load() on loaded images too.
        if (stopwatch := current.stopwatch) is None or not getattr(self, "tile", None):
            return load(self)
        result = staged(stopwatch, name, load, self)
        stopwatch.pixels += self.size[0] * self.size[1]
        return result

    return timed


def _load_read(read: Reader, name: str) -> Reader:
    def timed(self: Any, read_bytes: int) -> Any:
        if (stopwatch := current.stopwatch) is None:
            return read(self, read_bytes)
        return staged(stopwatch, name, read, self, read_bytes)

    return timed


# Pillow's run many times a sample, where passing on *args would be most of the probes' cost.
METHODS = {"load": _load, "load_read": _load_read}


def staged(stopwatch: Stopwatch, name: str, reader: Reader, /, *args: Any, **kwargs: Any) -> Any:
    if stopwatch.active.kind == MARKED:  # a stage that the user named keeps its time
        return reader(*args, **kwargs)
    stage = safely(stopwatch.enter, name)
    try:
        return reader(*args, **kwargs)
    finally:
        if stage is not None:
            safely(stopwatch.leave, stage)


def path_of(source: Any) -> str | None:
    """Return a source's path. This runs for every sample, so avoid the slow os.PathLike test."""
    if not (isinstance(source, str) or hasattr(type(source), "__fspath__")):
        source = getattr(source, "name", None)  # of an open file, and there it may be a number
        return source if isinstance(source, str) else None
    return os.fsdecode(source)
