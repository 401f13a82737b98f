"""Ten faults from public bug reports, rebuilt for the second blind round."""

import copy
import http.server
import io
import json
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


def write_corpus(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers

    rng = random.Random(0)
    syllables = [a + b for a in "bcdfghklmnprstvz" for b in "aeiou"]
    words = ["".join(rng.choices(syllables, k=rng.randint(1, 4))) for _ in range(8000)]
    pieces = ["[PAD]", "[UNK]", "[MASK]", *syllables, *("##" + s for s in syllables), *words[:5000]]
    vocab = {piece: number for number, piece in enumerate(dict.fromkeys(pieces))}
    tokenizer = Tokenizer(models.WordPiece(vocab, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    n_pieces = {word: len(tokenizer.encode(word)) for word in words}
    with open(folder / "train.jsonl", "w") as file:
        for _ in range(16_000):
            text = rng.choices(words, k=rng.randint(60, 300))
            row = {"text": " ".join(text), "length": sum(map(n_pieces.get, text))}
            print(json.dumps(row), file=file)


def load_corpus():
    from transformers import PreTrainedTokenizerFast

    folder = generated("round2-corpus", write_corpus)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), pad_token="[PAD]", mask_token="[MASK]"
    )
    with open(folder / "train.jsonl") as file:
        return tokenizer, [json.loads(line) for line in file]


class Pretraining(Pipeline):
    """iKernels/transformers-lightning#37: masking tokenizes a second time to find whole words."""

    step_s = 0.02

    def __init__(self, fixed=False):
        super().__init__(fixed)
        self.tokenizer, self.rows = load_corpus()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]["text"]

    def word_numbers(self, text):
        numbers = []
        for number, word in enumerate(text.split()):
            numbers += [number] * len(self.tokenizer.tokenize(word))  # the fault
        return numbers

    def collate(self, texts):
        encoded = self.tokenizer(texts)
        inputs, labels = [], []
        for row, text in enumerate(texts):
            ids = torch.tensor(encoded["input_ids"][row])
            words = encoded.word_ids(row) if self.fixed else self.word_numbers(text)
            hidden = (torch.rand(words[-1] + 1) < 0.15)[words]
            inputs.append(ids.masked_fill(hidden, self.tokenizer.mask_token_id))
            labels.append(ids.masked_fill(~hidden, -100))
        return pad_sequence(inputs, True), pad_sequence(labels, True, -100)

    def loader(self):
        return loader_of(self, 16, shuffle=True, collate_fn=self.collate)


class Finetuning(Pipeline):
    """huggingface/transformers#10909: the sampler loads every sample to learn its length."""

    step_s = 0.025
    harm = "start"

    def __init__(self, fixed=False):
        super().__init__(fixed)
        self.tokenizer, self.rows = load_corpus()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"input_ids": torch.tensor(self.tokenizer.encode(self.rows[index]["text"]))}

    def collate(self, samples):
        return pad_sequence([sample["input_ids"] for sample in samples], batch_first=True)

    def loader(self):
        from transformers.trainer_pt_utils import LengthGroupedSampler

        if self.fixed:
            sampler = LengthGroupedSampler(16, lengths=[row["length"] for row in self.rows])
        else:
            sampler = LengthGroupedSampler(16, dataset=self)  # the fault
        return loader_of(self, 16, sampler=sampler, collate_fn=self.collate)


# Audio


def write_sounds(folder):
    import soundfile

    rng = np.random.default_rng(1)
    seconds = np.arange(2 * RATE) / RATE
    for number in range(1200):
        voice = 0.3 * np.sin(2 * np.pi * rng.uniform(90, 400) * seconds)
        soundfile.write(folder / f"speech{number}.wav", rng.normal(voice, 0.02), RATE)
    for number in range(12):
        soundfile.write(folder / f"noise{number}.flac", rng.normal(0, 0.05, 60 * RATE), RATE)


def rms(wave):
    return np.sqrt(np.mean(wave**2))


class Denoising(Pipeline):
    """iver56/audiomentations#409: a whole noise recording is decoded to mix in a short piece."""

    step_s = 0.025

    def __init__(self, fixed=False):
        super().__init__(fixed)
        folder = generated("round2-sounds", write_sounds)
        self.speech = sorted(folder.glob("speech*.wav"))
        self.noises = sorted(folder.glob("noise*.flac"))

    def __len__(self):
        return len(self.speech)

    def background(self, frames):
        import soundfile

        with soundfile.SoundFile(random.choice(self.noises)) as file:
            start = random.randrange(file.frames - frames)
            if self.fixed:
                file.seek(start)
                return file.read(frames, dtype="float32")
            noise = file.read(dtype="float32")  # the fault
        return noise[start : start + frames]

    def __getitem__(self, index):
        import soundfile

        clean, _ = soundfile.read(self.speech[index], dtype="float32")
        noise = self.background(len(clean))
        gain = rms(clean) / rms(noise) / 10 ** (random.uniform(0, 20) / 20)
        return clean + gain * noise, clean

    def loader(self):
        return loader_of(self, 8, shuffle=True)


def write_manifest(folder):
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng, count = np.random.default_rng(2), 600_000
    tokens = rng.integers(0, 5000, count * 12, dtype=np.int16)
    columns = {
        "file": [f"speech{number % 1200}.wav" for number in range(count)],
        "offset": np.arange(count) // 1200 * 50,
        "speaker": [f"speaker-{number}" for number in rng.integers(0, 9000, count)],
        "tokens": pa.FixedSizeListArray.from_arrays(tokens, 12),
    }
    pq.write_table(pa.table(columns), folder / "manifest.parquet")


class Recognition(Pipeline):
    """NVIDIA-NeMo/Speech#1467: workers slowly copy a manifest that is kept as Python objects."""

    step_s = 0.025
    harm = "memory"

    def __init__(self, fixed=False):
        import pyarrow.parquet as pq

        super().__init__(fixed)
        self.folder = generated("round2-sounds", write_sounds)
        table = pq.read_table(generated("round2-manifest", write_manifest) / "manifest.parquet")
        if fixed:
            self.manifest = table.to_struct_array().combine_chunks()
        else:
            self.manifest = table.to_pylist()  # the fault

    def __len__(self):
        return len(self.manifest)

    def __getitem__(self, index):
        import soundfile

        entry = self.manifest[index].as_py() if self.fixed else self.manifest[index]
        path = self.folder / entry["file"]
        wave, _ = soundfile.read(path, frames=6400, start=entry["offset"], dtype="float32")
        return wave, torch.tensor(entry["tokens"]), entry["speaker"]

    def loader(self):
        return loader_of(self, 48, shuffle=True)


# Volumes


def write_scans(folder):
    rng = np.random.default_rng(3)
    z, y, x = np.ogrid[:128, :128, :128]
    for number in range(12):
        a, b, c = rng.integers(40, 88, 3)
        organ = (z - a) ** 2 + (y - b) ** 2 + (x - c) ** 2 < rng.integers(12, 24) ** 2
        image = rng.integers(-100, 100, organ.shape) + 150 * organ
        np.savez(folder / f"{number}.npz", image=image.astype("int16"), label=organ.astype("uint8"))


def read_scan(path):
    with np.load(path) as scan:
        return {"image": scan["image"][None] / np.float32(250), "label": scan["label"][None]}


class Segmentation(Pipeline):
    """Project-MONAI/MONAI#892: each crop searches the whole cached label for possible centres."""

    step_s = 0.02

    def __init__(self, fixed=False):
        from monai.transforms import FgBgToIndicesd, RandCropByPosNegLabeld

        super().__init__(fixed)
        paths = sorted(generated("round2-scans", write_scans).iterdir())
        self.cases = [read_scan(path) for path in paths]
        options = {"keys": ["image", "label"], "label_key": "label", "spatial_size": (32, 32, 32)}
        if fixed:
            self.cases = list(map(FgBgToIndicesd("label", image_key="image"), self.cases))
            options |= {"fg_indices_key": "label_fg_indices", "bg_indices_key": "label_bg_indices"}
        self.crop = RandCropByPosNegLabeld(image_key="image", **options)

    def __len__(self):
        return 100 * len(self.cases)

    def __getitem__(self, index):
        (patch,) = self.crop(self.cases[index % len(self.cases)])  # the fault
        return patch["image"].as_tensor(), patch["label"].as_tensor()

    def seed_worker(self, _worker):
        self.crop.set_random_state(torch.initial_seed() % 2**32)

    def loader(self):
        return loader_of(self, 4, shuffle=True, worker_init_fn=self.seed_worker)


def write_nodules(folder):
    rng = np.random.default_rng(4)
    np.save(folder / "cubes.npy", rng.integers(0, 1000, (160, 1, 40, 40, 40), dtype=np.int16))


def augment(case):
    gain = random.uniform(0.8, 1.25)
    case["image"] *= gain
    case["history"].append(("gain", gain))
    shift = random.uniform(-0.1, 0.1)
    case["image"] += shift
    case["history"].append(("shift", shift))
    return case


class Nodules(Pipeline):
    """Project-MONAI/MONAI#2121: random transforms pile up on cached cases in lasting workers."""

    harm = "data"

    def __init__(self, fixed=False):
        super().__init__(fixed)
        cubes = np.load(generated("round2-nodules", write_nodules) / "cubes.npy")
        self.cache = [
            {"image": torch.from_numpy(cube) / 1000, "label": number % 2, "history": []}
            for number, cube in enumerate(cubes)
        ]

    def __len__(self):
        return len(self.cache)

    def __getitem__(self, index):
        if self.fixed:
            case = augment(copy.deepcopy(self.cache[index]))
        else:
            case = augment(dict(self.cache[index]))  # the fault
        return case["image"], case["label"]

    def loader(self):
        return loader_of(self, 4, shuffle=True)


# Tables


def write_trials(folder):
    import pandas as pd

    rng, count = np.random.default_rng(5), 50_000
    np.save(folder / "signal.npy", rng.standard_normal((count * 8 + 32, 8), dtype=np.float32))
    columns = {
        "subject": [f"S{number // 500}" for number in range(count)],
        "trial": np.arange(count) // 10,
        "start": np.arange(count) * 8,
        "stop": np.arange(count) * 8 + 32,
        "target": rng.integers(0, 4, count),
    }
    pd.DataFrame(columns).to_parquet(folder / "windows.parquet")


class Trials(Pipeline):
    """braindecode/braindecode#89: each window looks its metadata up as a row of a DataFrame."""

    def __init__(self, fixed=False):
        import pandas as pd

        super().__init__(fixed)
        folder = generated("round2-trials", write_trials)
        self.signal = np.load(folder / "signal.npy")
        self.windows = pd.read_parquet(folder / "windows.parquet")
        self.columns = ["start", "stop", "target"]
        if fixed:
            self.windows = self.windows[self.columns].to_numpy()

    def __len__(self):
        return len(self.windows)

    def __getitem__(self, index):
        if self.fixed:
            start, stop, target = self.windows[index]
        else:
            start, stop, target = self.windows.iloc[index][self.columns]  # the fault
        return self.signal[start:stop], int(target)

    def loader(self):
        return loader_of(self, 256, shuffle=True)


def write_meters(folder):
    import pandas as pd

    rng = np.random.default_rng(6)
    columns = {
        "start": [f"2015-01-{day:02} 00:00" for day in rng.integers(1, 4, 300)],
        "load": list(rng.gamma(2, size=(300, 17_520)).astype("float32")),
    }
    pd.DataFrame(columns).to_parquet(folder / "meters.parquet")


def calendar(start, hours):
    import pandas as pd

    index = pd.period_range(start, periods=hours, freq="h")
    features = [index.hour / 23, index.dayofweek / 6, index.day / 31, index.dayofyear / 366]
    return np.stack(features, axis=1, dtype=np.float32)


class Forecasting(Pipeline):
    """awslabs/gluonts#1980: each window rebuilds the calendar features of its whole series."""

    step_s = 0.015

    def __init__(self, fixed=False):
        import pandas as pd

        super().__init__(fixed)
        meters = pd.read_parquet(generated("round2-meters", write_meters) / "meters.parquet")
        self.series = list(zip(meters["start"], meters["load"], strict=True))
        self.calendars = {}

    def __len__(self):
        return 100 * len(self.series)

    def __getitem__(self, index):
        week, meter = divmod(index, len(self.series))
        start, load = self.series[meter]
        if self.fixed:
            if start not in self.calendars:
                self.calendars[start] = calendar(start, len(load))
            features = self.calendars[start]
        else:
            features = calendar(start, len(load))  # the fault
        window = slice(week * 168, week * 168 + 192)
        return np.column_stack([load[window], features[window]])

    def loader(self):
        return loader_of(self, 32, shuffle=True)


# Remote reads


def serve(folder, latency_s, bytes_per_s):
    """Starts a mock object store for the folder and gives its address."""

    class Store(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self):
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            with open(folder / self.path.rpartition("/")[2], "rb") as file:
                file.seek(first)
                body = file.read(last - first + 1)
            time.sleep(latency_s + len(body) / bytes_per_s)
            self.send_response(206)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_args):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Store)
    server.handle_error = lambda *_args: None  # workers hang up when training ends
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


def connect():
    import requests

    session = requests.Session()
    session.trust_env = False
    return session


def get_range(session, url, start, size):
    response = session.get(url, headers={"Range": f"bytes={start}-{start + size - 1}"}, timeout=30)
    response.raise_for_status()
    return response.content


class RemoteFile(io.RawIOBase):
    """A file in the object store, read a block at a time."""

    def __init__(self, url, size, block_size):
        self.url, self.size, self.block_size = url, size, block_size
        self.session = connect()
        self.position, self.block_start, self.block = 0, 0, b""

    def seek(self, offset, whence=0):
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def readinto(self, buffer):
        offset = self.position - self.block_start
        if offset < 0 or offset + len(buffer) > len(self.block):
            size = max(len(buffer), self.block_size)
            self.block = get_range(self.session, self.url, self.position, size)
            self.block_start, offset = self.position, 0
        data = self.block[offset : offset + len(buffer)]
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)


def write_weather(folder):
    import h5py

    fields = np.random.default_rng(7).standard_normal((800, 128, 192), dtype=np.float32)
    with h5py.File(folder / "weather.h5", "w") as file:
        file.create_dataset("temperature", data=280 + 10 * fields, chunks=(1, 128, 192))


class Weather(Pipeline):
    """fsspec/s3fs#677: each small chunk of a remote file is fetched with 5 MB of read-ahead."""

    step_s = 0.035

    def __init__(self, fixed=False):
        super().__init__(fixed)
        folder = generated("round2-weather", write_weather)
        self.url = serve(folder, latency_s=0.003, bytes_per_s=200e6) + "/weather.h5"
        self.size = (folder / "weather.h5").stat().st_size
        self.fields = None

    def __len__(self):
        return 800

    def open(self):
        import h5py

        block_size = 512 * 1024 if self.fixed else 5 * 1024 * 1024  # the fault
        return h5py.File(RemoteFile(self.url, self.size, block_size))["temperature"]

    def __getitem__(self, index):
        if self.fields is None:
            self.fields = self.open()
        return (self.fields[index] - 280) / 10

    def loader(self):
        return loader_of(self, 4, shuffle=True)


def write_records(folder):
    from PIL import Image

    rng, index = np.random.default_rng(8), {}
    for shard in range(60):
        spans = index[f"{shard}.records"] = []
        with open(folder / f"{shard}.records", "wb") as file:
            for _ in range(64):
                start = file.tell()
                pixels = rng.integers(0, 256, (8, 8, 3), dtype=np.uint8)
                Image.fromarray(pixels).resize((64, 64)).save(file, "JPEG")
                spans.append((start, file.tell() - start, int(rng.integers(10))))
    (folder / "index.json").write_text(json.dumps(index))


def decode(data):
    from PIL import Image

    return np.array(Image.open(io.BytesIO(data)))


class Records(Pipeline, IterableDataset):
    """NVIDIA/DALI#5551: a remote shard is read in order with one request for each record."""

    step_s = 0.015

    def __init__(self, fixed=False):
        super().__init__(fixed)
        folder = generated("round2-records", write_records)
        self.store = serve(folder, latency_s=0.008, bytes_per_s=100e6)
        self.index = json.loads((folder / "index.json").read_text())

    def read_shard(self, session, name):
        url, spans = f"{self.store}/{name}", self.index[name]
        if self.fixed:
            shard = get_range(session, url, 0, sum(size for _, size, _ in spans))
        for start, size, label in spans:
            if self.fixed:
                data = shard[start : start + size]
            else:
                data = get_range(session, url, start, size)  # the fault
            yield decode(data), label

    def __iter__(self):
        worker, names = get_worker_info(), list(self.index)
        if worker:
            names = names[worker.id :: worker.num_workers]
        random.shuffle(names)
        with connect() as session:
            for name in names:
                yield from self.read_shard(session, name)

    def loader(self):
        return loader_of(self, 16)
