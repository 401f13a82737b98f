"""The fixes for video: readers that stay open, and a cache of frames that all clips share.

| File | Job |
|---|---|
| `readers.py`, `pyav.py` | stand in for the script's readers, which open only if they have to |
| `videos.py` | names a file, and keeps dlprof's own readers of it open |
| `stretches.py` | finds a video's keyframes, and whether the frames between them are sound |
| `clips.py`, `steps.py` | stand in for frames, and record the fixed operations on them |
| `forms.py` | finds the shape and layout that such an operation gives |
| `frames.py`, `compression.py` | decode, store and serve frames |
| `running.py` | gives them to a worker |
| `choosing.py` | finds what is worth keeping |
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

from dlprof.config.options import MOST_WORKERS, Count, Rule, whole_number
from dlprof.fixes.base import Candidate, Fix, FixContext, LoaderHooks, Refusal
from dlprof.fixes.calls import Names

ALL, USED = "all", "used"
Keeps = Annotated[str, Rule(f"{ALL} or {USED}", lambda v: v in (ALL, USED))]
Threads = Annotated[Any, whole_number(1, MOST_WORKERS)]
Quality = Annotated[int, whole_number(1, 100)]


@dataclass(frozen=True)
class VideoFix(Fix):
    warms_up = True
    repeats_draws = True
    defers_images = True
    depends_on: ClassVar[tuple[str, ...]] = ("dataset", "transforms")

    calls: Names  # each is a decoder, and the operations on its frames that may wait

    @classmethod
    def before_the_survey(cls) -> None:
        from dlprof.fixes.video import running

        running.hook_decoders(adopts=True)

    @classmethod
    def candidates(cls, context: FixContext) -> Iterator[Candidate]:
        from dlprof.fixes.video import choosing

        yield from (each for each in context.once(choosing.candidates) if type(each.fix) is cls)

    def refusal(self, loader: Any) -> str | None:
        from torch.utils.data import IterableDataset

        if isinstance(loader.dataset, IterableDataset):
            return "a stream cannot make a batch again, if its frames were not to be put off"
        return super().refusal(loader)

    def install(self, loader: Any, fixes: Sequence[Fix]) -> LoaderHooks | Refusal:
        from dlprof.fixes.video import running

        return running.install(self, fixes)


@dataclass(frozen=True)
class VideoReaders(VideoFix):
    """Keeps readers open, and converts only the frames that are used."""

    name = "video_readers"

    threads: Threads = None  # of each decoder. Without it, as the script has them


@dataclass(frozen=True)
class FrameCache(VideoFix):
    """Caches frames, after the fixed operations that follow their decoder."""

    name = "frame_cache"
    group = "frame cache"

    keeps: Keeps = ALL  # of the frames between two keyframes, once one of them is used
    skips: Count = 0  # so many frames after each keyframe, which are the quickest to decode

    def on_trial(self) -> Fix:
        """A trial repeats its draws, and would spend its time on frames that it never uses."""
        return replace(self, keeps=USED)


@dataclass(frozen=True)
class CompressedFrames(FrameCache):
    """Caches the frames of ordinary footage as JPEGs."""

    name = "compressed_frames"
    sameness = "close"
    depends_on = (*VideoFix.depends_on, "libraries", "samples")

    quality: Quality = 90
