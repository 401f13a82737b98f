"""Keeps the order of an epoch's batches across a change of workers."""

import copy
from collections.abc import Iterator
from itertools import chain, count, islice, tee
from typing import Any

import numpy as np
import torch

from dlprof.instrument.core.proxies import SamplerProxy
from dlprof.instrument.objects.generators import RandomStates
from dlprof.instrument.objects.walk import fields


class Order(SamplerProxy):
    """Stands in for a sampler, and remembers the batches that were drawn but not yet used."""

    def __init__(self, sampler: Any) -> None:
        super().__init__(sampler, fields(sampler))
        self.unused: dict[int, Any] = {}  # batches of indices, by torch's task number
        self._leftover: Iterator[Any] | None = None

    def __len__(self) -> int:
        return len(self.proxied)

    def __iter__(self) -> Iterator[Any]:
        self.unused = {}
        self.rest: Iterator[Any] = iter(self._leftover or self.proxied)
        return map(self.unused.setdefault, count(), self.rest)

    def follow(self, earlier: "Order | None") -> None:
        """Make the next iteration resume where `earlier` stopped, or begin an epoch if None."""
        self._leftover = None if earlier is None else chain(earlier.unused.values(), earlier.rest)


class SamplerLookahead:
    """Lets workers run ahead in a copy of a sampler.

    The script's own sampler is still read one batch at a time, so it keeps its position and shows
    any change.
    """

    def __init__(self, order: Order) -> None:
        """Take over `order`, which must have been started and have yielded nothing yet."""
        self._own = order.rest
        order.rest, self._planned = tee(self._rehearse(order.proxied))

    def _rehearse(self, sampler: Any) -> Iterator[Any]:
        """Yield from a copy of `sampler`, which must make all its global draws at its start."""
        generators = RandomStates([])
        with generators.rewound_to(generators.mark()):
            ahead = iter(_copy_of(sampler))
            first = list(islice(ahead, 1))
        self._own = chain(list(islice(self._own, 1)), self._own)
        yield from chain(first, ahead)

    def confirm(self, order: Order) -> bool:
        """Return whether the next batch is as planned. If not, give `order` the true batches."""
        planned = list(islice(self._planned, 1))
        wanted = list(islice(self._own, 1))
        if len(planned) == len(wanted) and all(map(_are_equal, planned, wanted)):
            return True
        order.unused, order.rest = {}, chain(wanted, self._own)
        return False


def _copy_of(sampler: Any) -> Any:
    """Copy a sampler and its generators, sharing the dataset and any list of indices."""
    own = fields(duplicate := copy.copy(sampler))
    for name, value in own.items():
        if isinstance(value, torch.Generator):
            own[name] = torch.Generator(value.device).set_state(value.get_state())
        elif name in ("sampler", "batch_sampler", "proxied"):
            own[name] = _copy_of(value)
    return duplicate


def _are_equal(ours: Any, theirs: Any) -> bool:
    if type(ours) is list and type(theirs) is list and all(type(each) is int for each in ours):
        return ours == theirs
    return ours is theirs or np.array_equal(ours, theirs)
