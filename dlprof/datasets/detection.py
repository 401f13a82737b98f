"""The default mapper of `dataset=coco`."""

from typing import Annotated, Any

import numpy as np
from PIL import Image

from dlprof.config.options import Positive, Resolution, Rule, parse_resolution
from dlprof.datasets.images import read_image
from dlprof.errors import DataError
from dlprof.instrument.core.stages import stage

EdgeRange = Annotated[
    Any,
    Rule(
        "a range of short edges such as [640,800]",
        lambda v: isinstance(v, list) and [*map(type, v)] == [int, int] and 0 < v[0] <= v[1],
    ),
]


class DetectionMapper:
    """Reads a record's image, resizes and flips it at random, and converts its annotations to
    what torchvision's detection models take."""

    def __init__(
        self, resolution: EdgeRange | Resolution, max_edge: Positive = 1333, flip: bool = True
    ) -> None:
        """`resolution` is the short edge (a number or a range), or an exact height x width."""
        self._resolution, self._max_edge, self._flip = resolution, max_edge, flip

    def __call__(self, record: dict[str, Any]) -> dict[str, Any]:
        import torch

        image = read_image(record["file_name"])
        if image.size != (record["width"], record["height"]):
            raise DataError(
                f"{record['file_name']} is {image.width} wide and {image.height} high, and its "
                f"annotations are for {record['width']} and {record['height']}. Correct them"
            )
        chance, is_flipped = torch.rand(1).item(), self._flip and torch.rand(1).item() < 0.5
        with stage("resize"):
            image = image.resize(
                self._size_for(image.width, image.height, chance), Image.Resampling.BILINEAR
            )
        with stage("flip"):
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if is_flipped else image
        with stage("to tensor"):
            pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()
        with stage("annotations"):
            scale = np.divide(image.size, (record["width"], record["height"]))

            def moved(points: Any) -> Any:
                points = np.reshape(points, (-1, 2)) * scale
                points = points * [-1, 1] + [image.width, 0] if is_flipped else points
                return points.astype(np.float32)

            objects = [each for each in record["annotations"] if not each["iscrowd"]]
            corners = moved(
                [[x, y, x + w, y + h] for x, y, w, h in (each["bbox"] for each in objects)]
            )
            corners = np.sort(corners.reshape(-1, 2, 2), axis=1).clip(0, np.float32(image.size))
            kept: Any = (corners[:, 1] > corners[:, 0]).all(axis=1)
            objects = [each for each, is_kept in zip(objects, kept, strict=True) if is_kept]
            outlines = (each["segmentation"] for each in objects)
            return {
                "image": pixels,
                "boxes": torch.from_numpy(corners[kept].reshape(-1, 4)),
                "labels": torch.tensor(
                    [each["category_id"] for each in objects], dtype=torch.int64
                ),
                "polygons": [list(map(moved, o)) if isinstance(o, list) else [] for o in outlines],
                "file_name": record["file_name"],
            }

    def _size_for(self, width: int, height: int, chance: float) -> tuple[int, int]:
        edges = self._resolution
        if isinstance(edges, str):
            return (parse_resolution(edges) or (height, width))[::-1]
        shortest, longest = edges if isinstance(edges, list) else (edges, edges)
        short_edge = shortest + int(chance * (longest - shortest + 1))
        scale = min(short_edge / min(width, height), self._max_edge / max(width, height))
        return max(1, round(width * scale)), max(1, round(height * scale))
