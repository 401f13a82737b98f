"""Generates sample data once, into the user's cache folder."""

import shutil
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from PIL import Image

from dlprof.errors import ConfigError
from dlprof.storage.folders import cache_folder

COMPLETE = ".complete"


def generate_once(name: str, generate: Callable[[Path], None]) -> Path:
    """Return the cache's folder `name`, which `generate` fills once. A concurrent run waits."""
    folder = cache_folder() / name
    if (folder / COMPLETE).exists():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not (folder / COMPLETE).exists():
                print(f"Generating sample data in {folder} (once).", file=sys.stderr, flush=True)
                shutil.rmtree(folder, ignore_errors=True)  # what a killed run left
                folder.mkdir()
                generate(folder)
                (folder / COMPLETE).touch()
    except OSError as error:
        raise ConfigError(
            f"Sample data cannot be written to {folder} ({error.strerror or error}); point "
            "DLPROF_CACHE at a folder with room, or use your own data with dataset.root=DIR."
        ) from None
    return folder


def synthetic_photo(width: int, height: int, seed: int) -> NDArray[np.uint8]:
    """Return noise at several scales, which compresses and decodes much like a photograph."""
    random = np.random.default_rng(seed)
    pixels = np.full((height, width, 3), 128, np.float32)
    for scale, strength, channels in ((120, 45, 3), (24, 22, 3), (5, 16, 1), (1, 7, 1)):
        shape = (height // scale + 2, width // scale + 2, channels)
        noise = random.integers(0, 256, shape, np.uint8)
        layer = Image.fromarray(noise.squeeze()).resize((width, height), Image.Resampling.BICUBIC)
        pixels += (np.atleast_3d(np.asarray(layer, np.float32)) - 128) * (strength / 64)
    return pixels.clip(0, 255).astype(np.uint8)
