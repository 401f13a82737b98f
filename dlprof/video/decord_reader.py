"""`dataset.decoder=decord`: reads video frames with decord."""

from typing import Any

import decord
import torch  # noqa: F401 (it must be loaded before decord)

from dlprof.video.source import Size

# By default decord hides a bad frame by repeating the one before. 0 would mean "no limit".
NO_REPEATS = 1e-9


class DecordReader:
    """A `Reader` that uses decord, and corrects its frame numbers for hidden leading frames."""

    def __init__(self, path: str, size: Size | None, threads: int) -> None:
        height, width = size or (-1, -1)
        self._reader = decord.VideoReader(
            path, width=width, height=height, num_threads=threads, fault_tol=NO_REPEATS
        )
        # A clip that was cut without re-encoding begins with hidden frames. decord counts them,
        # yet numbers what it decodes as if it did not, until the next keyframe.
        starts = self._reader.get_frame_timestamp(range(len(self._reader)))[:, 0]
        self._hidden = int((starts < 0).sum())
        later_keyframes = (key for key in self._reader.get_key_indices() if key >= self._hidden)
        self._in_step_from = next(later_keyframes, len(self._reader)) - self._hidden

    def __len__(self) -> int:
        return len(self._reader) - self._hidden

    def read(self, frames: list[int]) -> Any:
        clip = self._reader.get_batch(
            [n + self._hidden * (n >= self._in_step_from) for n in frames]
        )
        self._reader.seek(0)  # or it would go on decoding, and keeping, the rest of the video
        return clip.asnumpy() if hasattr(clip, "asnumpy") else clip  # decord.bridge may be set

    def close(self) -> None:
        del self._reader
