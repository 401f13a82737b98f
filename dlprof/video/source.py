"""Reads frames by number from a video file or URL, with the chosen decoder."""

import os
import tempfile
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Annotated, Any, Literal, Protocol

import numpy as np
from hydra.utils import get_object

from dlprof.config.options import DottedPath, Rule
from dlprof.errors import DataError, first_line, missing_extra
from dlprof.instrument.core.stages import stage
from dlprof.storage.locations import is_url
from dlprof.storage.remote import RemotePath
from dlprof.video.containers import is_truncated

if TYPE_CHECKING:
    from torch import Tensor

Size = tuple[int, int]  # height, width

# Each decoder's reader, and the package that it needs.
DECODERS = {
    "decord": ("dlprof.video.decord_reader:DecordReader", "decord"),
    "pyav": ("dlprof.video.pyav_reader:PyAvReader", "av"),
    "torchcodec": ("dlprof.video.torchcodec_reader:TorchcodecReader", "torchcodec"),
}

Decoder = (
    Annotated[str, Rule(f"auto, {', '.join(DECODERS)}", lambda v: v in ("auto", *DECODERS))]
    | DottedPath
)
ResizeMode = Literal["decoder", "after", "after_float"]


class Reader(Protocol):
    """The interface of one open video. `dataset.decoder` can name any class that has it."""

    def __init__(self, path: str, size: Size | None, threads: int) -> None:
        """Open `path`, to scale frames to `size` if it is given. 0 threads means all cores."""

    def __len__(self) -> int: ...

    def read(self, frames: list[int]) -> Any:
        """Return RGB uint8 (frames, height, width, 3). Frame numbers are strictly increasing."""

    def close(self) -> None: ...


def installed_decoders() -> list[str]:
    return [name for name, (_, package) in DECODERS.items() if find_spec(package)]


def require_decoder(name: str) -> None:
    if name in DECODERS and name not in installed_decoders():
        raise missing_extra(f"decoder: {name}", DECODERS[name][1])


class _OpenReaders(threading.local):
    def __init__(self) -> None:
        self.by_path: OrderedDict[str, Reader] = OrderedDict()


# Per process and thread, since a reader that crosses a fork hangs. Those that a child inherits
# stay in here untouched, because closing them would hang too.
_open_readers: dict[tuple[int, int], _OpenReaders] = {}


class VideoSource:
    """Reads and resizes clips, keeping up to `cache` readers open in each thread."""

    def __init__(
        self, decoder: str, threads: int, resize: ResizeMode, size: Size | None, cache: int
    ) -> None:
        self.decoder = installed_decoders()[0] if decoder == "auto" else decoder
        built_in = DECODERS.get(self.decoder)  # get_object would hide a built-in's import error
        self._reader_class = resolve_name(built_in[0]) if built_in else get_object(decoder)
        self._threads, self._resize, self._size, self._cache = threads, resize, size, cache
        self._identity = int.from_bytes(os.urandom(8), "big")
        self.on_read: Callable[[str, float], None] | None = None  # gets the path and the seconds

    def read(self, path: str, choose: Callable[[int], Sequence[int]]) -> "Tensor":
        """Return the frames that `choose(length of the video)` picks, in the order it gives."""
        began = time.perf_counter()
        if is_url(path) and path not in self._readers:
            # Decoders need a file. A reader that stays open can still read it once it is deleted.
            video = RemotePath(path)
            with tempfile.NamedTemporaryFile(prefix="dlprof-", suffix=video.suffix) as file:
                with stage("read"):
                    file.write(video.read_bytes())
                    file.flush()
                clip = self._read(path, file.name, choose)
        else:
            clip = self._read(path, path, choose)
        if self.on_read:
            self.on_read(path, time.perf_counter() - began)
        return clip

    def _read(self, path: str, file: str, choose: Callable[[int], Sequence[int]]) -> "Tensor":
        """Read the clip from the local `file`. `path` is the video's name, which may be a URL."""
        import torch

        try:
            with stage("open"):
                reader = self._open(path, file)
            try:
                frames, order = np.unique(choose(len(reader)), return_inverse=True)
                with stage("decode"):
                    clip = torch.as_tensor(reader.read(frames.tolist()))
            finally:
                with stage("open"):
                    self._put_back(path, reader)
        except DataError:
            raise
        except Exception as error:
            raise DataError(_why_unreadable(path, file, self.decoder, error)) from error
        if self._size and self._resize != "decoder":
            with stage("resize"):
                clip = _resize_clip(clip, self._size, as_float=self._resize == "after_float")
        return clip if np.array_equal(order, range(len(clip))) else clip[order]

    @property
    def _readers(self) -> OrderedDict[str, Reader]:
        key = os.getpid(), self._identity
        return (_open_readers.get(key) or _open_readers.setdefault(key, _OpenReaders())).by_path

    def _open(self, path: str, file: str) -> Reader:
        if path in self._readers:
            return self._readers.pop(path)
        if is_truncated(file):  # some decoders would just see a shorter video
            raise DataError(f"{path} is truncated: it ends before its header says. Fetch it again")
        size = self._size if self._resize == "decoder" else None
        reader: Reader = self._reader_class(file, size, self._threads)
        return reader

    def _put_back(self, path: str, reader: Reader) -> None:
        self._readers[path] = reader
        while len(self._readers) > self._cache:
            self._readers.popitem(last=False)[1].close()


def _resize_clip(clip: "Tensor", size: Size, as_float: bool) -> "Tensor":
    from torch.nn.functional import interpolate

    planes = clip.permute(0, 3, 1, 2)
    if as_float:
        planes = interpolate(planes.float(), size, mode="bilinear").round_().byte()
    else:
        planes = interpolate(planes, size, mode="bilinear", antialias=True)
    return planes.permute(0, 2, 3, 1)


def _why_unreadable(path: str, file: str, decoder: str, error: Exception) -> str:
    from dlprof.video.facts import video_facts

    if isinstance(error, FileNotFoundError | PermissionError):
        return f"Cannot open {path}: {error.strerror}"
    detail = first_line(error)[:200]
    facts = video_facts(file)
    if facts is None:
        return f"{path} is damaged, or is not a video ({decoder}: {detail}). Repair or remove it"
    other = "re-encode it" if decoder == "pyav" else "try dataset.decoder=pyav"
    return (
        f"{decoder} cannot decode {path} ({detail}). It is damaged, or its codec, "
        f"{facts.codec}, is not supported; {other}"
    )
