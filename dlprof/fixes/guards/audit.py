"""Makes a sample again from the unfixed dataset, with the same random state, and compares."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import default_collate

from dlprof.fixes.base import Collated, Read
from dlprof.fixes.fixed_loader import plain_read
from dlprof.fixes.state import native_opens
from dlprof.instrument.objects.generators import RandomStates
from dlprof.instrument.objects.pieces import pieces_of
from dlprof.wire.recordings import Piece

# With fixes that are only close, a field of this size may be an image, and only its form counts.
IMAGE_BYTES = 1024


@dataclass(frozen=True)
class Audit:
    """One sample as the fixes made it, with the random states that are needed to make it again."""

    index: Any
    random_states: list[Any]
    pieces: list[Piece]
    is_collated: bool
    is_batched: bool
    is_exact: bool

    @classmethod
    def of(
        cls,
        read: Read,
        dataset: Any,
        index: Any,
        states: list[Any],
        is_batched: bool,
        is_exact: bool,
    ) -> "Audit":
        with RandomStates([dataset]).rewound_to(states):
            samples = read([index])
        is_collated = type(samples) is Collated
        found = _pieces(samples.batch if is_collated else samples, is_exact)
        return cls(index, states, found, is_collated, is_batched, is_exact)

    def passes(self, dataset: Any) -> bool | None:
        """Return whether the unfixed dataset gives this sample, or None if it is not repeatable."""
        if self._plain(dataset) == self.pieces:
            return True
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # as in a worker: sums are rounded by how they are shared out
        try:
            first = self._plain(dataset)
            return first == self.pieces or (False if first == self._plain(dataset) else None)
        finally:
            torch.set_num_threads(threads)

    def _plain(self, dataset: Any) -> list[Piece]:
        with RandomStates([dataset]).rewound_to(self.random_states):
            samples = plain_read(dataset, self.is_batched)([self.index])
        return _pieces(default_collate(samples) if self.is_collated else samples, self.is_exact)


def try_in_fork(
    dataset: Any, indices: list[Any], states: list[Any], is_batched: bool
) -> native_opens.ForkResult:
    """Test in a fork whether these samples are repeatable, and whether they open files unseen."""
    generators = RandomStates([dataset])

    def make() -> list[Piece]:
        torch.set_num_threads(1)  # a fork has none of the pool's threads
        generators.rewind(states)
        return _pieces(plain_read(dataset, is_batched)(indices), is_exact=True)

    return native_opens.try_in_fork(make)


def _pieces(samples: Any, is_exact: bool) -> list[Piece]:
    samples = copy.deepcopy(samples)  # copying computes the pixels of deferred images
    return [
        piece if is_exact or piece.bytes < IMAGE_BYTES else piece._replace(checksum=None)
        for piece, _ in pieces_of(samples, 1)
    ]
