"""A validation pipeline, epoch after epoch. `--port` runs it as it would be ported by hand."""

import argparse
import shutil
import tempfile
import time

import torch
from torchvision import datasets, transforms

parser = argparse.ArgumentParser()
parser.add_argument("data")
parser.add_argument("--samples", type=int, default=4000)
parser.add_argument("--batch-size", type=int, default=32)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--port", choices=["litdata", "monai", "monai_uint8"])
args = parser.parse_args()

normalize = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
centre = [transforms.Resize(256), transforms.CenterCrop(224)]
to_floats = [transforms.ToTensor(), normalize]
# Kept as bytes, and normalised as a batch: what a careful port would do.
as_bytes = args.port in ("litdata", "monai_uint8")
steps = transforms.Compose([*centre, *([transforms.PILToTensor()] if as_bytes else to_floats)])
folder = datasets.ImageFolder(args.data, steps)
folder.samples = folder.samples[: args.samples]


def sample(index):
    return folder[index]


def loader_in(scratch):
    if args.port == "litdata":
        import litdata

        litdata.optimize(
            sample, list(range(len(folder))), scratch, chunk_bytes="64MB", num_workers=2
        )
        stream = litdata.StreamingDataset(scratch)
        return litdata.StreamingDataLoader(stream, batch_size=args.batch_size, num_workers=2)
    dataset = folder
    if args.port:
        import monai

        loading = monai.transforms.Lambda(sample, track_meta=False)
        dataset = monai.data.PersistentDataset(list(range(len(folder))), loading, scratch)
    return torch.utils.data.DataLoader(dataset, args.batch_size, num_workers=2)


if __name__ == "__main__":
    scratch = tempfile.mkdtemp() if args.port else None
    began = time.perf_counter()
    loader = loader_in(scratch)
    for _ in range(args.epochs):
        for images, _labels in loader:
            if as_bytes:
                images.float().div_(255).sub_(torch.tensor(normalize.mean).view(3, 1, 1)).div_(
                    torch.tensor(normalize.std).view(3, 1, 1)
                )
        print("epoch_s", time.perf_counter() - began, flush=True)
        began = time.perf_counter()
    if scratch:
        shutil.rmtree(scratch)
