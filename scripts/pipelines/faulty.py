"""A pipeline for each finding, written as users write them. `fixed=True` is its repaired twin."""

import gc
import itertools
import json
import os
import random
import socket
import socketserver
import sys
import threading
import time
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    get_worker_info,
)

PHOTOS, VIDEOS = Path(os.environ.get("BENCH_PHOTOS", "")), Path(os.environ.get("BENCH_VIDEOS", ""))


def compute(milliseconds):
    end = time.thread_time() + milliseconds / 1000
    while time.thread_time() < end:
        sum(range(200))


def tensor_of(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def rank_and_count():
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Items(Dataset):
    def __init__(self, read, length=100_000):
        self.read, self.length = read, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.read(index)


def loader(dataset, batch_size=8, num_workers=2, **options):
    return DataLoader(dataset, batch_size, num_workers=num_workers, **options)


def small(index):
    time.sleep(0.0005)
    return torch.full((16,), index), index % 10


class Photos(Dataset):
    def __init__(self, folder, size=224, draft=False, augment=None):
        self.paths = sorted((PHOTOS / folder).glob("*.jpg")) * 2000
        self.size, self.draft, self.augment = size, draft, augment

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = Image.open(self.paths[index])
        if self.draft:
            image.draft("RGB", (self.size, self.size))
        image = image.convert("RGB").resize((self.size, self.size), Image.BILINEAR)
        return tensor_of(self.augment(image) if self.augment else image), 0


def too_few_workers(fixed):
    return loader(Photos("small"), 16, num_workers=2 if fixed else 0)


def cpu_saturated(fixed):
    from torchvision import transforms as t

    heavy = [t.ColorJitter(0.4, 0.4, 0.4), t.RandomRotation(20, t.InterpolationMode.BICUBIC)]
    heavy += [t.RandomPerspective(p=1), t.RandomAdjustSharpness(2, p=1)]
    return loader(
        Photos("small", augment=t.Compose([t.RandomHorizontalFlip()] + heavy * (not fixed))),
        num_workers=4,
    )


class Table(Dataset):
    def __init__(self, fixed):
        import pandas as pd

        self.frame = pd.DataFrame({"id": np.arange(400_000), "value": np.random.rand(400_000)})
        self.values = self.frame["value"].to_numpy() if fixed else None

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, index):
        if self.values is not None:
            return torch.full((64,), self.values[index])
        value = self.frame.query("id == @index")["value"].iloc[0]
        return torch.full((64,), value)


def hot_spot(fixed):
    return loader(Table(fixed), 32, shuffle=True)


def filter_bank(size):
    taps = np.arange(size)
    return np.cos(np.outer(taps, taps) * np.pi / size).astype(np.float32)


def repeated_work(fixed):
    bank = filter_bank(400) if fixed else None

    def read(index):
        wave = np.random.default_rng(index).random(400, np.float32)
        own = bank if fixed else filter_bank(400)
        return (own * wave).sum(1)

    return loader(Items(read), 32)


def scratch_file(content):
    """Its name holds for as long as this process and its workers do."""
    descriptor = os.memfd_create("records")
    os.write(descriptor, content)
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def wasted_reads(fixed):
    path = scratch_file(np.random.rand(8192, 512).tobytes())

    def read(index):
        row = 4096 + index % 4096
        if fixed:
            return np.fromfile(path, count=512, offset=row * 512 * 8)
        rows = np.fromfile(path, count=(row + 1) * 512)
        return rows[-512:].copy()

    return loader(Items(read), 32)


def pad_slowly(samples):
    longest = max(map(len, samples))
    return torch.tensor([[*map(int, sample), *[0] * (longest - len(sample))] for sample in samples])


def pad(samples):
    return torch.nn.utils.rnn.pad_sequence([torch.from_numpy(each) for each in samples], True)


def slow_collate(fixed):
    tokens = Items(lambda index: np.arange(6000 + index % 2000))
    return loader(tokens, 64, collate_fn=pad if fixed else pad_slowly)


class Rows(Dataset):
    def __init__(self):
        self.features, self.labels = torch.rand(1_000_000, 8), torch.zeros(1_000_000)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.features[index], self.labels[index]


class BatchedRows(Rows):
    def __getitems__(self, indices):
        return self[torch.tensor(indices)]


def tiny_samples(fixed):
    if fixed:
        return loader(BatchedRows(), 128, num_workers=0, collate_fn=tuple)
    return loader(Rows(), 128)


class SlowStore(socketserver.StreamRequestHandler):
    def handle(self):
        for _ in self.rfile:
            time.sleep(0.008)
            self.wfile.write(bytes(1023) + b"\n")


class Remote(Dataset):
    def __init__(self):
        server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), SlowStore)
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.address, self.link = server.server_address, None

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        self.link = self.link or socket.create_connection(self.address).makefile("rwb")
        self.link.write(b"%d\n" % index)
        self.link.flush()
        return torch.frombuffer(bytearray(self.link.readline()), dtype=torch.uint8)


def io_bound(fixed):
    return loader(Remote(), num_workers=8 if fixed else 2)


def oversized_source(fixed):
    return loader(Photos("large", draft=fixed), 4)


class Clips(Dataset):
    def __init__(self, name):
        self.path = str(VIDEOS / name)

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        import av

        with av.open(self.path) as container:
            stream = container.streams.video[0]
            stream.thread_count = 1
            wanted = int(random.randrange(230) / stream.average_rate / stream.time_base)
            container.seek(wanted, stream=stream)
            frame = next(frame for frame in container.decode(stream) if frame.pts >= wanted)
            return torch.from_numpy(frame.to_ndarray(format="rgb24"))


def sparse_keyframes(fixed):
    return loader(Clips("dense.mp4" if fixed else "sparse.mp4"), 2)


def boxes(index):
    count = 1 + index % 7
    return {name: torch.rand(count, 4) for name in ("boxes", "points", "scores", "areas")}


def concatenated(samples):
    return {name: torch.cat([sample[name] for sample in samples]) for name in samples[0]}


def many_tensors(fixed):
    return loader(Items(boxes), 32, collate_fn=concatenated if fixed else list)


def view_handover(fixed):
    def read(index):
        recording = torch.empty(2_000_000)
        window = recording[:4000].fill_(index)
        return window.clone() if fixed else window

    return loader(Items(read), 4, collate_fn=list)


def wide_dtype(fixed):
    pixels = np.random.randint(0, 255, (64, 3, 384, 384), np.uint8)

    def read(index):
        image = pixels[index % 64]
        return image if fixed else image / 255.0

    return loader(Items(read), 16)


class Annotated(Dataset):
    def __init__(self, count, packed):
        self.count = count
        self.records = [
            {"file": f"images/{n:09}.jpg", "box": [n / 7, 2.5 * n]} for n in range(count)
        ]
        if packed:
            blobs = [json.dumps(record).encode().ljust(96) for record in self.records]
            self.records = torch.frombuffer(bytearray(b"".join(blobs)), dtype=torch.uint8).view(
                count, 96
            )

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        record = self.records[index]
        if isinstance(record, torch.Tensor):
            record = json.loads(record.numpy().tobytes())
        return len(record["file"]), np.array(record["box"])


def large_pickle(fixed):
    return loader(Annotated(400_000, fixed), multiprocessing_context="spawn")


def copy_on_access(fixed):
    return loader(Annotated(600_000, fixed), 128, shuffle=True)


def worker_restart(fixed):
    def load_vocabulary(_worker):
        time.sleep(0.5)

    return loader(Items(small, 320), worker_init_fn=load_vocabulary, persistent_workers=fixed)


class Resumed(IterableDataset):
    def __init__(self, fixed):
        self.fixed, self.done = fixed, 700

    def __iter__(self):
        worker = get_worker_info()
        for number in itertools.count(self.done if self.fixed else 0):
            sample = parse(number * worker.num_workers + worker.id)
            if number >= self.done:
                yield sample


def slow_start(fixed):
    return loader(Resumed(fixed), 2)


class Balanced:
    def __init__(self, fixed):
        self.fixed, self.weights = fixed, np.full(4_000_000, 1 / 4_000_000)
        self.totals = self.weights.cumsum()

    def __iter__(self):
        rng = np.random.default_rng(0)
        while True:
            totals = self.totals if self.fixed else self.weights.cumsum()
            yield totals.searchsorted(rng.random(8)).tolist()


def slow_sampler(fixed):
    return DataLoader(Items(small, 4_000_000), batch_sampler=Balanced(fixed), num_workers=2)


class Cached(Dataset):
    def __init__(self, most):
        self.cache, self.most = OrderedDict(), most

    def __len__(self):
        return 10_000_000

    def __getitem__(self, index):
        self.cache[index] = features = np.full(20_000, index, np.float32)
        if len(self.cache) > self.most:
            self.cache.popitem(last=False)
        return features[:16].copy()


def memory_growth(fixed):
    return loader(Cached(16 if fixed else 1e9))


def descriptor_growth(fixed):
    handles = []

    def read(index):
        handles.append(open(__file__, "rb"))  # noqa: SIM115
        header = handles[-1].read(16)
        if fixed:
            handles.pop().close()
        return np.frombuffer(header, np.uint8).copy()

    return loader(Items(read))


def kept_batches(fixed):
    """Watched, since the fault is the loop's."""
    train_loader = loader(Items(lambda index: torch.full((20_000,), index)))
    batches = iter(train_loader) if fixed else itertools.cycle(train_loader)
    for _step in range(300):
        next(batches)
        time.sleep(0.01)


def shm_shortage(fixed):
    """For a /dev/shm of 64 MiB."""
    image = torch.zeros(3, 512, 512, dtype=torch.uint8)
    return loader(Items(lambda _: image), 8, prefetch_factor=1 if fixed else 8)


def thread_oversubscription(fixed):
    def size_pools(_worker):
        torch.set_num_threads(1 if fixed else 4 * len(os.sched_getaffinity(0)))

    def read(_index):
        features = torch.rand(160, 160)
        for _ in range(8):
            features = (features @ features).tanh()
        return features[0]

    return loader(Items(read), num_workers=len(os.sched_getaffinity(0)), worker_init_fn=size_pools)


def narrow_affinity(fixed):
    def pin(_worker):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

    return loader(Items(lambda index: compute(5) or index), worker_init_fn=None if fixed else pin)


def parse(index):
    compute(4)
    return index


def gil_bound(fixed):
    from torchdata import nodes

    source = nodes.IterableWrapper(range(100_000))
    method = "process" if fixed else "thread"
    parsed = nodes.ParallelMapper(source, parse, num_workers=2, method=method, prebatch=8)
    return nodes.Loader(nodes.Mapper(nodes.Batcher(parsed, 8), torch.tensor))


def idle_workers(fixed):
    import datasets

    rows = datasets.Dataset.from_dict({"index": range(100_000)})
    stream = rows.to_iterable_dataset(num_shards=2 if fixed else 1)
    return loader(stream.map(lambda row: {"parsed": parse(row["index"])}))


def head_of_line(fixed):
    def read(index):
        time.sleep(0.3 if random.Random(index).random() < 0.01 else 0.001)
        return index

    return loader(Items(read), 4, num_workers=6, in_order=not fixed)


def gc_pauses(fixed):
    index_of_everything = [[n] for n in range(300_000)]
    if fixed:
        gc.freeze()

    def read(index):
        if index % 64 == 0:
            gc.collect()
        return torch.full((16,), index_of_everything[index][0])

    return loader(Items(read), 32)


class Locked(Dataset):
    """Its lock is held, by a thread that fills a cache, at the moment of the fork."""

    def __init__(self, fixed):
        self.lock, self.fixed, self.owner = threading.Lock(), fixed, os.getpid()
        self.lock.acquire()

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        if self.fixed and self.owner != os.getpid():
            self.lock, self.owner = threading.Lock(), os.getpid()
        with self.lock:
            return small(index)


def worker_hang(fixed):
    return loader(Locked(fixed))


class Lines(IterableDataset):
    def __init__(self, sharded, lines=1_000_000):
        self.sharded, self.lines = sharded, lines

    def __iter__(self):
        worker = get_worker_info()
        start, step = (worker.id, worker.num_workers) if self.sharded and worker else (0, 1)
        for number in range(start, self.lines, step):
            yield {"text": f"line {number}", "label": 0}


def duplicate_samples(fixed):
    return loader(Lines(sharded=fixed))


class Noisy(Dataset):
    def __init__(self):
        self.rng = np.random.default_rng(7)

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        return small(index)[0] + torch.from_numpy(self.rng.normal(size=16))


def reseed(_worker):
    get_worker_info().dataset.rng = np.random.default_rng(get_worker_info().seed)


def repeated_randomness(fixed):
    return loader(Noisy(), worker_init_fn=reseed if fixed else None)


def same_order(fixed):
    """Only a script's own loop can forget set_epoch, so this one is watched."""
    dataset = Items(small, 480)
    sampler = DistributedSampler(dataset, num_replicas=1, rank=0)
    train_loader = loader(dataset, sampler=sampler, persistent_workers=True)
    val_loader = loader(Items(small, 64), num_workers=0)
    for epoch in range(3):
        if fixed:
            sampler.set_epoch(epoch)
        for _batch in train_loader:
            time.sleep(0.01)
        for _batch in val_loader:
            time.sleep(0.005)


class Packed(Dataset):
    def __init__(self, fixed):
        self.fixed, path = fixed, scratch_file(np.arange(1_600_000).tobytes())
        self.file = open(path, "rb", buffering=0)  # noqa: SIM115

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        if self.fixed:
            record = os.pread(self.file.fileno(), 128, 128 * index)
        else:
            self.file.seek(128 * index)
            record = self.file.read(128)
        return np.frombuffer(record.ljust(128), np.int64).copy()


def shared_offset(fixed):
    return loader(Packed(fixed), shuffle=True)


class Curriculum(Dataset):
    def __init__(self):
        self.noise = 0.0

    def __len__(self):
        return 480

    def __getitem__(self, index):
        return small(index)[0] + self.noise * torch.randn(16)


def stale_epoch(fixed):
    """Watched too."""
    train_loader = loader(dataset := Curriculum(), shuffle=True, persistent_workers=not fixed)
    for epoch in range(3):
        dataset.noise = epoch / 10
        for _batch in train_loader:
            time.sleep(0.02)


class Preloaded(Dataset):
    def __init__(self, fixed):
        self.fixed, self.signals = fixed, torch.rand(64, 256)

    def __len__(self):
        return len(self.signals)

    def __getitem__(self, index):
        signal = self.signals[index]
        return (signal.clone() if self.fixed else signal).add_(0.1 * torch.randn(256))


def mutated_samples(fixed):
    return loader(Preloaded(fixed), num_workers=0, shuffle=True)


def augment(sample):
    compute(3)
    return sample


def work_in_loop(fixed):
    """Watched too."""
    dataset = Items(
        (lambda index: augment(small(index)[0])) if fixed else lambda index: small(index)[0], 800
    )
    for batch in loader(dataset):
        if not fixed:
            batch = [augment(sample) for sample in batch]
        time.sleep(0.03)


def slow_pinning(fixed):
    """Without a GPU, pinning is imitated: torch's own thread runs, and copies at 100 MB/s."""
    if not torch.cuda.is_available():
        torch.accelerator.is_available = lambda: True
        torch.accelerator.current_accelerator = lambda **_: torch.device("cpu")
        torch.accelerator.current_device_index = lambda: 0
        torch.accelerator.set_device_index = lambda _: None
        torch.Tensor.pin_memory = lambda self, *_: time.sleep(self.nbytes / 100e6) or self
    kind = torch.uint8 if fixed else torch.int64
    return loader(
        Items(lambda index: torch.full((50_000,), index % 251, dtype=kind)), pin_memory=True
    )


def rank_straggler(fixed):
    rank, ranks = rank_and_count()
    lengths = sorted(random.Random(0).choices([0.001, 0.005], k=20_000))
    own = lengths[rank::ranks] if fixed else np.array_split(lengths, ranks)[rank]
    return loader(
        Items(lambda index: time.sleep(own[index]) or rank + ranks * index, len(own)),
        shuffle=True,
        num_workers=1,
    )


def uneven_ranks(fixed):
    rank, ranks = rank_and_count()
    return loader(
        Items(lambda index: small(index * ranks + rank), 400 + 80 * rank * (not fixed)),
        num_workers=1,
    )


def innocent(kind):
    """Things that look like wrong data, and are not."""
    rank, _ = rank_and_count()
    if kind == "constant_labels":
        return loader(Stream(lambda: (torch.zeros(4), 0)))
    if kind == "with_replacement":
        return loader(Stream(lambda: random.randrange(100)))
    if kind == "duplicate_files":
        return loader(Photos("small", size=32), shuffle=True)
    return loader(Lines(sharded=True, lines=4000 * (rank == 0)), num_workers=1)


class Stream(IterableDataset):
    def __init__(self, draw):
        self.draw = draw

    def __iter__(self):
        return iter(self.draw, None)


if __name__ == "__main__":
    globals()[sys.argv[1]](fixed=sys.argv[2] == "true")
