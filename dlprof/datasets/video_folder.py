"""`dataset=video_folder`: a clip from each video in a folder."""

from collections import Counter
from typing import Any, Literal

import numpy as np

from dlprof.config.options import Config, Count, PathText, Positive, Resolution, parse_resolution
from dlprof.datasets.files import labelled_files, require_files, root_folder, skipped_format_notes
from dlprof.datasets.randomness import Seeded
from dlprof.datasets.sample_data import generate_once
from dlprof.errors import DataError
from dlprof.storage.locations import Location
from dlprof.video import SUFFIXES
from dlprof.video.source import Decoder, ResizeMode, VideoSource, require_decoder

SAMPLE_CLIPS_PER_VIDEO = 128


class VideoFolder(Seeded):
    """A dataset of `(clip, class number)` pairs. A clip is uint8 (frames, height, width, 3)."""

    def __init__(
        self,
        root: PathText | None,
        resolution: Resolution,
        frames: Positive = 8,
        sampling: Literal["consecutive", "strided", "uniform", "random"] = "consecutive",
        stride: Positive = 4,
        clips_per_video: Positive | None = None,
        decoder: Decoder = "auto",
        decoder_threads: Count = 1,
        resize: ResizeMode = "after",
        reader_cache: Count = 0,
        seed: Count = 0,
    ) -> None:
        super().__init__(seed)
        self.dlprof_sample_data = root is None
        self.root = self.prepare({"root": root})
        others: Counter[str] = Counter()
        self.classes, self.sequences = labelled_files(self.root, SUFFIXES, others)
        self.dlprof_notes = skipped_format_notes(others, "video")
        self._clips = clips_per_video or (1 if root else SAMPLE_CLIPS_PER_VIDEO)
        self._frames, self._sampling = frames, sampling
        self._step = stride if sampling == "strided" else 1
        size = parse_resolution(resolution)
        self.dlprof_videos = VideoSource(decoder, decoder_threads, resize, size, reader_cache)
        if size is None:
            self.dlprof_collate = list

    @staticmethod
    def check(options: Config) -> None:
        require_decoder(options["decoder"])
        if options["root"] is not None:
            require_files(options["root"], SUFFIXES, "videos", "a folder of video files")

    @staticmethod
    def prepare(options: Config) -> Location:
        if options["root"]:
            return root_folder(options["root"])
        from dlprof.datasets.sample_videos import generate_video_folder

        return generate_once("videos-1", generate_video_folder)

    def __len__(self) -> int:
        return len(self.sequences) * self._clips

    def __getitem__(self, index: int) -> tuple[Any, int]:
        path, label = self.sequences[index // self._clips]
        return self.dlprof_videos.read(path, lambda length: self._choose(index, length)), label

    def __repr__(self) -> str:
        return (
            f"VideoFolder({str(self.root)!r}, {len(self.sequences):,} videos, {self._frames} "
            f"{self._sampling} frames, {self.dlprof_videos.decoder})"
        )

    def dlprof_file(self, index: int) -> str:
        return self.sequences[index // self._clips][0]

    def _choose(self, index: int, length: int) -> Any:
        span = (self._frames - 1) * self._step + 1
        if length < span:
            raise DataError(
                f"{self.dlprof_file(index)} has {length} frames, and a clip spans {span}. Remove "
                "it, or lower dataset.frames or dataset.stride"
            )
        generator = self.generator(index)
        if self._sampling == "uniform":
            return np.linspace(0, length - 1, self._frames).round().astype(int)
        if self._sampling == "random":
            return np.sort(generator.choice(length, self._frames, replace=False))
        return generator.integers(length - span + 1) + np.arange(0, span, self._step)
