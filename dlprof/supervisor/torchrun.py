"""This process's place in a job that torchrun started."""

import json
import os
import subprocess
from dataclasses import dataclass
from typing import Any

from dlprof.errors import ConfigError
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

    @property
    def node_ranks(self) -> range:
        first = self.rank - self.local_rank
        return range(first, first + self.local_ranks)


def place() -> Place | None:
    if not all(name in os.environ for name in (*NUMBERS, "MASTER_ADDR")):
        return None
    rank, ranks, local_rank, local_ranks, node, nodes = (int(os.environ[name]) for name in NUMBERS)
    return Place(rank, ranks, local_rank, local_ranks, node, nodes, os.environ["MASTER_ADDR"])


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
