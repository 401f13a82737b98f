"""Twelve faults of speed from public bug reports, rebuilt for the fourth blind round."""

import copy
import functools
import gzip
import io
import itertools
import json
import math
import pickle
import random

import numpy as np
import torch
from base import Pipeline, generated
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, Sampler, get_worker_info


def loader_of(dataset, batch_size, **options):
    return DataLoader(dataset, batch_size, num_workers=2, persistent_workers=True, **options)


def picture(rng, height, width):
    from PIL import Image

    coarse = Image.fromarray(rng.integers(20, 230, (9, 12, 3), dtype=np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BILINEAR))
    return smooth + rng.integers(0, 12, smooth.shape, dtype=np.uint8)


def jpeg(pixels):
    from PIL import Image

    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=85)
    return buffer.getvalue()


# Images


def write_streets(folder):
    rng, notes = np.random.default_rng(0), []
    for number in range(200):
        (folder / f"{number}.jpg").write_bytes(jpeg(picture(rng, 480, 640)))
        boxes = rng.uniform(0.15, 0.6, (rng.integers(1, 9), 4))
        people = rng.uniform(0.25, 0.75, (2, 1, 2)) + rng.uniform(-0.2, 0.2, (2, 14, 2))
        notes.append({"file": f"{number}.jpg", "boxes": boxes.tolist(), "people": people.tolist()})
    (folder / "notes.json").write_text(json.dumps(notes))


class Streets(Pipeline):
    """ultralytics/yolov3#1110: colour gains are applied to each pixel in doubles, not by table."""

    step_s = 0.01

    def __init__(self, fixed=False):
        import cv2

        super().__init__(fixed)
        cv2.setNumThreads(0)
        self.folder = generated("round4-streets", write_streets)
        self.notes = json.loads((self.folder / "notes.json").read_text())

    def __len__(self):
        return 20 * len(self.notes)

    def zoom(self, image, boxes, side=512):
        import cv2

        height, width = image.shape[:2]
        scale = random.uniform(0.8, 1.1) * side / width
        left, top = (side - scale * width) / 2, (side - scale * height) / 2
        matrix = np.array([[scale, 0, left], [0, scale, top]])
        image = cv2.warpAffine(image, matrix, (side, side), borderValue=(114, 114, 114))
        boxes = boxes * np.tile([scale * width, scale * height], 2) + [left, top, 0, 0]
        return image, boxes / side

    def recolour(self, image):
        import cv2

        gains = np.array([random.uniform(1 - spread, 1 + spread) for spread in (0.02, 0.7, 0.4)])
        hsv = cv2.cvtColor(image, cv2.COLOR_BGR2HSV)
        if self.fixed:
            table = np.minimum(np.arange(256)[:, None] * gains, (179, 255, 255))
            hsv = cv2.LUT(hsv, table.astype(np.uint8)[None])
        else:
            hsv = np.minimum(hsv * gains, 255).astype(np.uint8)  # the fault
            hsv[..., 0] = np.minimum(hsv[..., 0], 179)  # the fault
        return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)

    def __getitem__(self, index):
        import cv2

        note = self.notes[index % len(self.notes)]
        image = cv2.imread(str(self.folder / note["file"]))
        image, boxes = self.zoom(image, np.array(note["boxes"]))
        image = self.recolour(image)
        if random.random() < 0.5:
            image, boxes[:, 0] = cv2.flip(image, 1), 1 - boxes[:, 0]
        return torch.from_numpy(image).permute(2, 0, 1), torch.from_numpy(boxes).float()

    def collate(self, samples):
        images, boxes = zip(*samples, strict=True)
        return torch.stack(images), pad_sequence(boxes, True, -1)

    def loader(self):
        return loader_of(self, 6, shuffle=True, collate_fn=self.collate)


class Poses(Pipeline):
    """donnyyou/torchcv#4: the training loop draws its target heat maps one cell at a time."""

    step_s = 0.035
    side, stride, sigma = 192, 8, 1.2

    def __init__(self, fixed=False):
        from torchvision import transforms

        super().__init__(fixed)
        self.folder = generated("round4-streets", write_streets)
        self.notes = json.loads((self.folder / "notes.json").read_text())
        self.transform = transforms.Compose(
            [
                transforms.Resize((self.side, self.side)),
                transforms.ColorJitter(brightness=0.3, contrast=0.3),
                transforms.ToTensor(),
                transforms.Normalize((0.5,) * 3, (0.25,) * 3),
            ]
        )

    def __len__(self):
        return 20 * len(self.notes)

    def __getitem__(self, index):
        from PIL import Image

        note = self.notes[index % len(self.notes)]
        image = Image.open(self.folder / note["file"]).convert("RGB")
        return self.transform(image), torch.tensor(note["people"]) * self.side

    def draw(self, plane, x, y):
        spread = 2 * self.sigma**2
        if self.fixed:
            cells = np.arange(len(plane))
            distances = (cells - x) ** 2 + (cells[:, None] - y) ** 2
            np.maximum(plane, np.exp(-distances / spread), out=plane)
            return
        for row in range(len(plane)):  # the fault
            for column in range(len(plane)):  # the fault
                distance = (column - x) ** 2 + (row - y) ** 2  # the fault
                value = math.exp(-distance / spread)  # the fault
                plane[row, column] = max(plane[row, column], value)  # the fault

    def heat_maps(self, keypoints):
        cells = self.side // self.stride
        maps = np.zeros((len(keypoints), keypoints.shape[2] + 1, cells, cells))
        for planes, people in zip(maps, (keypoints / self.stride).tolist(), strict=True):
            for person in people:
                for joint, (x, y) in enumerate(person):
                    self.draw(planes[joint], x, y)
        maps[:, -1] = 1 - maps.max(axis=1)
        return torch.from_numpy(maps.astype(np.float32))

    def loader(self):
        return loader_of(self, 6, shuffle=True)

    def batches(self, loader):
        for _epoch in itertools.count():
            for images, keypoints in loader:
                yield images, self.heat_maps(keypoints)


def write_products(folder):
    rng = np.random.default_rng(1)
    for number in range(500):
        (folder / f"{number}.jpg").write_bytes(jpeg(picture(rng, 128, 128)))
    with open(folder / "train.txt", "w") as file:
        for product in range(20_000):
            for number in rng.integers(500, size=8):
                print(product, f"{number}.jpg", file=file)


class FewOfEach(Sampler):
    """Batches that hold a few pictures of each of a few classes."""

    def __init__(self, labels, fixed, classes=8, each=4):
        self.fixed, self.classes, self.each = fixed, classes, each
        self.labels = np.array(labels) if fixed else labels
        self.known = sorted(set(labels))

    def __len__(self):
        return len(self.labels) // (self.classes * self.each)

    def members(self, label):
        if self.fixed:
            return np.flatnonzero(self.labels == label)
        return np.flatnonzero(np.array(self.labels) == label)  # the fault

    def __iter__(self):
        for _ in range(len(self)):
            batch = []
            for label in random.sample(self.known, self.classes):
                batch += random.choices(self.members(label).tolist(), k=self.each)
            yield batch


class Products(Pipeline):
    """sung-yeon-kim/Proxy-Anchor-CVPR2020#26: a sampler remakes an array of labels per class."""

    step_s = 0.025

    def __init__(self, fixed=False):
        from torchvision import transforms

        super().__init__(fixed)
        self.folder = generated("round4-products", write_products)
        rows = [line.split() for line in (self.folder / "train.txt").read_text().splitlines()]
        self.labels, self.names = [int(row[0]) for row in rows], [row[1] for row in rows]
        self.transform = transforms.Compose(
            [
                transforms.RandomResizedCrop(64),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
            ]
        )

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        from PIL import Image

        image = Image.open(self.folder / self.names[index]).convert("RGB")
        return self.transform(image), self.labels[index]

    def loader(self):
        return loader_of(self, 1, batch_sampler=FewOfEach(self.labels, self.fixed))


def write_fields(folder):
    rng = np.random.default_rng(2)
    for country in ("north", "south", "west"):
        histograms = rng.random((400, 32, 32, 9), dtype=np.float32)
        np.savez(folder / f"{country}-bands.npz", data=histograms)
        np.savez(folder / f"{country}-yields.npz", data=rng.gamma(3, size=400))


class Harvests(Pipeline):
    """torchgeo/torchgeo#1754: a whole array is read out of its archive for each sample."""

    step_s = 0.01

    def __init__(self, fixed=False):
        super().__init__(fixed)
        self.folder = generated("round4-fields", write_fields)
        countries = ("north", "south", "west")
        self.counties = [(country, row) for country in countries for row in range(400)]
        if fixed:
            kinds = itertools.product(countries, ("bands", "yields"))
            self.arrays = {key: np.load(self.path(*key))["data"] for key in kinds}

    def __len__(self):
        return len(self.counties)

    def path(self, country, kind):
        return self.folder / f"{country}-{kind}.npz"

    def lookup(self, country, kind, row):
        if self.fixed:
            return self.arrays[country, kind][row]
        with np.load(self.path(country, kind)) as archive:  # the fault
            return archive["data"][row].copy()  # the fault

    def __getitem__(self, index):
        country, row = self.counties[index]
        bands = torch.from_numpy(self.lookup(country, "bands", row)).permute(2, 0, 1)
        bands = (bands - bands.mean((1, 2), keepdim=True)) / bands.std((1, 2), keepdim=True)
        bands = bands.roll(random.randint(-2, 2), 2) + 0.02 * torch.randn(bands.shape)
        return bands, np.float32(self.lookup(country, "yields", row))

    def loader(self):
        return loader_of(self, 8, shuffle=True)


# Video and robot recordings


def write_cameras(folder):
    import av

    rng = np.random.default_rng(3)
    for episode, camera in itertools.product(range(8), ("wrist", "left", "right")):
        scene = picture(rng, 144, 256)
        with av.open(str(folder / f"{episode}-{camera}.mp4"), "w") as container:
            stream = container.add_stream("mpeg4", rate=15)
            stream.height, stream.width, stream.codec_context.gop_size = 144, 256, 4
            for step in range(64):
                frame = av.VideoFrame.from_ndarray(np.roll(scene, 2 * step, 1), format="rgb24")
                container.mux(stream.encode(frame))
            container.mux(stream.encode())


class Cameras(Pipeline):
    """NVIDIA/cosmos-framework#219: colours are jittered before two of three views are shrunk."""

    step_s = 0.015

    def __init__(self, fixed=False):
        from torchvision.transforms import v2

        super().__init__(fixed)
        self.folder = generated("round4-cameras", write_cameras)
        self.clips = [(episode, start) for episode in range(8) for start in range(0, 56, 4)]
        self.reframe = v2.Compose([v2.RandomCrop((136, 244)), v2.Resize((144, 256))])
        self.jitter = v2.ColorJitter(0.3, 0.4, 0.5, 0.08)

    def __len__(self):
        return 20 * len(self.clips)

    def frames(self, episode, camera, start, count=8):
        import av

        with av.open(str(self.folder / f"{episode}-{camera}.mp4")) as container:
            stream = container.streams.video[0]
            stream.thread_count = 1
            container.seek(int(start / stream.average_rate / stream.time_base), stream=stream)
            decoded = itertools.islice(container.decode(stream), count)
            pixels = np.stack([frame.to_ndarray(format="rgb24") for frame in decoded])
        return torch.from_numpy(pixels).permute(0, 3, 1, 2)

    def mosaic(self, views):
        views = self.reframe(views).contiguous() / 255
        if not self.fixed:
            views = self.jitter(views)  # the fault
        wrist, *outside = views.chunk(3)
        small = [functional.interpolate(view, scale_factor=0.5) for view in outside]
        tiled = torch.cat([wrist, torch.cat(small, dim=3)], dim=2)
        if self.fixed:
            tiled = self.jitter(tiled)
        return tiled

    def __getitem__(self, index):
        episode, start = self.clips[index % len(self.clips)]
        views = [self.frames(episode, camera, start) for camera in ("wrist", "left", "right")]
        return (self.mosaic(torch.cat(views)) * 255).byte(), episode

    def loader(self):
        return loader_of(self, 1, shuffle=True)


def write_episodes(folder):
    import datasets

    rng, count = np.random.default_rng(4), 3000
    stills = [{"bytes": jpeg(picture(rng, 120, 160)), "path": None} for _ in range(100)]
    joints = datasets.List(datasets.Value("float32"), length=7)
    features = {"front": datasets.Image(), "top": datasets.Image()}
    features |= {"state": joints, "action": joints}
    columns = {key: [stills[i] for i in rng.integers(100, size=count)] for key in ("front", "top")}
    columns |= {key: rng.normal(size=(count, 7)).tolist() for key in ("state", "action")}
    datasets.disable_progress_bars()
    datasets.Dataset.from_dict(columns, datasets.Features(features)).save_to_disk(folder / "steps")


def as_tensors(columns):
    from torchvision.transforms.functional import to_tensor

    return {
        key: [to_tensor(v) if key in ("front", "top") else torch.tensor(v) for v in values]
        for key, values in columns.items()
    }


class Demonstrations(Pipeline):
    """huggingface/lerobot#4392: fetching the next actions decodes the pictures in those rows."""

    step_s = 0.025
    horizon, episode_length = 50, 150

    def __init__(self, fixed=False):
        import datasets
        from torchvision import transforms

        super().__init__(fixed)
        folder = generated("round4-episodes", write_episodes)
        self.steps = datasets.load_from_disk(str(folder / "steps")).with_transform(as_tensors)
        self.crop = transforms.RandomCrop((112, 144))
        if fixed:
            self.actions = self.steps.select_columns("action").with_transform(as_tensors)

    def __len__(self):
        return len(self.steps)

    def upcoming(self, index):
        last = (index // self.episode_length + 1) * self.episode_length - 1
        rows = [min(index + ahead, last) for ahead in range(self.horizon)]
        is_padding = torch.arange(self.horizon) + index > last
        if self.fixed:
            return torch.stack(self.actions[rows]["action"]), is_padding
        return torch.stack(self.steps[rows]["action"]), is_padding  # the fault

    def __getitem__(self, index):
        sample = self.steps[index]
        sample["action"], sample["is_padding"] = self.upcoming(index)
        for camera in ("front", "top"):
            sample[camera] = self.crop(sample[camera]) * 2 - 1
        return sample

    def loader(self):
        return loader_of(self, 8, shuffle=True)


# Audio


def write_readings(folder):
    import soundfile

    rng = np.random.default_rng(5)
    for number in range(400):
        seconds = np.arange(int(rng.uniform(1, 2.5) * 22_050)) / 22_050
        wave = rng.normal(0.3 * np.sin(2 * np.pi * rng.uniform(90, 400) * seconds), 0.02)
        soundfile.write(folder / f"{number}.flac", wave, 22_050)


class Resampler:
    """Changes the rate of a wave with a bank of windowed sinc filters, one for each phase."""

    def __init__(self, source, target, crossings=6):
        common = math.gcd(source, target)
        self.down, self.up = source // common, target // common
        cutoff = 0.99 * min(self.down, self.up)
        self.margin = math.ceil(crossings * self.down / cutoff)
        taps = torch.arange(-self.margin, self.margin + self.down).double() / self.down
        phases = torch.arange(self.up).double()[:, None] / self.up
        offsets = ((taps - phases) * cutoff).clamp(-crossings, crossings)
        window = torch.cos(offsets * math.pi / (2 * crossings)) ** 2
        self.filters = (torch.sinc(offsets) * window * cutoff / self.down).float()

    def __call__(self, wave):
        padded = functional.pad(wave, (self.margin, self.margin + self.down))
        blocks = padded.unfold(0, self.filters.shape[1], self.down)
        return (blocks @ self.filters.T).flatten()[: len(wave) * self.up // self.down]


kept_resampler = functools.cache(Resampler)


class Readings(Pipeline):
    """lhotse-speech/lhotse#657: the resampling filters are worked out anew for each recording."""

    step_s = 0.02

    def __init__(self, fixed=False):
        super().__init__(fixed)
        self.paths = sorted(generated("round4-readings", write_readings).iterdir())
        self.window = torch.hann_window(400)
        self.bands = (1 - (torch.arange(201) / 2.5 - torch.arange(80)[:, None]).abs()).relu()

    def __len__(self):
        return 20 * len(self.paths)

    def resample(self, wave, rate):
        if self.fixed:
            return kept_resampler(rate, 16_000)(wave)
        resampler = Resampler(rate, 16_000)  # the fault
        return resampler(wave)

    def __getitem__(self, index):
        import soundfile

        wave, rate = soundfile.read(self.paths[index % len(self.paths)], dtype="float32")
        wave = self.resample(torch.from_numpy(wave), rate) * random.uniform(0.5, 1.5)
        power = torch.stft(wave, 400, 160, window=self.window, return_complex=True).abs() ** 2
        features = (self.bands @ power + 1e-6).log().T
        start = random.randrange(70)
        features[:, start : start + 10] = 0
        return features

    def collate(self, samples):
        return pad_sequence(samples, batch_first=True), torch.tensor(list(map(len, samples)))

    def loader(self):
        return loader_of(self, 16, shuffle=True, collate_fn=self.collate)


# Sequences of tokens

RESIDUES = "ACDEFGHIKLMNPQRSTVWY"


def write_proteins(folder):
    rng = random.Random(6)
    for shard in range(8):
        with gzip.open(folder / f"{shard}.fasta.gz", "wt", compresslevel=1) as file:
            for number in range(2000):
                chain = "".join(rng.choices(RESIDUES, k=rng.randint(150, 700)))
                print(f">protein{shard}_{number}", chain, sep="\n", file=file)


class Alphabet:
    """A tokenizer with one token for each residue."""

    def __init__(self, fixed):
        self.fixed = fixed
        self.roles = {role: f"<{role}>" for role in ("cls", "pad", "eos", "unk", "mask")}
        self.ids = {token: i for i, token in enumerate([*self.roles.values(), *RESIDUES])}

    def id_of(self, token):
        return self.ids.get(token, 3)

    @property
    def special_ids(self):
        return [self.id_of(token) for token in dict.fromkeys(self.roles.values())]

    def encode(self, chain):
        return [self.id_of(token) for token in ("<cls>", *chain, "<eos>")]

    def special_mask(self, ids):
        if self.fixed:
            special = set(self.special_ids)
            return [token in special for token in ids]
        return [token in self.special_ids for token in ids]  # the fault


class Proteins(Pipeline, IterableDataset):
    """huggingface/transformers#47424: the list of special ids is rebuilt for every token."""

    step_s = 0.015

    def __init__(self, fixed=False):
        super().__init__(fixed)
        self.shards = sorted(generated("round4-proteins", write_proteins).iterdir())
        self.alphabet = Alphabet(fixed)

    def __iter__(self):
        worker = get_worker_info()
        shards = self.shards[worker.id :: worker.num_workers] if worker else self.shards
        for shard in random.sample(shards, len(shards)):
            with gzip.open(shard, "rt") as lines:
                for line in lines:
                    if not line.startswith(">"):
                        chain = line.strip()
                        start = random.randint(0, max(0, len(chain) - 510))
                        yield torch.tensor(self.alphabet.encode(chain[start : start + 510]))

    def collate(self, samples):
        ids = pad_sequence(samples, True, self.alphabet.id_of("<pad>"))
        special = torch.tensor([self.alphabet.special_mask(row) for row in ids.tolist()])
        hidden = (torch.rand(ids.shape) < 0.15) & ~special
        return ids.masked_fill(hidden, self.alphabet.id_of("<mask>")), ids.where(hidden, -100)

    def loader(self):
        return loader_of(self, 96, collate_fn=self.collate)


# Tables and graphs


def write_cells(folder):
    from scipy import sparse

    rng, cells, genes, each = np.random.default_rng(7), 50_000, 2000, 200
    columns = rng.integers(10, size=(cells, each)) + np.arange(0, genes, 10)
    counts = rng.integers(1, 9, cells * each).astype(np.float32)
    starts = np.arange(cells + 1, dtype=np.int32) * each
    matrix = sparse.csr_matrix((counts, columns.ravel().astype(np.int32), starts), (cells, genes))
    sparse.save_npz(folder / "counts.npz", matrix.tocsc(), compressed=False)
    np.save(folder / "donors.npy", rng.integers(12, size=cells))


class Cells(Pipeline):
    """cellgeni/sceasy#69: batches of rows are cut from a sparse matrix that is kept by columns."""

    step_s = 0.012

    def __init__(self, fixed=False):
        from scipy import sparse

        super().__init__(fixed)
        folder = generated("round4-cells", write_cells)
        self.counts = sparse.load_npz(folder / "counts.npz")  # the fault
        if fixed:
            self.counts = self.counts.tocsr()
        self.donors = np.load(folder / "donors.npy")

    def __len__(self):
        return len(self.donors)

    def __getitem__(self, rows):
        counts = self.counts[rows].toarray()  # the fault
        depth = counts.sum(axis=1, keepdims=True)
        levels = np.log1p(counts / depth * 1e4)
        return {"counts": counts, "levels": levels, "donor": self.donors[rows]}

    def loader(self):
        order = torch.utils.data.RandomSampler(self)
        batches = torch.utils.data.BatchSampler(order, 128, drop_last=True)
        return DataLoader(self, batch_size=None, sampler=batches)


def write_networks(folder):
    rng, networks = np.random.default_rng(8), []
    for _ in range(500):
        size = int(rng.integers(100, 260))
        edges = rng.integers(size, size=(5 * size, 2))
        networks.append((rng.random((size, 16), dtype=np.float32), edges, rng.integers(40)))
    (folder / "networks.pickle").write_bytes(pickle.dumps(networks))


class Topology:
    """A graph as dictionaries of neighbours, with attributes on each edge."""

    def __init__(self, size, edges):
        self.neighbours = {node: {} for node in range(size)}
        for number, (a, b) in enumerate(edges.tolist()):
            self.neighbours[a][b] = self.neighbours[b][a] = {"number": number, "weight": 1.0}

    def degrees(self):
        return np.array([len(others) for others in self.neighbours.values()], np.float32)


class Networks(Pipeline):
    """snap-stanford/deepsnap#51: graph objects that the model never uses ride in each batch."""

    step_s = 0.02

    def __init__(self, fixed=False):
        super().__init__(fixed)
        path = generated("round4-networks", write_networks) / "networks.pickle"
        self.graphs = []
        for features, edges, motifs in pickle.loads(path.read_bytes()):
            graph = Topology(len(features), edges)
            nodes = torch.from_numpy(np.column_stack([features, np.log1p(graph.degrees())]))
            edges, motifs = torch.from_numpy(edges), torch.tensor([motifs])
            self.graphs.append({"graph": graph, "nodes": nodes, "edges": edges, "motifs": motifs})

    def __len__(self):
        return 20 * len(self.graphs)

    def __getitem__(self, index):
        sample = dict(self.graphs[index % len(self.graphs)])
        sample["edges"] = sample["edges"][torch.rand(len(sample["edges"])) > 0.1]
        sample["nodes"] = functional.dropout(sample["nodes"], 0.1)
        return sample

    def collate(self, samples):
        batch = {key: [sample[key] for sample in samples] for key in samples[0]}  # the fault
        if self.fixed:
            del batch["graph"]
        sizes = torch.tensor([len(nodes) for nodes in batch["nodes"]])
        starts = sizes.cumsum(0) - sizes
        batch["edges"] = [e + start for e, start in zip(batch["edges"], starts, strict=True)]
        for key, values in batch.items():
            if torch.is_tensor(values[0]):
                batch[key] = torch.cat(values)
        return batch | {"owner": torch.repeat_interleave(sizes)}

    def loader(self):
        return loader_of(self, 32, shuffle=True, collate_fn=self.collate)


# Volumes


def write_scans(folder, suffix):
    import nibabel

    rng = np.random.default_rng(9)
    x, y, z = np.ogrid[:160, :160, :96]
    for number in range(8):
        a, b, c = rng.integers(60, 100), rng.integers(60, 100), rng.integers(36, 60)
        organ = (x - a) ** 2 + (y - b) ** 2 + (z - c) ** 2 < 30**2
        density = rng.integers(-60, 60, organ.shape, dtype=np.int16) + organ * np.int16(200)
        for kind, voxels in (("ct", density), ("mask", organ.astype(np.uint8))):
            nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), folder / f"{number}{kind}{suffix}")


def scans(suffix):
    return generated(f"round4-scans{suffix}", functools.partial(write_scans, suffix=suffix))


class Slices(Pipeline):
    """kaiko-ai/eva#705: each slice of a gzipped scan is reached by unpacking all before it."""

    step_s = 0.025

    def __init__(self, fixed=False):
        super().__init__(fixed)
        self.suffix = ".nii" if fixed else ".nii.gz"  # the fault
        self.folder = scans(self.suffix)
        self.slices = list(itertools.product(range(8), range(96)))

    def __len__(self):
        return 10 * len(self.slices)

    def read(self, number, kind, depth):
        import nibabel

        scan = nibabel.load(self.folder / f"{number}{kind}{self.suffix}")
        plane = scan.dataobj[:, :, depth]  # the fault
        return torch.from_numpy(plane.astype(np.float32))[None, None]

    def __getitem__(self, index):
        number, depth = self.slices[index % len(self.slices)]
        image = self.read(number, "ct", depth).clamp(-160, 240) / 200
        image = functional.interpolate(image, 224, mode="bilinear")[0]
        mask = functional.interpolate(self.read(number, "mask", depth), 224)[0, 0].byte()
        if random.random() < 0.5:
            image, mask = image.flip(-1), mask.flip(-1)
        return image, mask

    def loader(self):
        return loader_of(self, 8, shuffle=True)


class Patches(Pipeline, IterableDataset):
    """TorchIO-project/torchio#1305: the whole subject is copied for each small patch."""

    step_s = 0.012
    side, per_subject = 20, 96

    def __init__(self, fixed=False):
        super().__init__(fixed)
        self.folder = scans(".nii")

    def subject(self, number):
        import nibabel

        ct, mask = (nibabel.load(self.folder / f"{number}{kind}.nii") for kind in ("ct", "mask"))
        density = torch.from_numpy(ct.get_fdata(dtype=np.float32))
        density = (density - density.mean()) / density.std() * random.uniform(0.9, 1.1)
        images = {"ct": density, "mask": torch.from_numpy(np.array(mask.dataobj))}
        return {"images": images, "affine": ct.affine, "number": number}

    def crop(self, subject, corner):
        if self.fixed:
            patch = {"images": {}, "affine": subject["affine"].copy(), "number": subject["number"]}
        else:
            patch = copy.deepcopy(subject)  # the fault
        window = tuple(slice(start, start + self.side) for start in corner)
        for name, image in subject["images"].items():
            patch["images"][name] = image[window].clone()
        patch["affine"][:3, 3] += patch["affine"][:3, :3] @ corner
        return patch

    def __iter__(self):
        worker = get_worker_info()
        numbers = range(worker.id, 8, worker.num_workers) if worker else range(8)
        for _repeat in range(20):
            for number in random.sample(numbers, len(numbers)):
                subject = self.subject(number)
                shape = subject["images"]["ct"].shape
                for _ in range(self.per_subject):
                    patch = self.crop(subject, [random.randint(0, n - self.side) for n in shape])
                    patch["images"]["ct"] += 0.05 * torch.randn((self.side,) * 3)
                    yield patch

    def loader(self):
        return loader_of(self, 32)
