"""The state of the random generators that a worker's dataset can draw from."""

import pickle
import random
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
import torch

from dlprof.probes.holdings import made_at
from dlprof.probes.search import children, reachable
from dlprof.records import schema

MAX_GENERATORS = 16


class Generators:
    """Reading a state draws nothing."""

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
        """Those drawn from since: the state they began in, and the stream they are in now."""
        now = {name: _read(each) for name, each in self._named.items()}
        used: list[schema.GeneratorState] = [
            {"name": name, "state": self._before[name], "stream": stream}
            for name, (state, stream) in now.items()
            if state != self._before[name]
        ]
        for each in used:
            if frame := made_at(self._owners.get(each["name"]), each["name"].rpartition(".")[2]):
                each["frame"] = frame
        return used

    def owned_and_used(self) -> list[str]:
        """Workers reseed the global ones, and none of these."""
        return [each["name"] for each in self.used() if each["name"] in self._owners]


class Marker:
    """Marks the state of the global generators and of those near some roots, to return to it."""

    def __init__(self, roots: list[Any]) -> None:
        owned = (generator for _, generator, _ in generators_near(roots))
        self._generators = [random, np.random, torch.default_generator, *owned]

    def mark(self) -> list[Any]:
        return list(map(_rewinder, self._generators))

    def rewind(self, mark: list[Any]) -> None:
        for rewind in mark:
            rewind()

    def has_moved(self, mark: list[Any]) -> bool:
        return _as_bytes(mark) != _as_bytes(self.mark())


def _as_bytes(mark: list[Any]) -> bytes:
    states = (each.args[-1] for each in mark)
    return pickle.dumps([each.numpy() if torch.is_tensor(each) else each for each in states])


def generators_near(roots: list[Any]) -> Iterator[tuple[str, Any, type]]:
    """With their names and their holders' classes, once for each holder."""
    # Not at import: NumPy's import of `secrets` could run a script's own secrets.py.
    kinds = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
    for holder, _ in reachable(roots):
        for name, child in children(holder):
            if issubclass(type(child), kinds) and type(child) is not random.SystemRandom:
                owner = "" if type(holder) is FunctionType else f"{type(holder).__name__}."
                yield f"{owner}{name or 'generator'}", child, type(holder)


def _rewinder(generator: Any) -> Callable[[], object]:
    """Calling it puts the generator back in the state that it has now."""
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if hasattr(generator, "getstate"):
        return partial(generator.setstate, generator.getstate())
    return partial(generator.set_state, generator.get_state())


def _read(generator: Any) -> tuple[int, int]:
    """Checksums of the whole state, and of the part that a few draws leave but a reseed changes."""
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
