"""Healthy pipelines on real libraries: a profiler should find nothing wrong with any of them."""

import functools
import io
import itertools
import os

import numpy as np
import torch
from base import Pipeline, generated
from torch.utils.data import ConcatDataset, DataLoader, WeightedRandomSampler

os.environ.setdefault("HF_HUB_OFFLINE", "1")
WORDS = [f"word{i}" for i in range(5000)]


def picture(rng, width, height):
    from PIL import Image

    coarse = rng.integers(0, 256, (height // 16, width // 16, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def write_jpegs(folder, sizes):
    rng = np.random.default_rng(0)
    for i in range(600):
        path = folder / f"class{i % 10}" / f"{i}.jpg"
        path.parent.mkdir(exist_ok=True)
        picture(rng, *sizes[rng.integers(len(sizes))]).save(path)


def write_reviews(folder):
    import pandas as pd

    rng, words = np.random.default_rng(0), np.array(WORDS)
    for shard in range(8):
        texts = [" ".join(rng.choice(words, n)) for n in rng.integers(40, 200, 4000)]
        table = pd.DataFrame({"text": texts, "label": rng.integers(0, 5, len(texts))})
        table.to_parquet(folder / f"{shard}.parquet", row_group_size=500)


def reviews(streaming):
    from datasets import Dataset, IterableDataset

    folder = generated("healthy-reviews", write_reviews)
    files = sorted(map(str, folder.glob("*.parquet")))
    kind = IterableDataset if streaming else Dataset
    return kind.from_parquet(files, cache_dir=str(folder / "cache"))


def fast_tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the workers are the parallelism
    vocabulary = {word: i for i, word in enumerate(["[PAD]", "[UNK]", *WORDS])}
    core = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]", model_max_length=256)


def tokenize(tokenizer, rows):
    return {**tokenizer(rows["text"], truncation=True), "label": rows["label"]}


def imagenet_transform():
    from torchvision import transforms

    return transforms.Compose(
        [
            transforms.RandomResizedCrop(224),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )


class ImageNetFolder(Pipeline):
    """torchvision's ImageFolder with the usual ImageNet transforms and the default collate."""

    step_s = 0.14

    def loader(self):
        from torchvision.datasets import ImageFolder

        folder = generated("healthy-imagenet", lambda f: write_jpegs(f, [(500, 375)]))
        images = ConcatDataset([ImageFolder(folder, imagenet_transform())] * 20)
        return DataLoader(images, batch_size=16, shuffle=True, num_workers=2)


class TimmMixedSizes(Pipeline):
    """timm's training transform, with RandAugment and erasing, on JPEGs of mixed sizes."""

    step_s = 0.15

    def loader(self):
        from timm.data import ImageDataset, create_transform

        sizes = [(256, 256), (320, 240), (375, 500), (640, 480), (800, 600), (1024, 768)]
        folder = generated("healthy-mixed-sizes", lambda f: write_jpegs(f, sizes))
        transform = create_transform(
            224, is_training=True, auto_augment="rand-m9-mstd0.5-inc1", re_prob=0.25
        )
        images = ImageDataset(str(folder), transform=transform)
        return DataLoader(ConcatDataset([images] * 10), batch_size=12, shuffle=True, num_workers=2)


class TokenizedTable(Pipeline):
    """A Hugging Face table, tokenized a batch at a time by a fast tokenizer and then padded."""

    step_s = 0.06

    def loader(self):
        from transformers import DataCollatorWithPadding

        tokenizer = fast_tokenizer()
        table = reviews(streaming=False).with_transform(functools.partial(tokenize, tokenizer))
        collate = DataCollatorWithPadding(tokenizer)
        return DataLoader(table, batch_size=64, shuffle=True, num_workers=2, collate_fn=collate)


class ShuffledStream(Pipeline):
    """A shuffled Hugging Face stream, with set_epoch and persistent workers."""

    step_s = 0.06

    def loader(self):
        from transformers import DataCollatorWithPadding

        tokenizer = fast_tokenizer()
        stream = reviews(streaming=True).shuffle(seed=0, buffer_size=1000)
        encode = functools.partial(tokenize, tokenizer)
        self.stream = stream.map(encode, batched=True, batch_size=64, remove_columns="text")
        return DataLoader(
            self.stream,
            batch_size=64,
            num_workers=2,
            persistent_workers=True,
            collate_fn=DataCollatorWithPadding(tokenizer),
        )

    def batches(self, loader):
        for epoch in itertools.count():
            self.stream.set_epoch(epoch)
            yield from loader


class TarShards(Pipeline):
    """webdataset shards, shuffled by shard and by a buffer of samples that are not yet decoded."""

    step_s = 0.14

    @staticmethod
    def write(folder):
        import webdataset as wds

        rng = np.random.default_rng(0)
        with wds.ShardWriter(str(folder / "%02d.tar"), maxcount=300, verbose=0) as shards:
            for i in range(4800):
                jpeg = io.BytesIO()
                picture(rng, 256, 256).save(jpeg, "JPEG")
                shards.write({"__key__": f"{i:05}", "jpg": jpeg.getvalue(), "cls": i % 10})

    def loader(self):
        import webdataset as wds

        shards = sorted(map(str, generated("healthy-shards", self.write).glob("*.tar")))
        samples = wds.WebDataset(shards, shardshuffle=len(shards)).shuffle(500)
        pairs = samples.decode("pil").to_tuple("jpg", "cls").map_tuple(imagenet_transform(), int)
        return DataLoader(pairs, batch_size=16, num_workers=2, persistent_workers=True)


class VolumeCrops(Pipeline):
    """MONAI's dictionary transforms, which take random crops of volumes and of their masks."""

    step_s = 0.12

    @staticmethod
    def write(folder):
        rng = np.random.default_rng(0)
        for i in range(32):
            mask = np.zeros((96, 96, 96), np.uint8)
            mask[tuple(slice(low, low + 24) for low in rng.integers(8, 64, 3))] = 1
            scan = rng.normal(100, 40, mask.shape) + 120.0 * mask
            np.save(folder / f"image{i}.npy", scan.astype(np.int16))
            np.save(folder / f"label{i}.npy", mask)

    def loader(self):
        from monai import data, transforms

        folder, keys = generated("healthy-volumes", self.write), ["image", "label"]
        cases = [{key: str(folder / f"{key}{i}.npy") for key in keys} for i in range(32)]
        transform = transforms.Compose(
            [
                transforms.LoadImaged(keys),
                transforms.EnsureChannelFirstd(keys, channel_dim="no_channel"),
                transforms.ScaleIntensityRanged("image", -100, 400, 0.0, 1.0, clip=True),
                transforms.RandSpatialCropSamplesd(keys, (48, 48, 48), num_samples=2),
                transforms.RandFlipd(keys, prob=0.5, spatial_axis=0),
                transforms.RandShiftIntensityd("image", offsets=0.1, prob=0.5),
            ]
        )
        volumes = data.Dataset(cases * 50, transform)
        return data.DataLoader(volumes, batch_size=2, shuffle=True, num_workers=2)


class LazyHdf5(Pipeline):
    """An HDF5 file with one compressed chunk a sample, which each worker opens on first use."""

    step_s = 0.06
    rows = 4000
    file = None

    def write(self, folder):
        import h5py

        rng = np.random.default_rng(0)
        tiles = rng.integers(0, 1024, (self.rows, 3, 64, 64), dtype=np.uint16)
        with h5py.File(folder / "tiles.h5", "w") as file:
            file.create_dataset("tiles", data=tiles, chunks=(1, 3, 64, 64), compression="lzf")
            file["labels"] = rng.integers(0, 10, self.rows)

    def loader(self):
        self.path = generated("healthy-hdf5", self.write) / "tiles.h5"
        return DataLoader(ConcatDataset([self] * 20), batch_size=64, shuffle=True, num_workers=2)

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        if self.file is None:
            import h5py

            self.file = h5py.File(self.path, "r")
            self.tiles, self.labels = self.file["tiles"], self.file["labels"]
        return self.tiles[index].astype(np.float32) / 1023, self.labels[index]


class Spectrograms(Pipeline):
    """FLAC clips read by soundfile, resampled to 16 kHz by scipy and made into spectrograms."""

    step_s = 0.12

    @staticmethod
    def write(folder):
        import soundfile

        rng, seconds = np.random.default_rng(0), np.arange(2 * 44100) / 44100
        for i in range(400):
            tone = 0.3 * np.sin(2 * np.pi * rng.uniform(100, 4000) * seconds)
            soundfile.write(folder / f"{i}.flac", tone + rng.normal(0, 0.02, tone.shape), 44100)

    def loader(self):
        import soundfile
        from scipy.signal import resample_poly

        self.read, self.resample = soundfile.read, resample_poly
        self.paths = sorted(generated("healthy-audio", self.write).glob("*.flac"))
        self.window = torch.hann_window(400)
        return DataLoader(ConcatDataset([self] * 30), batch_size=8, shuffle=True, num_workers=2)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        wave, rate = self.read(self.paths[index], dtype="float32")
        wave = torch.from_numpy(self.resample(wave, 16000, rate))
        spectrum = torch.stft(wave, 400, 160, window=self.window, return_complex=True)
        return spectrum.abs().log1p(), index % 10


class WeightedTable(Pipeline):
    """A Parquet table read by pandas, its classes balanced by a sampler, without workers."""

    step_s = 0.05  # nothing overlaps here, so waiting under 5% takes over 20 times a batch's cost

    @staticmethod
    def write(folder):
        import pandas as pd

        rng = np.random.default_rng(0)
        table = pd.DataFrame(rng.normal(size=(100_000, 32))).add_prefix("feature")
        table["label"] = rng.choice(3, len(table), p=[0.6, 0.3, 0.1])
        table.to_parquet(folder / "table.parquet", engine="pyarrow")

    def loader(self):
        import pandas as pd

        table = pd.read_parquet(generated("healthy-table", self.write) / "table.parquet")
        labels = table.pop("label")
        self.features = torch.tensor(table.to_numpy(np.float32)).contiguous()
        self.labels = labels.to_numpy()
        weights = 1 / labels.map(labels.value_counts())
        sampler = WeightedRandomSampler(weights.tolist(), num_samples=len(self))
        return DataLoader(self, batch_size=64, sampler=sampler, num_workers=0)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.features[index], self.labels[index]


class VideoClips(Pipeline):
    """Random clips that PyAV seeks to and decodes, with frame times in a bounded lru_cache."""

    step_s = 0.06
    clip_frames = 8

    @staticmethod
    def write(folder):
        import av

        rng = np.random.default_rng(0)
        for i in range(48):
            scene = np.asarray(picture(rng, 512, 192))
            with av.open(folder / f"{i}.mp4", "w") as video:
                stream = video.add_stream("mpeg4", rate=25, width=256, height=192, gop_size=8)
                for left in range(0, 256, 4):
                    frame = av.VideoFrame.from_ndarray(scene[:, left : left + 256].copy())
                    video.mux(stream.encode(frame))
                video.mux(stream.encode())

    @staticmethod
    @functools.lru_cache(maxsize=64)
    def frame_times(path):
        import av

        with av.open(path) as video:
            return tuple(sorted(p.pts for p in video.demux(video=0) if p.pts is not None))

    def loader(self):
        import av

        self.open = av.open
        self.paths = sorted(generated("healthy-videos", self.write).glob("*.mp4"))
        return DataLoader(ConcatDataset([self] * 50), batch_size=4, shuffle=True, num_workers=2)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        times = self.frame_times(self.paths[index])
        start = times[torch.randint(len(times) - self.clip_frames + 1, ()).item()]
        with self.open(self.paths[index]) as video:
            stream = video.streams.video[0]
            stream.thread_count = 1  # the workers are the parallelism
            video.seek(start, stream=stream)
            frames = (frame for frame in video.decode(stream) if frame.pts >= start)
            clip = [
                frame.to_ndarray(format="rgb24", width=128, height=96, threads=1)
                for frame in itertools.islice(frames, self.clip_frames)
            ]
        return torch.from_numpy(np.stack(clip)), index % 10
