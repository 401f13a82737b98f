"""Writes a folder of generated JPEGs, in four classes, for train.py to learn from."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

from dlprof.datasets.sample_data import synthetic_photo

TINTS = {"red": (40, 0, 0), "green": (0, 40, 0), "blue": (0, 0, 40), "grey": (0, 0, 0)}
SCENES = 16

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--count", type=int, default=2048)
args = parser.parse_args()

scenes = [synthetic_photo(500, 375, seed) for seed in range(SCENES)]
for number in range(args.count):
    name, tint = list(TINTS.items())[number % len(TINTS)]
    scene = np.roll(scenes[number // len(TINTS) % SCENES], number, axis=1)
    pixels = np.clip(scene + np.array(tint, np.int16), 0, 255).astype(np.uint8)
    (args.folder / name).mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(args.folder / name / f"{number:05}.jpg", quality=90)
print(f"Wrote {args.count} photos to {args.folder}")
