"""Times file reading and decoding in the libraries that datasets commonly use for it."""

import functools
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from dlprof.probes.stages import current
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


def watch_readers(undo: ExitStack) -> None:
    for module, path, name in READERS:
        *owners, attribute = path.split(".")
        owner: Any = sys.modules.get(module)
        for step in owners:
            owner = getattr(owner, step, None)
        reader = getattr(owner, attribute, None)
        if reader is not None and not hasattr(reader, "dlprof_stage"):
            setattr(owner, attribute, _timed(reader, name, path))
            undo.callback(setattr, owner, attribute, reader)


def _timed(reader: Callable[..., Any], name: str, path: str) -> Callable[..., Any]:
    is_method, is_load = "." in path, path == "ImageFile.load"

    @functools.wraps(reader)
    def timed(*args: Any, **kwargs: Any) -> Any:
        if not is_method and current.file is None and args:
            current.file = _path_of(args[0])
        stopwatch = current.stopwatch
        # Pillow calls load() on loaded images too.
        if stopwatch is None or (is_load and not args[0].tile):
            return reader(*args, **kwargs)
        is_own_stage = not stopwatch.active.marked  # a stage that the user named keeps its time
        if is_own_stage:
            stopwatch.enter(name)
        pixels = stopwatch.pixels  # one reader may call another
        try:
            result = reader(*args, **kwargs)
        finally:
            if is_own_stage:
                stopwatch.leave()
        if is_load:
            stopwatch.pixels = pixels + args[0].size[0] * args[0].size[1]
        elif "decode" in name:
            stopwatch.pixels = pixels + pictures(result).pixels
        return result

    timed.dlprof_stage = name  # type: ignore[attr-defined]
    return timed


def _path_of(source: Any) -> str | None:
    """It runs for every sample, so it avoids the slow test against os.PathLike."""
    if not (isinstance(source, str) or hasattr(source, "__fspath__")):
        source = getattr(source, "name", None)  # of an open file, and there it may be a number
        return source if isinstance(source, str) else None
    return os.fsdecode(source)
