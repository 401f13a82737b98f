"""Training on JPEGs that are fetched one by one, from `s3://BUCKET` or from a folder."""

import argparse
import functools
import io
import time
from pathlib import Path

import boto3
import obstore
import torch
from PIL import Image
from torchvision import transforms

parser = argparse.ArgumentParser()
parser.add_argument("data")
parser.add_argument("--samples", type=int, default=2048)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--library", choices=["boto3", "obstore"], default="boto3")
parser.add_argument("--crop", type=int, default=224)
args = parser.parse_args()
bucket = args.data.removeprefix("s3://")


@functools.cache
def client():
    if args.library == "boto3":
        return boto3.client("s3")
    return obstore.store.S3Store(bucket, client_options={"allow_http": True})


def fetch(key):
    if bucket == args.data:
        return Path(args.data, key).read_bytes()
    if args.library == "boto3":
        return client().get_object(Bucket=bucket, Key=key)["Body"].read()
    return obstore.get(client(), key).bytes()


class Photos(torch.utils.data.Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return args.samples

    def __getitem__(self, index):
        image = Image.open(io.BytesIO(fetch(f"{index % 8}/{index}.jpg"))).convert("RGB")
        return self.transform(image), index % 8


steps = [
    transforms.RandomResizedCrop(args.crop),
    transforms.RandomHorizontalFlip(),
    transforms.ToTensor(),
    transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
]
loader = torch.utils.data.DataLoader(Photos(transforms.Compose(steps)), 32, True, num_workers=2)
for _ in range(args.epochs):
    began = time.perf_counter()
    for _images, _labels in loader:
        time.sleep(0.005)
    print("epoch_s", time.perf_counter() - began, flush=True)
