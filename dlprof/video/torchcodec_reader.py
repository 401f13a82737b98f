"""`dataset.decoder=torchcodec`: reads video frames with torchcodec."""

from typing import Any

from dlprof.errors import ConfigError
from dlprof.video.source import Size

try:
    from torchcodec.decoders import VideoDecoder
    from torchcodec.transforms import Resize
except (ImportError, RuntimeError, OSError) as error:
    raise ConfigError(
        "dataset.decoder: torchcodec is installed but does not load. It needs FFmpeg's shared "
        "libraries (apt install ffmpeg), and a version from 0.9 that matches torch's. Or use "
        "dataset.decoder=pyav."
    ) from error


class TorchcodecReader:
    """A `Reader` that uses torchcodec's VideoDecoder."""

    def __init__(self, path: str, size: Size | None, threads: int) -> None:
        self._decoder = VideoDecoder(
            path,
            dimension_order="NHWC",
            num_ffmpeg_threads=threads,
            transforms=[Resize(size)] if size else None,
        )

    def __len__(self) -> int:
        return len(self._decoder)

    def read(self, frames: list[int]) -> Any:
        return self._decoder.get_frames_at(frames).data

    def close(self) -> None:
        del self._decoder
