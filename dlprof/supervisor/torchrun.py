"""This process's place in a job that torchrun started."""

import json
import os
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from dlprof.errors import ConfigError
from dlprof.supervisor.bindings import Binding, are_in_use, exchanged
from dlprof.supervisor.processes.launch import child_environment, python_module

# In the order of Place's fields.
NUMBERS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE")


@dataclass(frozen=True)
class Place:
    rank: int
    ranks: int
    local_rank: int
    local_ranks: int
    node: int
    nodes: int
    master: str
    bindings: Mapping[int, Binding] = field(default_factory=dict)  # by rank

    @property
    def node_ranks(self) -> range:
        first = self.rank - self.local_rank
        return range(first, first + self.local_ranks)


def place() -> Place | None:
    if not all(name in os.environ for name in (*NUMBERS, "MASTER_ADDR")):
        return None
    rank, ranks, local_rank, local_ranks, node, nodes = (int(os.environ[name]) for name in NUMBERS)
    return Place(rank, ranks, local_rank, local_ranks, node, nodes, os.environ["MASTER_ADDR"])


def with_bindings(own: Place) -> Place:
    """Each of a node's processes calls it. With --virtual-local-rank, all have 0 as theirs."""
    if not are_in_use():
        return own
    found = exchanged(own.rank, own.local_ranks)
    if own.rank == min(found) and hasattr(os, "sched_setaffinity"):  # it supervises them all
        os.sched_setaffinity(0, {core for each in found.values() for core in each.cores})
    return replace(own, local_rank=own.rank - min(found), bindings=found)


def broadcast(value: Any = None) -> Any:
    """The first node's value, through torchrun's store. That needs torch, so a helper does it."""
    done = subprocess.run(
        python_module("dlprof.trial.rendezvous"),
        input=json.dumps(value),
        env=child_environment(),
        capture_output=True,
        text=True,
    )
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise ConfigError(f"The nodes could not meet at MASTER_ADDR: {cause}")
    return json.loads(done.stdout.strip().rpartition("\n")[2])
