"""`dataset=multicam`: snippets of synchronised video from several cameras, in the TACO layout."""

import io
import itertools
from bisect import bisect_right
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dlprof.config import targets
from dlprof.config.options import (
    Callback,
    Config,
    Count,
    PathText,
    Positive,
    Resolution,
    parse_resolution,
)
from dlprof.datasets import taco
from dlprof.datasets.files import root_folder
from dlprof.datasets.randomness import Seeded
from dlprof.datasets.sample_data import generate_once
from dlprof.errors import ConfigError, DataError
from dlprof.instrument.core.stages import stage
from dlprof.storage.locations import Location, is_url, read_table
from dlprof.storage.remote import RemotePath, cached_listing
from dlprof.video.source import Decoder, ResizeMode, VideoSource, require_decoder

# An index may be out by a frame or two; a video that lacks more has been cut off.
MISSING_FRAMES_ALLOWED = 2


def random_views(
    cameras: list[str], context: int, target: int, generator: np.random.Generator
) -> tuple[list[str], list[str]]:
    """Choose distinct context and target cameras at random. This is the default view sampler."""
    chosen = generator.choice(cameras, context + target, replace=False).tolist()
    return chosen[:context], chosen[context:]


class Multicam(Seeded):
    """A dataset of snippets: the same consecutive frames from context and target cameras."""

    def __init__(
        self,
        root: PathText | None,
        resolution: Resolution,
        index: PathText | None = None,
        past_frames: Positive = 3,
        future_frames: Count = 1,
        stride: Positive = 4,
        context_views: Positive = 4,
        target_views: Positive = 2,
        view_sampler: Callback = None,
        masks: bool = False,
        decoder: Decoder = "auto",
        decoder_threads: Count = 1,
        resize: ResizeMode = "after",
        reader_cache: Count = 0,
        seed: Count = 0,
    ) -> None:
        super().__init__(seed)
        self.dlprof_sample_data = root is None
        self.root = self.prepare({"root": root})
        self._size = parse_resolution(resolution)
        self._span, self._stride, self._masks = past_frames + future_frames, stride, masks
        self._views = context_views, target_views
        self._sample_views: Any = (
            view_sampler
            if callable(view_sampler)
            else targets.function(view_sampler) or random_views
        )
        self.dlprof_videos = VideoSource(decoder, decoder_threads, resize, self._size, reader_cache)
        omitted = taco.Omissions()
        listed = taco.read_sequences(self.root, taco.find_index(self.root, index), masks, omitted)
        with cached_listing(self.root):
            self.sequences = list(self._usable(listed, omitted))
        self.dlprof_notes = omitted.sentences()
        if not self.sequences:
            raise ConfigError(
                " ".join([f"dataset.root: no usable sequence in {self.root}.", *self.dlprof_notes])
            )
        snippets = ((s.frames - self._span) // stride + 1 for s in self.sequences)
        self._starts = list(itertools.accumulate(snippets, initial=0))
        if self._size is None:
            self.dlprof_collate = list  # cameras of their own sizes cannot be stacked

    @staticmethod
    def check(options: Config) -> None:
        require_decoder(options["decoder"])
        if options["root"] is not None:
            try:
                read_table(
                    taco.find_index(root_folder(options["root"]), options["index"]), taco.COLUMNS
                )
            except DataError as error:
                raise ConfigError(f"index: {error}.") from None

    @staticmethod
    def prepare(options: Config) -> Location:
        if options["root"]:
            return root_folder(options["root"])
        from dlprof.datasets.sample_videos import generate_multicam

        return generate_once("multicam-1", generate_multicam)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> dict[str, Any]:
        import torch

        sequence, frames = self._snippet(index)
        context, target = self._sample_views(
            list(sequence.cameras), *self._views, self.generator(index)
        )
        sample = {"sequence_id": sequence.name, "frames": torch.tensor(frames)}
        with stage("calibration"):
            names = [*context, *target]
            cameras = dict(zip(names, taco.read_cameras(sequence.calibration, names), strict=True))
        for role, names in (("context", context), ("target", target)):
            clips = [self._clip(sequence, name, frames) for name in names]
            sizes = [tuple(clip.shape[1:3]) for clip in clips]
            with stage("calibration"):
                scales = np.array([[[w], [h], [1]] for h, w in sizes], np.float32)
                sample[f"{role}_intrinsics"] = torch.from_numpy(
                    scales * [cameras[n].intrinsics for n in names]
                )
                sample[f"{role}_extrinsics"] = torch.from_numpy(
                    np.stack([cameras[n].extrinsics for n in names])
                )
            sample[f"{role}_cameras"], sample[f"{role}_rgb"] = list(names), self._stacked(clips)
            if self._masks and role == "context":
                with stage("masks"):
                    masks = [
                        _read_masks(sequence.mask(n), frames, size)
                        for n, size in zip(names, sizes, strict=True)
                    ]
                    sample["context_masks"] = self._stacked(list(map(torch.from_numpy, masks)))
        return sample

    def __repr__(self) -> str:
        return (
            f"Multicam({str(self.root)!r}, {len(self.sequences):,} sequences, {len(self):,} "
            f"snippets of {self._span} frames from {sum(self._views)} views, "
            f"{self.dlprof_videos.decoder})"
        )

    def dlprof_file(self, index: int) -> Path | str:
        videos = self._snippet(index)[0].videos
        return videos.url if isinstance(videos, RemotePath) else videos

    def dlprof_files(self) -> Iterator[str]:
        if isinstance(self.root, RemotePath):
            return
        for sequence in self.sequences:
            yield str(sequence.calibration)
            yield from map(sequence.video, sequence.cameras)
            yield from map(sequence.mask, sequence.cameras if self._masks else ())

    def _usable(
        self, sequences: Iterator[taco.Sequence], omitted: taco.Omissions
    ) -> Iterator[taco.Sequence]:
        # A user's own sampler may reuse cameras.
        views = sum(self._views) if self._sample_views is random_views else max(self._views)
        for sequence in sequences:
            if sequence.frames < self._span:
                omitted.add(
                    "sequence", f"shorter than a snippet of {self._span} frames", sequence.videos
                )
            elif len(sequence.cameras) < views:
                omitted.add("sequence", f"with fewer than {views} cameras", sequence.videos)
            else:
                yield sequence

    def _snippet(self, index: int) -> tuple[taco.Sequence, list[int]]:
        if not 0 <= index < len(self):
            raise IndexError(f"no snippet {index} among {len(self)}")
        nth = bisect_right(self._starts, index) - 1
        first = (index - self._starts[nth]) * self._stride
        return self.sequences[nth], list(range(first, first + self._span))

    def _clip(self, sequence: taco.Sequence, camera: str, frames: list[int]) -> Any:
        def choose(length: int) -> list[int]:
            if length <= max(frames[-1], sequence.frames - MISSING_FRAMES_ALLOWED - 1):
                raise DataError(
                    f"{sequence.video(camera)} has {length} frames, and the index says "
                    f"{sequence.frames}. Fetch it again, or correct n_frames"
                )
            return frames

        return self.dlprof_videos.read(sequence.video(camera), choose)

    def _stacked(self, views: list[Any]) -> Any:
        import torch

        return views if self._size is None else torch.stack(views)


def _read_masks(path: str, frames: list[int], size: tuple[int, ...]) -> Any:
    """Read only the masks that `frames` use, and scale them to `size` by nearest neighbour."""
    try:
        if is_url(path):
            masks = np.load(io.BytesIO(RemotePath(path).read_bytes()))
        else:
            masks = np.load(path, mmap_mode="r")
        count, *source = masks.shape[:3]
        rows, columns = (
            ((np.arange(new) + 0.5) * old / new).astype(int)
            for new, old in zip(size, source, strict=True)
        )
        chosen = [min(round(frame / taco.FRAMES_PER_MASK), count - 1) for frame in frames]
        scaled = {n: np.asarray(masks[n]).take(rows, 0).take(columns, 1) for n in set(chosen)}
    except (OSError, ValueError, IndexError, EOFError) as error:
        raise DataError(
            f"{path} is not an array of masks, by frame, height and width: {error}"
        ) from None
    return np.stack([scaled[n] for n in chosen])
