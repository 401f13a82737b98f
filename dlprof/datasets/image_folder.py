"""`dataset=image_folder`: the images below a folder, labelled by their top-level sub-folder."""

import pickle
from collections import Counter
from pathlib import Path
from typing import Any, Literal

from PIL import Image

from dlprof.config.options import Config, PathText, Positive, Resolution, Target
from dlprof.datasets.files import labelled_files, require_files, root_folder, skipped_format_notes
from dlprof.datasets.images import SUFFIXES, read_image
from dlprof.datasets.sample_data import generate_once, synthetic_photo
from dlprof.storage.locations import Location

SAMPLE_IMAGES = 512
SAMPLE_SIZES = ((500, 375), (500, 333), (375, 500), (500, 375))
# An epoch of sample data lists each file this often, to outlast many workers' warm-up.
SAMPLE_PASSES = 16


class ImageFolder:
    """A dataset of `(image, class number)` pairs. `copies` repeats the file list in memory."""

    def __init__(
        self,
        root: PathText | None,
        resolution: Resolution,
        transforms: list[Target],
        pipeline: Literal["standard", "fast"] = "standard",
        copies: Positive = 1,
    ) -> None:
        self.dlprof_sample_data = root is None
        self.root = self.prepare({"root": root})
        others: Counter[str] = Counter()
        self.classes, samples = labelled_files(self.root, SUFFIXES, others)
        self.dlprof_notes = skipped_format_notes(others, "image")
        samples *= SAMPLE_PASSES if root is None else 1
        # Copy through pickle: deepcopy would share the path strings, which take the memory.
        self.samples = samples + [
            sample for _ in range(copies - 1) for sample in pickle.loads(pickle.dumps(samples))
        ]
        self.transforms = transforms
        self._is_fast = pipeline == "fast"
        if self._is_fast:
            from dlprof.datasets.fast_images import NormaliseOnDevice

            self.dlprof_on_device, self.transforms = (
                NormaliseOnDevice.of(transforms),
                transforms[:-2],
            )
        if resolution == "native":
            self.dlprof_collate = collate_unstacked

    @staticmethod
    def check(options: Config) -> None:
        if options["root"] is not None:
            require_files(
                options["root"], SUFFIXES, "images", "a folder per class or a flat folder"
            )

    @staticmethod
    def prepare(options: Config) -> Location:
        return (
            root_folder(options["root"])
            if options["root"]
            else generate_once("images-1", _generate)
        )

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        if self._is_fast:
            from dlprof.datasets.fast_images import read_reduced

            return read_reduced(self._load, index), self.samples[index][1]
        return self._load(index), self.samples[index][1]

    def _load(self, index: int) -> Any:
        image = read_image(self.samples[index][0])
        for transform in self.transforms:
            image = transform(image)
        return image

    def __repr__(self) -> str:
        return f"ImageFolder({str(self.root)!r}, {len(self):,} images, {len(self.classes)} classes)"


def collate_unstacked(samples: list[tuple[Any, int]]) -> tuple[list[Any], Any]:
    """Collate the images into a list, since images of different sizes cannot be stacked."""
    import torch

    images, labels = zip(*samples, strict=True)
    return list(images), torch.tensor(labels)


def _generate(folder: Path) -> None:
    for number in range(SAMPLE_IMAGES):
        file = folder / f"class_{number % 8}" / f"{number:04}.jpg"
        file.parent.mkdir(exist_ok=True)
        width, height = SAMPLE_SIZES[number // 8 % len(SAMPLE_SIZES)]
        Image.fromarray(synthetic_photo(width, height, seed=number)).save(file, quality=92)
