"""Random clips of 720p H.264, resized, as datasets read them with decord, torchcodec and PyAV.

DECODER names the library, and SPACING the distance between keyframes.
"""

import os
import random

import shared_loop

# isort: split
import numpy as np
import torch
from torch.nn.functional import interpolate

DECODER, SPACING = os.environ["DECODER"], int(os.environ["SPACING"])
VIDEOS, LENGTH, FRAMES, SIZE = 2, 500, 4, (376, 512)
CLIPS = VIDEOS * LENGTH // FRAMES  # so that an epoch uses each frame once, on average


def generate(root):
    import av

    for number in range(VIDEOS):
        scene = shared_loop.scene(1280 + 2 * LENGTH, 720 + LENGTH, number)
        with av.open(str(root / f"{number}.mp4"), "w") as file:
            options = {"preset": "veryfast", "g": str(SPACING), "sc_threshold": "0"}
            stream = file.add_stream("libx264", 30, options, width=1280, height=720)
            for t in range(LENGTH):
                view = scene[t : t + 720, 2 * t : 2 * t + 1280].copy()
                file.mux(stream.encode(av.VideoFrame.from_ndarray(view, format="rgb24")))
            file.mux(stream.encode())


def with_decord(path, start):
    import decord

    reader = decord.VideoReader(path, num_threads=1)
    frames = reader.get_batch(range(start, start + FRAMES)).asnumpy()
    return torch.from_numpy(frames).permute(0, 3, 1, 2)


def with_torchcodec(path, start):
    from torchcodec.decoders import VideoDecoder

    return VideoDecoder(path).get_frames_in_range(start, start + FRAMES).data


def with_av(path, start):
    import av

    with av.open(path) as container:
        stream, frames = container.streams.video[0], []
        stream.thread_count = 1
        first = int(start / stream.average_rate / stream.time_base)
        container.seek(first, stream=stream)
        for frame in container.decode(stream):
            if frame.pts >= first:
                frames.append(frame.to_ndarray(format="rgb24"))
            if len(frames) == FRAMES:
                break
    return torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)


class Clips(torch.utils.data.Dataset):
    def __init__(self, root, read):
        self.paths, self.read = sorted(map(str, root.glob("*.mp4"))), read

    def __len__(self):
        return CLIPS

    def __getitem__(self, index):
        clip = self.read(self.paths[index % VIDEOS], random.randrange(LENGTH - FRAMES + 1))
        return interpolate(clip.float(), SIZE, mode="bilinear").round().to(torch.uint8)


def build(root, workers):
    __import__(DECODER)  # as a script does at its top
    read = {"decord": with_decord, "torchcodec": with_torchcodec, "av": with_av}[DECODER]
    return torch.utils.data.DataLoader(Clips(root, read), 2, True, num_workers=workers)


def reference(_root, workers):
    """Reads nothing, and so shows the most that any fix could gain."""
    clip = torch.zeros(FRAMES, *SIZE, 3, dtype=torch.uint8).permute(0, 3, 1, 2)
    return torch.utils.data.DataLoader([clip] * CLIPS, 2, True, num_workers=workers)


if __name__ == "__main__":
    shared_loop.main(generate, build, reference, step_s=0.001)
