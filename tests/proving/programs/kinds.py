"""Scripts of other shapes: `python kinds.py KIND [CHANGE...]`."""

import sys

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, get_worker_info

kind, *changes = sys.argv[1:]
has = changes.__contains__
rows = torch.arange(1500.0 if has("long") else 120.0)[:, None].repeat(1, 4)
labels = torch.arange(len(rows)) % 7
WORKERS = 2 if has("workers") else 0


def consume(loader, epochs=2):
    for _ in range(epochs):
        for _batch in loader:
            pass


def own_iter():
    class Scaling(DataLoader):
        def __iter__(self):
            for x, y in super().__iter__():
                yield x * (3 if has("wrong") else 2), y

    consume(Scaling(TensorDataset(rows, labels), 8))


def validation():
    train_loader = DataLoader(TensorDataset(rows, labels), 40, shuffle=True)
    val_loader = DataLoader(TensorDataset(rows + has("wrong"), labels), 40)
    if has("peek"):
        next(iter(train_loader))
    for _ in range(2):
        consume(train_loader, 1)
        with torch.no_grad():
            consume(val_loader, 1)


def relisted():
    """As when a folder is listed in another order."""
    order = torch.arange(len(rows)).flip(0) if has("reversed") else torch.arange(len(rows))
    wrong = has("wrong") * (order == 17)
    consume(DataLoader(TensorDataset(rows[order], labels[order] + wrong), 8, shuffle=True))


def unshuffled():
    consume(DataLoader(TensorDataset(rows, labels), 8, shuffle=not has("in_order")))


class Sentences(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        numbers = range(64)[worker.id :: worker.num_workers] if worker else range(64)
        for number in numbers:
            yield torch.full((1 + number % 5,), number + 1)


def pad(samples):
    return torch.nn.utils.rnn.pad_sequence(samples, batch_first=True)


def padded_stream():
    consume(DataLoader(Sentences(), 4, num_workers=WORKERS, collate_fn=pad))


class Noisy(TensorDataset):
    def __getitem__(self, index):
        if has("lazy") and not hasattr(self, "rng"):
            self.rng = np.random.default_rng(torch.initial_seed())
        if has("in_place"):
            return rows[index].mul_(2)
        if has("cached") and index in cache:
            return cache[index]
        cache[index] = rows[index] * 2 + (
            0 if has("exact") else getattr(self, "rng", np.random).random()
        )
        return cache[index]


cache = {}


def noisy():
    init = np.random.seed if has("reseeded") else None
    consume(DataLoader(Noisy(rows), 8, num_workers=WORKERS, worker_init_fn=init))


class Curriculum(TensorDataset):
    epoch = 0

    def __getitem__(self, index):
        return rows[index] + self.epoch


def curriculum():
    loader = DataLoader(Curriculum(rows), 8, num_workers=1, persistent_workers=has("persistent"))
    for loader.dataset.epoch in range(2):
        consume(loader, 1)


def reshuffled():
    order = torch.randperm(len(rows)).tolist() if has("once") else None
    consume(DataLoader(TensorDataset(rows, labels), 8, shuffle=not order, sampler=order))


class Batches:
    """It draws as soon as it is begun, and has no length."""

    def __iter__(self):
        if not (has("once") and hasattr(self, "drawn")):
            self.drawn = np.random.permutation(120)[:64].reshape(4 if has("larger") else 16, -1)
        return iter(self.drawn if has("arrays") else self.drawn.tolist())


def subsets():
    consume(DataLoader(Noisy(rows), batch_sampler=Batches(), num_workers=WORKERS))


def draw():
    return rows[np.random.randint(120, size=8) // (2 if has("wrong") else 1)]


def function():
    for _ in range(40):
        draw()


globals()[kind]()
