"""The rival: the ImageNet training pipeline, ported by hand to SPDL's threads and FFmpeg."""

import random
from pathlib import Path

import spdl.io
import torch
from PIL import Image
from spdl.pipeline import PipelineBuilder
from torchvision.transforms import RandomResizedCrop

from common import Clock, arguments

args = arguments(workers=2, batch_size=32)
torch.set_num_threads(1)
files = sorted(Path(args.data).rglob("*.jpg"))
mean, std = (
    torch.tensor(each).view(3, 1, 1) for each in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
)


def shuffled():
    while True:
        yield from random.sample(files, len(files))


def decode(file):
    with Image.open(file) as header:
        top, left, height, width = RandomResizedCrop.get_params(header, (0.08, 1), (3 / 4, 4 / 3))
    flip = "hflip," if random.random() < 0.5 else ""
    steps = f"crop={width}:{height}:{left}:{top},scale=224:224:flags=bilinear,{flip}format=rgb24"
    return spdl.io.decode_packets(spdl.io.demux_image(str(file)), filter_desc=steps)


def collate(frames):
    pixels = spdl.io.to_torch(spdl.io.convert_frames(frames)).permute(0, 3, 1, 2)
    return pixels.float().div_(255).sub_(mean).div_(std)


pipeline = (
    PipelineBuilder()
    .add_source(shuffled())
    .pipe(decode, concurrency=args.workers, output_order="input")
    .aggregate(args.batch_size)
    .pipe(collate)
    .add_sink(3)
    .build(num_threads=args.workers + 1)
)
clock = Clock(args)
with pipeline.auto_stop():
    for _images in pipeline:
        clock.step()
