"""Random choices that depend on the seed, the epoch and the sample, and on nothing else."""

import numpy as np


class Seeded:
    """A base for seeded datasets. The epoch is in shared memory, to reach persistent workers."""

    def __init__(self, seed: int) -> None:
        import torch

        self._seed = seed
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()

    def set_epoch(self, epoch: int) -> None:
        self._epoch.fill_(epoch)

    @property
    def epoch(self) -> int:
        return int(self._epoch)

    def generator(self, sample: int) -> np.random.Generator:
        return np.random.default_rng([self._seed, self.epoch, sample])
