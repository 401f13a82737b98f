"""Gives the global generators the plan's seed. A script's own seeds come later, and so win."""

import functools
import os
import zlib
from collections.abc import Callable
from importlib import import_module
from typing import Any

from dlprof.instrument.script.recording import plan

# Launchers tell a process its place by some of these. Lightning's leaves its first one untold.
PLACES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "NODE_RANK", "LOCAL_RANK")
# By module: the function that seeds it, and the one that returns its state.
FUNCTIONS = {
    "random": ("seed", "getstate"),
    "numpy.random": ("seed", "get_state"),
    "torch": ("manual_seed", "initial_seed"),
}
_seeded: dict[str, str] = {}  # the state in which each module was left


def seed_for(*place: object) -> int:
    return zlib.crc32(repr((plan().seed, *place)).encode())


def attach(module: str) -> None:
    """Seed `module`, just after its import. Each rank gets its own seed, as unseeded ones would."""
    _seed(module)
    if module == "torch":
        spawn: Any = import_module("torch.multiprocessing.spawn")
        spawn._wrap = _with_own_seeds(spawn._wrap)


def _seed(module: str, spawned: int = 0) -> None:
    place = [os.environ.get(name, "0") for name in PLACES]
    place = place[:1] if "RANK" in os.environ else place
    ranks = [int(each) if each.isdigit() else each for each in (*place, str(spawned))]
    while ranks and not ranks[-1]:
        ranks.pop()
    getattr(import_module(module), FUNCTIONS[module][0])(seed_for(*ranks))
    _seeded[module] = _state(module)


def _state(module: str) -> str:
    return repr(getattr(import_module(module), FUNCTIONS[module][1])())


def _with_own_seeds(start_rank: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the entry of `mp.spawn`'s ranks, which learn their number only from its arguments."""

    @functools.wraps(start_rank)
    def start(function: Any, rank: int, *rest: Any) -> Any:
        process = import_module("multiprocessing").current_process()
        is_fresh = type(process).__name__ != "ForkProcess"
        for module in [each for each in _seeded if is_fresh and _seeded[each] == _state(each)]:
            _seed(module, rank)
        return start_rank(function, rank, *rest)

    return start
