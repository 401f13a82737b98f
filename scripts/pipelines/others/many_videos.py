"""Reads 10,000 clips from 1,000 files with the video fixes. Prints a worker's USS at each 1,000."""

import multiprocessing
import os
import random
import shutil
import sys
import time
from pathlib import Path

os.environ["SPACING"] = "30"

import psutil
import torch

from dlprof.datasets.sample_videos import synthetic_frames, write_video
from dlprof.fixes import parse_fixes
from dlprof.fixes.fixed_loader import make_fixed_loader

import with_clips

FILES, CLIPS, LENGTH, BATCH = 1000, 10_000, 30, 10
CALLS = ["decord", "torchcodec", "av > to_ndarray > stack"]


class Clips(torch.utils.data.Dataset):
    def __init__(self, root):
        self.root, self.read = root, getattr(with_clips, f"with_{with_clips.DECODER}")

    def __len__(self):
        return CLIPS

    def __getitem__(self, _):
        path = f"{self.root}/{random.randrange(FILES)}.mp4"
        return self.read(path, random.randrange(LENGTH - with_clips.FRAMES))


if __name__ == "__main__":
    __import__(with_clips.DECODER)
    root = Path(sys.argv[1])
    write_video(root / "0.mp4", synthetic_frames(128, 96, LENGTH, seed=0), LENGTH)
    for number in range(1, FILES):
        shutil.copy(root / "0.mp4", root / f"{number}.mp4")
    time.sleep(2)  # a file that is newer is not cached
    fixes = parse_fixes([{"video_readers": {"calls": CALLS}}, {"frame_cache": {"calls": CALLS}}])
    loader = torch.utils.data.DataLoader(Clips(root), BATCH, num_workers=2)
    for number, _ in enumerate(make_fixed_loader(loader, fixes), 5):
        if number % (1000 // BATCH) == 0:
            workers = [psutil.Process(each.pid) for each in multiprocessing.active_children()]
            print(max(each.memory_full_info().uss for each in workers))
