"""Reads, restores and reseeds the random generators that a worker's dataset can draw from."""

import pickle
import random
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import numpy as np
import torch

from dlprof.instrument.objects.holdings import find_assignment
from dlprof.instrument.objects.walk import children, reachable
from dlprof.records import schema

MAX_GENERATORS = 16


class RandomGenerators:
    """Detects which random generators are used after its creation, without drawing from them."""

    def __init__(self, roots: list[Any]) -> None:
        self._named: dict[str, Any] = {
            "random": random,
            "numpy.random": np.random,
            "torch's global generator": torch.default_generator,
        }
        self._owners: dict[str, type] = {}
        for name, generator, owner in generators_near(roots):
            if len(self._named) < MAX_GENERATORS and generator not in self._named.values():
                self._named[name], self._owners[name] = generator, owner
        self._before = {name: _read(each)[0] for name, each in self._named.items()}

    def used(self) -> list[schema.GeneratorState]:
        """Return the generators that were used, with their first state and present stream."""
        now = {name: _read(each) for name, each in self._named.items()}
        used: list[schema.GeneratorState] = [
            {"name": name, "state": self._before[name], "stream": stream}
            for name, (state, stream) in now.items()
            if state != self._before[name]
        ]
        for each in used:
            if frame := find_assignment(
                self._owners.get(each["name"]), each["name"].rpartition(".")[2]
            ):
                each["frame"] = frame
        return used

    def owned_and_used(self) -> list[str]:
        """Return the names of the used generators that are not global. Workers reseed none."""
        return [each["name"] for each in self.used() if each["name"] in self._owners]


class RandomStates:
    """Saves and restores the states of the global generators and of those near some roots."""

    def __init__(self, roots: list[Any]) -> None:
        self.owned = generators_of(roots)
        self._generators: list[Any] = [random, np.random, torch.default_generator, *self.owned]

    def mark(self) -> list[Any]:
        return list(map(state_of, self._generators))

    def rewind(self, mark: list[Any]) -> None:
        for generator, state in zip(self._generators, mark, strict=False):
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            elif isinstance(generator, torch.Generator):
                generator.set_state(torch.from_numpy(state))
            else:
                (getattr(generator, "setstate", None) or generator.set_state)(state)

    @contextmanager
    def rewound_to(self, mark: list[Any]) -> Iterator[None]:
        """Rewind the generators to `mark` for the block, and restore them afterwards."""
        before = self.mark()
        self.rewind(mark)
        try:
            yield
        finally:
            self.rewind(before)

    def has_moved(self, mark: list[Any]) -> bool:
        return pickle.dumps(mark) != pickle.dumps(self.mark())


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    return (getattr(generator, "getstate", None) or generator.get_state)()


def reseed(seed: int, others: Iterable[Any] = ()) -> None:
    """Seed the global generators, and `others`, with `seed`."""
    for generator in (random, np.random, torch.default_generator, *others):
        reseed_one(generator, seed)


def reseed_one(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif seed >> 32 and not hasattr(generator, "getstate"):  # NumPy's old kind takes 32-bit words
        generator.seed(divmod(seed, 1 << 32))
    else:
        generator.seed(seed)


def generators_of(roots: list[Any]) -> list[Any]:
    return [generator for _, generator, _ in generators_near(roots)]


def generators_near(roots: list[Any]) -> Iterator[tuple[str, Any, type]]:
    """Yield the name, generator and holder's class for each reference to a reachable generator."""
    # Not at import: NumPy's import of `secrets` could run a script's own secrets.py.
    kinds = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
    for holder, _ in reachable(roots):
        for name, child in children(holder):
            if issubclass(type(child), kinds) and type(child) is not random.SystemRandom:
                owner = "" if type(holder) is FunctionType else f"{type(holder).__name__}."
                yield f"{owner}{name or 'generator'}", child, type(holder)


def _read(generator: Any) -> tuple[int, int]:
    """Return checksums of the whole state and of its stream, which a few draws leave unchanged."""
    if isinstance(generator, torch.Generator):
        whole, stream = generator.get_state().numpy().tobytes(), generator.initial_seed()
        return zlib.crc32(whole), _checksum(stream)
    if hasattr(generator, "getstate"):
        words = generator.getstate()[1]
        return _checksum(words), _checksum(words[:-1])
    is_new = isinstance(generator, np.random.Generator)
    state = generator.bit_generator.state if is_new else generator.get_state(legacy=False)
    parts = {name: np.asarray(part).tolist() for name, part in state["state"].items()}
    return _checksum(parts), _checksum(parts.get("inc") or parts.get("key") or parts)


def _checksum(value: Any) -> int:
    return zlib.crc32(repr(value).encode())
