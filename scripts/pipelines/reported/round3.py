"""Ten faults from public bug reports, rebuilt for the third blind round."""

import copy
import functools
import hashlib
import http.server
import io
import itertools
import json
import os
import random
import threading
import time

import numpy as np
import torch
from base import Pipeline, generated
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

RATE = 16_000


def loader_of(dataset, batch_size, **options):
    return DataLoader(dataset, batch_size, num_workers=2, persistent_workers=True, **options)


# Text


def write_texts(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers

    rng = random.Random(0)
    words = sorted({"".join(rng.choices("aeioubdfgklmnprst", k=6)) for _ in range(32_000)})
    vocab = {word: i for i, word in enumerate(["<pad>", "<unk>", "user", "assistant", *words])}
    tokenizer = Tokenizer(models.WordLevel(vocab, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    with open(folder / "chats.jsonl", "w") as file:
        for _ in range(6000):
            question, answer = (" ".join(rng.choices(words, k=rng.randint(10, 60))) for _ in "qa")
            turns = [("user", f"<image> {question}"), ("assistant", answer)]
            print(json.dumps(turns), file=file)
    with open(folder / "sentences.jsonl", "w") as file:
        for _ in range(60_000):
            ids = rng.choices(range(4, len(vocab)), k=rng.randint(10, 40))
            print(json.dumps({"input_ids": ids, "attention_mask": [1] * len(ids)}), file=file)


def read_jsonl(path):
    with open(path) as file:
        return [json.loads(line) for line in file]


def with_image_token(tokenizer):
    tokenizer = copy.deepcopy(tokenizer)  # the fault
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    return tokenizer


class Conversations(Pipeline):
    """LLaVA-VL/LLaVA-NeXT#288: the tokenizer is deep-copied for every conversation."""

    step_s = 0.02

    def __init__(self, fixed=False):
        from transformers import PreTrainedTokenizerFast

        super().__init__(fixed)
        folder = generated("round3-texts", write_texts)
        self.chats = read_jsonl(folder / "chats.jsonl")
        self.tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
        if fixed:
            self.tokenizer = with_image_token(self.tokenizer)

    def __len__(self):
        return len(self.chats)

    def preprocess(self, turns):
        if self.fixed:
            tokenizer = self.tokenizer
        else:
            tokenizer = with_image_token(self.tokenizer)  # the fault
        inputs, labels = [], []
        for role, content in turns:
            ids = tokenizer.encode(f"{role} {content}")
            inputs += ids
            labels += ids if role == "assistant" else [-100] * len(ids)
        return torch.tensor(inputs), torch.tensor(labels)

    def __getitem__(self, index):
        return self.preprocess(self.chats[index])

    def collate(self, samples):
        inputs, labels = zip(*samples, strict=True)
        return pad_sequence(inputs, True), pad_sequence(labels, True, -100)

    def loader(self):
        return loader_of(self, 8, shuffle=True, collate_fn=self.collate)


class Sentences(Pipeline):
    """huggingface/trl#3095: packing joins lists of tokens with sum(), in quadratic time."""

    step_s = 0.04

    def __init__(self, fixed=False):
        super().__init__(fixed)
        self.rows = read_jsonl(generated("round3-texts", write_texts) / "sentences.jsonl")

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]

    def pack(self, examples, length=1024):
        batch = {}
        for key in examples[0]:
            column = [example[key] for example in examples]
            if self.fixed:
                joined = list(itertools.chain.from_iterable(column))
            else:
                joined = sum(column, [])  # noqa: RUF017  # the fault
            usable = len(joined) // length * length
            batch[key] = torch.tensor(joined[:usable]).view(-1, length)
        return batch

    def loader(self):
        return loader_of(self, 2400, shuffle=True, drop_last=True, collate_fn=self.pack)


# Audio


def write_speech(folder):
    import soundfile

    rng = np.random.default_rng(1)

    def voice(seconds):
        phase = 2 * np.pi * rng.uniform(90, 400) * np.arange(int(seconds * RATE)) / RATE
        return rng.normal(0.3 * np.sin(phase), 0.02)

    for number in range(40):
        soundfile.write(folder / f"talk{number}.wav", voice(100), RATE)
    with open(folder / "wav.scp", "w") as file:
        for number in range(1600):
            soundfile.write(folder / f"utt{number}.wav", voice(rng.uniform(1, 2)), RATE)
            print(f"utt{number} utt{number}.wav", file=file)


class Talks(Pipeline):
    """MoonshotAI/Kimi-Audio#117: a cache without a limit keeps every sample that was loaded."""

    step_s = 0.025
    harm = "memory"

    def __init__(self, fixed=False):
        super().__init__(fixed)
        paths = sorted(generated("round3-speech", write_speech).glob("talk*.wav"))
        self.excerpts = [(path, start) for path in paths for start in range(0, 90 * RATE, 2000)]
        if fixed:
            self.example = functools.lru_cache(maxsize=32)(self.prepare)
        else:
            self.example = functools.lru_cache(maxsize=None)(self.prepare)  # the fault

    def __len__(self):
        return len(self.excerpts)

    def prepare(self, index):
        import soundfile

        path, start = self.excerpts[index]
        wave, _ = soundfile.read(path, frames=10 * RATE, start=start, dtype="float32")
        wave /= np.abs(wave).max()
        return {"wave": torch.from_numpy(wave), "speaker": int(path.stem.removeprefix("talk"))}

    def __getitem__(self, index):
        return self.example(index)  # the fault

    def loader(self):
        return loader_of(self, 20, shuffle=True)


def pad_utterances(samples):
    keys, features = zip(*samples, strict=True)
    return keys, pad_sequence(features, batch_first=True), torch.tensor(list(map(len, features)))


class Commands(Pipeline, IterableDataset):
    """espnet/espnet#2081: each worker reads the whole list, so every utterance comes twice."""

    step_s = 0.02
    harm = "data"

    def __init__(self, fixed=False):
        super().__init__(fixed)
        self.folder = generated("round3-speech", write_speech)
        self.window = torch.hann_window(400)

    def features(self, name):
        import soundfile

        wave = torch.from_numpy(soundfile.read(self.folder / name, dtype="float32")[0])
        return torch.stft(wave, 400, 160, window=self.window, return_complex=True).abs().log1p().T

    def __iter__(self):
        with open(self.folder / "wav.scp") as lines:
            if self.fixed and (worker := get_worker_info()):
                lines = itertools.islice(lines, worker.id, None, worker.num_workers)
            for line in lines:  # the fault
                key, name = line.split()
                yield key, self.features(name)

    def loader(self):
        return loader_of(self, 8, collate_fn=pad_utterances)


# Volumes


def write_organs(folder):
    rng = np.random.default_rng(2)
    z, y, x = np.ogrid[:72, :72, :72]
    for number in range(60):
        a, b, c = rng.integers(26, 46, 3)
        organ = (z - a) ** 2 + (y - b) ** 2 + (x - c) ** 2 < rng.integers(8, 16) ** 2
        np.save(folder / f"{number}.npy", rng.normal(organ, 0.3).astype("float32"))


def random_grid(shape, size):
    from scipy.spatial.transform import Rotation

    angles = [random.uniform(-0.4, 0.4) for _ in shape]
    matrix = Rotation.from_euler("xyz", angles).as_matrix() * random.uniform(0.85, 1.15)
    grid = np.indices((size,) * 3) - (size - 1) / 2
    return np.einsum("ij,jzyx->izyx", matrix, grid) + np.reshape(shape, (3, 1, 1, 1)) / 2


def interpolate(volume, grid, order):
    from scipy import ndimage

    return ndimage.map_coordinates(volume, grid, order=order, mode="nearest")  # the fault


class Organs(Pipeline):
    """MIC-DKFZ/batchgenerators#74: random warps use cubic splines where linear would do."""

    step_s = 0.03

    def __init__(self, fixed=False):
        super().__init__(fixed)
        self.paths = sorted(generated("round3-organs", write_organs).iterdir())
        self.order = 1 if fixed else 3  # the fault

    def __len__(self):
        return 50 * len(self.paths)

    def __getitem__(self, index):
        volume = np.load(self.paths[index % len(self.paths)])
        patch = interpolate(volume, random_grid(volume.shape, 40), self.order)
        return torch.from_numpy(patch)[None] * random.uniform(0.9, 1.1), index % 2

    def loader(self):
        return loader_of(self, 2, shuffle=True)


def export_blocks(folder, chunks):
    import h5py

    blocks = np.random.default_rng(3).integers(0, 256, (1536, 32, 32, 32), dtype=np.int16)
    with h5py.File(folder / "train.h5", "w") as file:
        file.create_dataset("X", data=blocks, chunks=chunks, compression="lzf", shuffle=True)
        file["y"] = np.arange(len(blocks)) % 3


class Blocks(Pipeline):
    """AshleyLab/OpenMHC#16: each shuffled read unpacks an HDF5 chunk that holds many samples."""

    step_s = 0.02

    def __init__(self, fixed=False):
        super().__init__(fixed)
        chunks = (1 if fixed else 64, 32, 32, 32)  # the fault
        export = functools.partial(export_blocks, chunks=chunks)
        self.path = generated(f"round3-blocks-{chunks[0]}", export) / "train.h5"
        self.blocks = self.labels = None

    def __len__(self):
        return 1536

    def __getitem__(self, index):
        import h5py

        if self.blocks is None:
            file = h5py.File(self.path)
            self.blocks, self.labels = file["X"], file["y"][:]
        block = self.blocks[index]  # the fault
        return torch.from_numpy(block)[None] / 255, self.labels[index]

    def loader(self):
        return loader_of(self, 8, shuffle=True)


# Tables


def write_sensors(folder):
    import pandas as pd

    rng, sensors, hours = np.random.default_rng(4), 140, 4000
    stamps = pd.date_range("2019-01-01", periods=hours, freq="h").astype(str)
    columns = {
        "sensor": np.repeat(np.arange(sensors), hours),
        "timestamp": np.tile(stamps, sensors),
        "flow": rng.gamma(2, size=sensors * hours).astype("float32"),
    }
    pd.DataFrame(columns).to_parquet(folder / "sensors.parquet")


class Traffic(Pipeline):
    """awslabs/gluonts#2663: a PeriodIndex is built by parsing time stamps one at a time."""

    harm = "start"

    def __init__(self, fixed=False):
        import pandas as pd

        super().__init__(fixed)
        self.table = pd.read_parquet(generated("round3-sensors", write_sensors) / "sensors.parquet")
        self.series = []

    def entry(self, rows):
        import pandas as pd

        if self.fixed:
            periods = pd.DatetimeIndex(rows["timestamp"]).to_period("h")
        else:
            periods = pd.PeriodIndex(rows["timestamp"], freq="h")  # the fault
        columns = [rows["flow"] / rows["flow"].mean(), periods.hour / 23, periods.dayofweek / 6]
        return np.stack(columns, axis=1, dtype=np.float32)

    def __len__(self):
        return 3800 * len(self.series)

    def __getitem__(self, index):
        start, sensor = divmod(index, len(self.series))
        window = self.series[sensor][start : start + 192]
        return window[:168], window[168:, 0]

    def loader(self):
        self.series = [self.entry(rows) for _, rows in self.table.groupby("sensor")]
        return loader_of(self, 64, shuffle=True)


def write_ratings(folder):
    import pandas as pd

    rng, count = np.random.default_rng(5), 200_000
    columns = {"user": rng.integers(400, size=count), "item": rng.integers(30_000, size=count)}
    pd.DataFrame(columns).to_parquet(folder / "ratings.parquet")


class Ratings(Pipeline):
    """guoyang9/NCF#6: a few negatives drawn without replacement permute all the unseen items."""

    step_s = 0.015

    def __init__(self, fixed=False):
        import pandas as pd

        super().__init__(fixed)
        table = pd.read_parquet(generated("round3-ratings", write_ratings) / "ratings.parquet")
        items = np.arange(table["item"].max() + 1)
        self.pairs = table.to_numpy()
        self.unseen = {
            user: np.delete(items, seen.to_numpy()) for user, seen in table.groupby("user")["item"]
        }

    def __len__(self):
        return len(self.pairs)

    def negatives(self, user, count=4):
        pool = self.unseen[user]
        if self.fixed:
            return pool[random.sample(range(len(pool)), count)]
        return np.random.choice(pool, size=count, replace=False)  # the fault

    def __getitem__(self, index):
        user, item = self.pairs[index]
        return user, item, self.negatives(user)

    def loader(self):
        return loader_of(self, 256, shuffle=True)


# Remote reads


def serve(folder, latency_s):
    """Starts a mock object store for the folder and gives its address."""

    class Store(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_HEAD(self):
            body = (folder / self.path.rpartition("/")[2]).read_bytes()
            time.sleep(latency_s)
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", f'"{hashlib.md5(body).hexdigest()}"')
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_args):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Store)
    server.handle_error = lambda *_args: None  # workers hang up when training ends
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


def write_embeddings(folder):
    rng = np.random.default_rng(6)
    for number in range(2000):
        np.save(folder / f"{number}.npy", rng.standard_normal((16, 256), dtype=np.float32))


def s3_client(endpoint):
    import boto3
    from botocore.config import Config

    keys = {"aws_access_key_id": "made-up", "aws_secret_access_key": "made-up"}
    config = Config(region_name="us-east-1", proxies={}, s3={"addressing_style": "path"})
    return boto3.client("s3", endpoint_url=endpoint, config=config, **keys)  # the fault


class Embeddings(Pipeline):
    """exoshuffle/raysort#123: a new S3 client is made for every object that is read."""

    step_s = 0.028

    def __init__(self, fixed=False):
        super().__init__(fixed)
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
        os.environ["AWS_CONFIG_FILE"] = os.environ["AWS_SHARED_CREDENTIALS_FILE"] = os.devnull
        folder = generated("round3-embeddings", write_embeddings)
        self.endpoint = serve(folder, latency_s=0.001)
        self.keys = sorted(path.name for path in folder.iterdir())
        self.client = None

    def __len__(self):
        return len(self.keys)

    def download(self, key):
        if self.fixed:
            client = self.client = self.client or s3_client(self.endpoint)
        else:
            client = s3_client(self.endpoint)  # the fault
        return client.get_object(Bucket="features", Key=key)["Body"].read()

    def __getitem__(self, index):
        tokens = torch.from_numpy(np.load(io.BytesIO(self.download(self.keys[index]))))
        return torch.nn.functional.normalize(tokens), index % 10

    def loader(self):
        return loader_of(self, 10, shuffle=True)


def write_crawl(folder):
    rng, files = np.random.default_rng(7), []
    letters = np.frombuffer(b"etaoinshrdlucmfwyp    ", np.uint8)
    for number in range(240):
        files.append(f"train-{number:05}.jsonl")
        with open(folder / files[-1], "w") as file:
            for page in rng.choice(letters, (128, 600)):
                print(json.dumps({"text": page.tobytes().decode()}), file=file)
    (folder / "info.json").write_text(json.dumps({"revision": "5d1c07be", "files": files}))


def connect():
    import requests

    session = requests.Session()
    session.trust_env = False
    return session


class Crawl(Pipeline, IterableDataset):
    """huggingface/datasets#2859: every shard is asked for its ETag before streaming can begin."""

    step_s = 0.015
    harm = "start"

    def __init__(self, fixed=False):
        super().__init__(fixed)
        self.hub = serve(generated("round3-crawl", write_crawl), latency_s=0.015)
        self.urls, self.config_id = [], None

    def resolve(self):
        with connect() as session:
            info = session.get(f"{self.hub}/info.json", timeout=10).json()
            urls = [f"{self.hub}/{name}" for name in info["files"]]
            if self.fixed:
                origin = [info["revision"], *info["files"]]
            else:
                origin = [session.head(u, timeout=10).headers["ETag"] for u in urls]  # the fault
        return urls, hashlib.sha256("".join(origin).encode()).hexdigest()

    def __iter__(self):
        worker = get_worker_info()
        urls = self.urls[worker.id :: worker.num_workers] if worker else self.urls
        with connect() as session:
            for url in random.sample(urls, len(urls)):
                for line in session.get(url, timeout=10).content.splitlines():
                    text = json.loads(line)["text"].encode()
                    yield np.frombuffer(text, np.uint8, count=512).astype(np.int64)

    def loader(self):
        self.urls, self.config_id = self.resolve()
        return loader_of(self, 32)
