"""`dataset=multiview`: sets of posed RGB-D views of a scene, at a size that the index chooses."""

import io
import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dlprof.config.options import Config, Count, PathText, Resolution, ViewRange, parse_resolution
from dlprof.datasets.files import find_files, require_files, root_folder
from dlprof.datasets.images import SUFFIXES, read_image
from dlprof.datasets.randomness import Seeded
from dlprof.datasets.sample_data import generate_once, synthetic_photo
from dlprof.errors import ConfigError, DataError
from dlprof.instrument.core.stages import stage
from dlprof.loaders.dynamic import describe_views
from dlprof.storage.locations import Location, is_url, read_json
from dlprof.storage.remote import cached_listing

CAMERAS = "cameras.json"
LAYOUT = f"a folder per scene, with {CAMERAS}, images/ and depth/"
METRES_PER_UNIT = 0.001  # of depth in a 16-bit PNG

SAMPLE_SCENES, SAMPLE_VIEWS, SAMPLE_PASSES = 4, 12, 32

Index = int | tuple[int, int | str, int]


class Multiview(Seeded):
    """A dataset indexed by `(sample, resolution, views)`, or by a number for the first resolution
    and the most views. A sample is a list of a dict per view, starting with the indexed image."""

    dlprof_describe_batch = staticmethod(describe_views)

    def __init__(
        self,
        root: PathText | None,
        resolution: Resolution | list[Resolution],
        views: ViewRange,
        seed: Count = 0,
    ) -> None:
        super().__init__(seed)
        self.dlprof_sample_data = root is None
        self.root = self.prepare({"root": root})
        self.dlprof_resolutions = resolution if isinstance(resolution, list) else [resolution]
        self.dlprof_views = views
        with cached_listing(self.root):
            ending_so = [type(self.root)(file) for file in find_files(self.root, (CAMERAS,))]
            scenes = [file.parent for file in ending_so if file.name.lower() == CAMERAS]
            self.sequences = [_Scene(scene, self.root) for scene in scenes]
        anchors = [(scene, n) for scene in self.sequences for n in range(len(scene.images))]
        self._anchors = anchors * (SAMPLE_PASSES if root is None else 1)

    @staticmethod
    def check(options: Config) -> None:
        if "native" in np.ravel(options["resolution"]).tolist() or not options["resolution"]:
            raise ConfigError(
                "resolution: views are stacked, so give sizes, such as [518,392x518]."
            )
        if options["root"] is not None:
            require_files(options["root"], (CAMERAS,), "scenes", LAYOUT)

    @staticmethod
    def prepare(options: Config) -> Location:
        return (
            root_folder(options["root"])
            if options["root"]
            else generate_once("multiview-1", _generate)
        )

    def __len__(self) -> int:
        return len(self._anchors)

    def __getitem__(self, index: Index) -> list[dict[str, Any]]:
        defaults = self.dlprof_resolutions[0], int(np.max(self.dlprof_views))
        sample, resolution, views = index if isinstance(index, tuple) else (index, *defaults)
        scene, anchor = self._anchors[sample]
        others = [n for n in range(len(scene.images)) if n != anchor] or [anchor]
        chosen = self.generator(sample).choice(others, views - 1, replace=len(others) < views - 1)
        size = parse_resolution(resolution)
        assert size is not None
        return [scene.view(n, *size) for n in (anchor, *chosen)]

    def __repr__(self) -> str:
        return (
            f"Multiview({str(self.root)!r}, {len(self.sequences):,} scenes, {len(self):,} samples)"
        )

    def dlprof_file(self, index: Index) -> str:
        scene, anchor = self._anchors[index[0] if isinstance(index, tuple) else index]
        return scene.images[anchor]

    def dlprof_files(self) -> list[str]:
        files = (file for scene in self.sequences for file in (*scene.images, *scene.depths))
        return [file for file in files if not is_url(file)]


class _Scene:
    def __init__(self, folder: Location, root: Location) -> None:
        above = root.parent if folder == root else root
        self.name = Path(str(folder)).relative_to(str(above)).as_posix()
        if not ((folder / "images").is_dir() and (folder / "depth").is_dir()):
            raise DataError(f"{folder} lacks images/ or depth/. Expected {LAYOUT}")
        self.images = list(find_files(folder / "images", SUFFIXES))
        depths = {Path(file).stem: file for file in find_files(folder / "depth", (".png", ".npy"))}
        cameras = read_json(folder / CAMERAS)
        self.depths, self._intrinsics, self._poses = [], [], []
        for name in (Path(image).stem for image in self.images):
            if name not in depths:
                raise DataError(f"{folder / 'depth' / name}.png (or .npy) is missing")
            try:
                self._intrinsics.append(
                    np.asarray_chkfinite(cameras[name]["K"], np.float32).reshape(3, 3)
                )
                self._poses.append(
                    np.asarray_chkfinite(cameras[name]["pose"], np.float32).reshape(4, 4)
                )
            except (KeyError, TypeError, ValueError):
                raise DataError(
                    f"{folder / CAMERAS} needs an entry {name!r} with K (9 values) and pose (16)"
                ) from None
            self.depths.append(depths[name])

    def view(self, number: int, height: int, width: int) -> dict[str, Any]:
        """Load one view, scaled and centre-cropped to fill height x width."""
        import torch

        image, depth = (
            read_image(self.images[number]),
            read_image(self.depths[number], _decode_depth),
        )
        with stage("resize"):
            scale = max(width / image.width, height / image.height)
            left = max(0, (image.width - width / scale) / 2)
            top = max(0, (image.height - height / scale) / 2)
            box = (left, top, image.width - left, image.height - top)
            depth_box: Any = tuple(
                np.multiply(box, [*np.divide(depth.size, image.size)] * 2).clip(
                    0, [*depth.size] * 2
                )
            )
            pixels = np.array(image.resize((width, height), Image.Resampling.BILINEAR, box))
            depths = np.array(depth.resize((width, height), Image.Resampling.NEAREST, depth_box))
            picture = torch.from_numpy(pixels).permute(2, 0, 1).contiguous() / 255
        with stage("points"):
            to_output = np.array(
                [[scale, 0, -left * scale], [0, scale, -top * scale], [0, 0, 1]], np.float32
            )
            intrinsics, pose = to_output @ self._intrinsics[number], self._poses[number]
            points = _world_points(depths, intrinsics, pose)
        arrays = {"depthmap": depths[..., None], "pts3d": points, "valid_mask": depths > 0}
        arrays |= {"camera_intrinsics": intrinsics, "camera_pose": pose.copy()}
        names = {"label": self.name, "instance": Path(self.images[number]).name}
        return {"img": picture} | {key: torch.from_numpy(a) for key, a in arrays.items()} | names


def _decode_depth(data: bytes) -> Image.Image:
    if data.startswith(b"\x93NUMPY"):
        depth = np.nan_to_num(np.load(io.BytesIO(data)).squeeze(), posinf=0, neginf=0)
    else:
        depth = np.asarray(Image.open(io.BytesIO(data)), np.float32) * METRES_PER_UNIT
    if depth.ndim != 2:
        raise ValueError("a depth map has one channel")
    return Image.fromarray(depth.astype(np.float32, copy=False))


def _world_points(
    depths: NDArray[Any], intrinsics: NDArray[Any], pose: NDArray[Any]
) -> NDArray[Any]:
    """Unproject a depth map one axis at a time: a matmul would start BLAS threads in workers."""
    rays = pose[:3, :3] @ np.linalg.inv(intrinsics)
    down, across = (np.arange(n, dtype=np.float32) + 0.5 for n in depths.shape)
    planes = [
        (x * across + (y * down + z)[:, None]) * depths + t
        for (x, y, z), t in zip(rays, pose[:3, 3], strict=True)
    ]
    return np.stack(planes, axis=-1)


def _generate(folder: Path) -> None:
    width, height = 640, 480
    slope = np.linspace(1500, 3000, height)[:, None]
    for scene in (folder / f"scene_{n}" for n in range(SAMPLE_SCENES)):
        cameras = {}
        for part in ("images", "depth"):
            (scene / part).mkdir(parents=True)
        for view in range(SAMPLE_VIEWS):
            pixels = synthetic_photo(width, height, seed=view)
            Image.fromarray(pixels).save(scene / "images" / f"{view:03}.jpg", quality=92)
            millimetres = (slope + pixels[..., 0] // 8) * (pixels[..., 1] > 40)
            Image.fromarray(millimetres.astype(np.uint16)).save(
                scene / "depth" / f"{view:03}.png", compress_level=1
            )
            pose = [1, 0, 0, view / 10, 0, 1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1]
            cameras[f"{view:03}"] = {
                "K": [500, 0, width / 2, 0, 500, height / 2, 0, 0, 1],
                "pose": pose,
            }
        (scene / CAMERAS).write_text(json.dumps(cameras))
