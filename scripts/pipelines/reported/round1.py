"""Ten faults from public bug reports: text, audio, volumes, tables and remote reads."""

import functools
import io
import json
import os
import random
import threading
import time
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import torch
from base import Pipeline, generated
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

RATE = 16_000


def write_reviews(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers

    rng = np.random.default_rng(0)
    words = sorted({"".join(w) for w in rng.choice(list("abcdefghiklmnoprstu"), (30_000, 6))})
    vocab = {word: i for i, word in enumerate(["[PAD]", "[UNK]", *words])}
    tokenizer = Tokenizer(models.WordLevel(vocab, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    lines = (" ".join(words[i] for i in row) for row in rng.integers(len(words), size=(20_000, 40)))
    (folder / "reviews.txt").write_text("\n".join(lines))


class Reviews(Pipeline):
    """huggingface/tokenizers#483: the whole vocabulary is exported again for each lookup."""

    step_s = 0.02

    def __init__(self, fixed=False):
        from tokenizers import Tokenizer

        super().__init__(fixed)
        folder = generated("round1-reviews", write_reviews)
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.lines = (folder / "reviews.txt").read_text().splitlines()
        if fixed:
            self.vocab = self.tokenizer.get_vocab()

    def pad(self, ids, length=64):
        if self.fixed:
            pad_id = self.vocab["[PAD]"]
        else:
            pad_id = self.tokenizer.get_vocab()["[PAD]"]  # the fault
        return ids[:length] + [pad_id] * (length - len(ids))

    def __len__(self):
        return len(self.lines)

    def __getitem__(self, index):
        ids = self.tokenizer.encode(self.lines[index]).ids
        return torch.tensor(self.pad(ids)), index % 2


def write_paragraphs(folder):
    rng = np.random.default_rng(1)
    letters = np.frombuffer(b"etaoinshrdlucmfwyp    ", np.uint8)
    with open(folder / "corpus.txt", "wb") as file:
        for _ in range(40):
            block = letters[rng.integers(len(letters), size=(10_000, 450), dtype=np.uint8)]
            block[:, -1] = ord("\n")
            file.write(block.tobytes())


class Paragraphs(Pipeline):
    """pytorch/pytorch#20433: forked workers gradually copy a long list of Python strings."""

    step_s = 0.03
    harm = "memory"

    def __init__(self, fixed=False):
        super().__init__(fixed)
        with open(generated("round1-paragraphs", write_paragraphs) / "corpus.txt", "rb") as file:
            if fixed:
                self.texts = np.fromiter((line.rstrip(b"\n") for line in file), "S450")
            else:
                self.texts = [line.rstrip(b"\n") for line in file]  # the fault

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, index):
        return np.frombuffer(self.texts[index], np.uint8, count=256).astype(np.int16)

    def loader(self):
        return DataLoader(self, batch_size=768, shuffle=True, num_workers=2)


def write_recordings(folder, count, shortest_s, longest_s):
    import soundfile

    rng = np.random.default_rng(2)
    for i in range(count):
        t = np.arange(int(rng.uniform(shortest_s, longest_s) * RATE), dtype=np.float32) / RATE
        wave = 0.3 * np.sin(rng.uniform(600, 4000) * t) + 0.01 * rng.random(len(t), np.float32)
        soundfile.write(folder / f"{i:04}.flac", wave, RATE)


def log_spectrogram(wave):
    spectrum = torch.stft(torch.from_numpy(wave), 400, 200, window=WINDOW, return_complex=True)
    return spectrum.abs().log1p()


WINDOW = torch.hann_window(400)


class Meetings(Pipeline):
    """pytorch/audio#1607: a whole recording is decoded in order to keep one short segment."""

    step_s = 0.03

    def __init__(self, fixed=False):
        super().__init__(fixed)
        folder = generated("round1-meetings", lambda f: write_recordings(f, 60, 60, 70))
        paths = sorted(folder.glob("*.flac"))
        self.segments = [(path, second * RATE) for path in paths for second in range(60)]

    def read_segment(self, path, start, frames):
        import soundfile

        if self.fixed:
            return soundfile.read(path, frames, start, dtype="float32")[0]
        wave, _rate = soundfile.read(path, dtype="float32")  # the fault
        return wave[start : start + frames]

    def __len__(self):
        return len(self.segments)

    def __getitem__(self, index):
        path, start = self.segments[index]
        return log_spectrogram(self.read_segment(path, start, RATE)), int(path.stem)


def pad_waves(waves):
    return torch.nn.utils.rnn.pad_sequence(waves, batch_first=True)


class LengthBuckets:
    """Batches of clips of about the same length, in a random order."""

    def __init__(self, clips, batch_size):
        self.clips, self.batch_size, self.order = clips, batch_size, None

    def __len__(self):
        return -(-len(self.clips) // self.batch_size)

    def __iter__(self):
        if self.order is None:
            self.order = sorted(range(len(self.clips)), key=self.clips.frames)
        for number in random.sample(range(len(self)), len(self)):
            yield self.order[number * self.batch_size : (number + 1) * self.batch_size]


class Utterances(Pipeline):
    """s3prl/s3prl#244: every clip is decoded before training just to bucket it by its length."""

    step_s = 0.04
    harm = "start"

    def __init__(self, fixed=False):
        super().__init__(fixed)
        folder = generated("round1-utterances", lambda f: write_recordings(f, 700, 8, 16))
        self.paths = sorted(folder.glob("*.flac"))

    def frames(self, index):
        import soundfile

        if self.fixed:
            return soundfile.info(self.paths[index]).frames
        return len(soundfile.read(self.paths[index])[0])  # the fault

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        import soundfile

        wave, _rate = soundfile.read(self.paths[index], dtype="float32")
        return torch.from_numpy(wave) * random.uniform(0.5, 1.5)

    def loader(self):
        return DataLoader(
            self,
            batch_sampler=LengthBuckets(self, 4),
            collate_fn=pad_waves,
            num_workers=2,
            persistent_workers=True,
        )


def write_cubes(folder):
    import h5py

    rng = np.random.default_rng(3)
    with h5py.File(folder / "cubes.h5", "w") as file:
        for i in range(1200):
            file[f"cube{i}"] = rng.random((32, 32, 32), np.float32)


class DensityCubes(Pipeline):
    """pytorch/pytorch#28761: torch.tensor walks an h5py dataset piece by piece."""

    step_s = 0.02

    def __init__(self, fixed=False):
        super().__init__(fixed)
        self.path = generated("round1-cubes", write_cubes) / "cubes.h5"
        self.file = None

    def __len__(self):
        return 1200

    def __getitem__(self, index):
        import h5py

        if self.file is None:
            self.file = h5py.File(self.path)
        stored = self.file[f"cube{index}"]
        if self.fixed:
            cube = torch.tensor(np.array(stored))
        else:
            cube = torch.tensor(stored)  # the fault
        return ((cube - cube.mean()) / cube.std()).unsqueeze(0)

    def loader(self):
        return DataLoader(self, batch_size=8, shuffle=True, num_workers=2, persistent_workers=True)


def write_scans(folder):
    rng = np.random.default_rng(4)
    for i in range(96):
        np.save(folder / f"{i:03}.npy", rng.random((1, 48, 48, 48), np.float32))


class Scans(Pipeline):
    """Project-MONAI/MONAI#1068: every worker and epoch repeats the same random augmentations."""

    step_s = 0.04
    harm = "data"

    def __init__(self, fixed=False):
        from monai import transforms

        super().__init__(fixed)
        self.paths = sorted(generated("round1-scans", write_scans).glob("*.npy"))
        self.transform = transforms.Compose(
            [
                transforms.RandSpatialCrop(32, random_size=False),
                transforms.RandFlip(0.5, spatial_axis=0),
                transforms.RandShiftIntensity(0.1, prob=1.0),
            ]
        )

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(np.load(self.paths[index])).as_tensor()

    def loader(self):
        import monai.data

        if self.fixed:
            return monai.data.DataLoader(self, batch_size=4, shuffle=True, num_workers=2)
        return DataLoader(self, batch_size=4, shuffle=True, num_workers=2)  # the fault


def write_purchases(folder):
    import pandas as pd

    rng = np.random.default_rng(5)
    table = pd.DataFrame(rng.random((800_000, 6), np.float32), columns=list("abcdef"))
    table["customer"] = rng.permutation(len(table)) // 20
    table.to_parquet(folder / "purchases.parquet")


class Purchases(Pipeline):
    """pandas-dev/pandas#9466: each lookup by label scans a repeating index that is not sorted."""

    def __init__(self, fixed=False):
        import pandas as pd

        super().__init__(fixed)
        path = generated("round1-purchases", write_purchases) / "purchases.parquet"
        self.table = pd.read_parquet(path).set_index("customer")  # the fault
        if fixed:
            self.table = self.table.sort_index(kind="stable")
        self.customers = self.table.index.unique().to_numpy()

    def history(self, customer):
        return self.table.loc[customer].to_numpy()  # the fault

    def __len__(self):
        return len(self.customers)

    def __getitem__(self, index):
        rows = torch.tensor(self.history(self.customers[index]))
        return rows[:-1], rows[-1, 0]

    def loader(self):
        return DataLoader(self, batch_size=32, shuffle=True, num_workers=2)


def write_clicks(folder):
    rng = np.random.default_rng(6)
    np.savez(
        folder / "clicks.npz",
        dense=rng.random((300_000, 13), np.float32),
        sparse=rng.integers(10_000, size=(300_000, 26)),
        label=rng.integers(2, size=300_000),
    )


class Clicks(Pipeline):
    """pytorch/pytorch#4959: big batches of a table in memory are fetched one row at a time."""

    def __init__(self, fixed=False):
        super().__init__(fixed)
        with np.load(generated("round1-clicks", write_clicks) / "clicks.npz") as arrays:
            self.columns = [torch.from_numpy(arrays[name]) for name in arrays.files]

    def __len__(self):
        return len(self.columns[0])

    def __getitem__(self, index):
        dense, sparse, label = self.columns
        return dense[index], sparse[index], label[index]  # the fault

    def loader(self):
        from torch.utils.data import BatchSampler, RandomSampler

        if self.fixed:
            rows = BatchSampler(RandomSampler(self), 4096, drop_last=False)
            return DataLoader(self, batch_size=None, sampler=rows, num_workers=2)
        return DataLoader(self, batch_size=4096, shuffle=True, num_workers=2)  # the fault


def serve(folder, latency_s):
    """Start a mock object store for the files in `folder`, and return its address."""

    class Handler(SimpleHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def send_head(self):
            time.sleep(latency_s)
            return super().send_head()

        def log_message(self, *args):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder))
    server.handle_error = lambda *args: None  # workers hang up in the middle of a download
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


@functools.cache
def session_of(_pid):
    import requests

    session = requests.Session()
    session.trust_env = False
    return session


def write_tiles(folder):
    from PIL import Image

    rng = np.random.default_rng(7)
    for i in range(2000):
        Image.fromarray(rng.integers(256, size=(64, 64, 3), dtype=np.uint8)).save(
            folder / f"{i}.jpg"
        )


class BucketTiles(Pipeline):
    """boto/boto3#3083: each small download first asks for a size that the listing already gave."""

    step_s = 0.075

    def __init__(self, fixed=False):
        super().__init__(fixed)
        folder = generated("round1-tiles", write_tiles)
        self.url = serve(folder, latency_s=0.03)
        self.listing = [(path.name, path.stat().st_size) for path in sorted(folder.iterdir())]

    def download(self, key, size=None):
        session, url = session_of(os.getpid()), f"{self.url}/{key}"
        if size is None:
            size = int(session.head(url, timeout=10).headers["Content-Length"])  # the fault
        body = session.get(url, timeout=10).content
        if len(body) != size:
            raise OSError(f"{key} is incomplete")
        return io.BytesIO(body)

    def __len__(self):
        return len(self.listing)

    def __getitem__(self, index):
        from PIL import Image

        key, size = self.listing[index]
        file = self.download(key, size if self.fixed else None)  # the fault
        return torch.from_numpy(np.array(Image.open(file))).permute(2, 0, 1) / 255

    def loader(self):
        return DataLoader(self, batch_size=4, shuffle=True, num_workers=2)


def write_books(folder):
    rng = np.random.default_rng(8)
    letters = np.frombuffer(b"etaoinshrdlucmfwyp    ", np.uint8)
    for shard in range(8):
        with open(folder / f"{shard}.jsonl", "w") as file:
            for _ in range(64):
                text = letters[rng.integers(len(letters), size=300_000)].tobytes().decode()
                print(json.dumps({"text": text}), file=file)


class BookStream(Pipeline, IterableDataset):
    """boto/botocore#2774: long lines are pieced together from tiny chunks in quadratic time."""

    step_s = 0.03

    def __init__(self, fixed=False):
        super().__init__(fixed)
        url = serve(generated("round1-books", write_books), latency_s=0.005)
        self.shards = [f"{url}/{shard}.jsonl" for shard in range(8)]

    def records(self, url):
        with session_of(os.getpid()).get(url, stream=True, timeout=10) as response:
            if self.fixed:
                response.raw.auto_close = False
                yield from map(json.loads, io.BufferedReader(response.raw, 1 << 20))
                return
            for line in response.iter_lines(chunk_size=1024):  # the fault
                yield json.loads(line)

    def __iter__(self):
        worker = get_worker_info()
        for url in self.shards[worker.id :: worker.num_workers] if worker else self.shards:
            for record in self.records(url):
                start = random.randrange(len(record["text"]) - 2048)
                yield torch.tensor(list(record["text"][start : start + 2048].encode()))

    def loader(self):
        return DataLoader(self, batch_size=4, num_workers=2, persistent_workers=True)
