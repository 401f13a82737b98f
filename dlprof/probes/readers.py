"""Times file reading and decoding in the libraries that datasets commonly use for it."""

import functools
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from dlprof.probes.stages import Stopwatch, current
from dlprof.probes.structure import pictures

# Module, attribute and stage. Only modules that the pipeline has imported are touched.
READERS = (
    ("PIL.Image", "open", "read"),
    ("PIL.ImageFile", "ImageFile.load", "decode"),
    ("PIL.JpegImagePlugin", "JpegImageFile.load_read", "read"),
    ("PIL.PngImagePlugin", "PngImageFile.load_read", "read"),
    ("cv2", "imread", "read and decode"),
    ("cv2", "imdecode", "decode"),
    ("numpy", "load", "read"),
    ("torch", "load", "read"),
    ("torchvision.io", "read_file", "read"),
    ("torchvision.io", "decode_jpeg", "decode"),
    ("torchvision.io", "decode_png", "decode"),
    ("torchvision.io", "decode_image", "read and decode"),
    ("torchvision.io", "read_image", "read and decode"),
    ("torchvision.io.image", "read_file", "read"),
)

Reader = Callable[..., Any]


def watch_readers(undo: ExitStack) -> None:
    for module, path, name in READERS:
        *owners, attribute = path.split(".")
        owner: Any = sys.modules.get(module)
        for step in owners:
            owner = getattr(owner, step, None)
        reader = getattr(owner, attribute, None)
        if reader is not None and not hasattr(reader, "dlprof_stage"):
            wrap = PILLOWS_METHODS[attribute] if owners else _function
            timed: Any = functools.wraps(reader)(wrap(reader, name))
            timed.dlprof_stage = name
            setattr(owner, attribute, timed)
            undo.callback(setattr, owner, attribute, reader)


def _function(reader: Reader, name: str) -> Reader:
    def timed(*args: Any, **kwargs: Any) -> Any:
        if current.file is None and args:
            current.file = _path_of(args[0])
        if (stopwatch := current.stopwatch) is None:
            return reader(*args, **kwargs)
        pixels = stopwatch.pixels  # one reader may call another
        result = _staged(stopwatch, name, reader, *args, **kwargs)
        if "decode" in name:
            stopwatch.pixels = pixels + pictures(result).pixels
        return result

    return timed


def _load(load: Reader, name: str) -> Reader:
    def timed(image: Any) -> Any:
        # Pillow calls load() on loaded images too.
        if not image.tile or (stopwatch := current.stopwatch) is None:
            return load(image)
        result = _staged(stopwatch, name, load, image)
        stopwatch.pixels += image.size[0] * image.size[1]
        return result

    return timed


def _load_read(read: Reader, name: str) -> Reader:
    def timed(image: Any, read_bytes: int) -> Any:
        if (stopwatch := current.stopwatch) is None:
            return read(image, read_bytes)
        return _staged(stopwatch, name, read, image, read_bytes)

    return timed


# These run many times a sample, where passing on *args would be most of the probes' cost.
PILLOWS_METHODS = {"load": _load, "load_read": _load_read}


def _staged(stopwatch: Stopwatch, name: str, reader: Reader, /, *args: Any, **kwargs: Any) -> Any:
    if stopwatch.active.marked:  # a stage that the user named keeps its time
        return reader(*args, **kwargs)
    stopwatch.enter(name)
    try:
        return reader(*args, **kwargs)
    finally:
        stopwatch.leave()


def _path_of(source: Any) -> str | None:
    """It runs for every sample, so it avoids the slow test against os.PathLike."""
    if not (isinstance(source, str) or hasattr(source, "__fspath__")):
        source = getattr(source, "name", None)  # of an open file, and there it may be a number
        return source if isinstance(source, str) else None
    return os.fsdecode(source)
