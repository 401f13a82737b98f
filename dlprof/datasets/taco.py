"""Reads the index and calibration of the TACO multi-camera layout."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dlprof import units
from dlprof.errors import ConfigError, DataError
from dlprof.storage.locations import Location, candidate_paths, is_url, read_json, read_table
from dlprof.storage.remote import RemotePath

INDEX = "taco_info.csv"
COLUMNS = (
    "sequence_id",
    "camera_ids",
    "marker_removed_dir",
    "alloc_camera_params_path",
    "n_frames",
)
BLANKS = ("", "nan", "na", "n/a", "#n/a", "null", "none", "-")
FRAMES_PER_MASK = 5
MAX_NAMES_SHOWN = 3  # how many skipped items a note names


@dataclass(frozen=True)
class Sequence:
    """One recording in the index: its cameras, its length and where its files are."""

    name: str
    cameras: tuple[str, ...]
    frames: int
    videos: Location
    calibration: Location
    masks: Location | None

    def video(self, camera: str) -> str:
        return str(self.videos / f"{camera}.mp4")

    def mask(self, camera: str) -> str:
        return str((self.masks or self.videos) / f"{camera}_masks.npy")


@dataclass(frozen=True)
class Camera:
    intrinsics: NDArray[np.float32]  # for an image one unit wide and one unit high
    extrinsics: NDArray[np.float32]  # 4x4, world to camera


class Omissions:
    """Collects what was skipped, grouped by reason, for the run's notes."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], list[str]] = defaultdict(list)

    def add(self, noun: str, reason: str, name: object) -> None:
        self._names[noun, reason].append(str(name))

    def sentences(self) -> list[str]:
        return [
            f"Skipped {units.count(len(names), noun)} {reason}: "
            + "; ".join(
                names if len(names) <= MAX_NAMES_SHOWN else [*names[:MAX_NAMES_SHOWN], "..."]
            )
            for (noun, reason), names in self._names.items()
        ]


def find_index(root: Location, index: str | None) -> Location:
    if index:
        found = [place for place in candidate_paths(root, index) if place.is_file()][:1]
    else:
        tables = [p for p in root.iterdir() if p.suffix.lower() == ".csv" and p.name[0] not in ".~"]
        found = [root / INDEX] if root / INDEX in tables else tables
    if len(found) != 1:
        what = f"{index} does not exist" if index else f"{root} has no {INDEX}"
        raise ConfigError(f"index: {what}; name the CSV file with dataset.index=FILE.")
    return found[0]


def read_sequences(
    root: Location, index: Location, with_masks: bool, omitted: Omissions
) -> Iterator[Sequence]:
    """Yield each usable row of the index, keeping only the cameras that have all their files."""
    for line, row in read_table(index, COLUMNS):
        name = row["sequence_id"]
        videos, calibration, masks = (
            _path(root, row.get(column, ""))
            for column in ("marker_removed_dir", "alloc_camera_params_path", "segmentation_dir")
        )
        if videos is None:
            omitted.add("row", "without video", name or f"line {line}")
        elif calibration is None or not calibration.is_file():
            omitted.add("sequence", "without calibration", calibration or videos)
        elif with_masks and masks is None:
            omitted.add("sequence", "without masks", videos)
        else:
            frames = _frame_count(row["n_frames"], f"{index}, line {line}")
            listed = tuple(dict.fromkeys(re.findall(r"[^;,|\s]+", row["camera_ids"])))
            sequence = Sequence(name, listed, frames, videos, calibration, masks)
            cameras = tuple(_complete_cameras(sequence, with_masks, omitted))
            yield Sequence(name, cameras, frames, videos, calibration, masks)


def _complete_cameras(sequence: Sequence, with_masks: bool, omitted: Omissions) -> Iterator[str]:
    calibrated = _calibration(sequence.calibration)
    # A spreadsheet drops the leading zeros of a cell that holds a single id.
    by_number = {camera.lstrip("0"): camera for camera in calibrated}
    for listed in sequence.cameras:
        camera = listed if listed in calibrated else by_number.get(listed.lstrip("0"), listed)
        if not _is_file(sequence.video(camera)):
            omitted.add("camera", "without a video file", sequence.video(camera))
        elif camera not in calibrated:
            omitted.add(
                "camera", "without a calibration entry", f"{camera} in {sequence.calibration}"
            )
        elif with_masks and not _is_file(sequence.mask(camera)):
            omitted.add("camera", "without a mask file", sequence.mask(camera))
        else:
            yield camera


def _is_file(file: str) -> bool:
    return RemotePath(file).is_file() if is_url(file) else os.path.isfile(file)


def read_cameras(path: Location, names: list[str]) -> list[Camera]:
    calibration = _calibration(path)
    return [parse_camera(calibration.get(name), f"camera {name} in {path}") for name in names]


def parse_camera(entry: Any, where: str) -> Camera:
    try:
        width, height = map(float, entry["imgSize"])
        intrinsics = np.array(entry["K"], float).reshape(3, 3) * [[1 / width], [1 / height], [1]]
        extrinsics = np.eye(4, dtype=np.float32)
        extrinsics[:3, :3], extrinsics[:3, 3] = np.reshape(entry["R"], (3, 3)), np.ravel(entry["T"])
        np.asarray_chkfinite([*intrinsics.flat, *extrinsics.flat])
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        raise DataError(
            f"The calibration of {where} needs K (9 numbers), R (9), T (3) and imgSize (2)"
        ) from None
    return Camera(intrinsics.astype(np.float32), extrinsics)


def _calibration(path: Location) -> dict[str, Any]:
    calibration = read_json(path)
    if not isinstance(calibration, dict):
        raise DataError(f"{path} must be a JSON object with an entry for each camera")
    return calibration


def _path(root: Location, cell: str) -> Location | None:
    return None if cell.lower() in BLANKS else root / cell.replace("\\", "/")


def _frame_count(cell: str, where: str) -> int:
    """Parse 198, 198.0 or 198,00 as 198, and 1,198 as 1198. Refuse the ambiguous 198.000."""
    if match := re.fullmatch(r"\+?(\d+)([.,]0{1,2})?", cell):
        return int(match[1])
    if re.fullmatch(r"[1-9]\d{0,2}[,.\s'](?!000)\d{3}", cell):
        return int(re.sub(r"\D", "", cell))
    raise DataError(f"{where}: n_frames is {cell!r}. Write it as a plain whole number, such as 198")
