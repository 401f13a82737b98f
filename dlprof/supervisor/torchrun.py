"""Finds this process's place in a torchrun job, and the cores and GPUs of its node's ranks."""

import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from dlprof.errors import ConfigError
from dlprof.records.writer import atomic_path
from dlprof.supervisor.processes.launch import child_environment, python_module
from dlprof.system.machine import allowed_cpus

FLAGS = re.compile(r"--(numa[-_]binding|virtual[-_]local[-_]rank)")
VARIABLES = ("PET_NUMA_BINDING", "PET_VIRTUAL_LOCAL_RANK")
PATIENCE_S = 120.0


class Binding(NamedTuple):
    """The cores and GPUs that torchrun gave one of a node's processes."""

    local_rank: int  # as that process has it: with --virtual-local-rank, always 0
    cores: list[int]
    devices: str | None


def uses_bindings() -> bool:
    with suppress(psutil.Error):
        if FLAGS.search(" ".join(psutil.Process(os.getppid()).cmdline())):
            return True
    return any(os.environ.get(name, "0") not in ("", "0") for name in VARIABLES)


def exchange_bindings(rank: int, local_ranks: int) -> dict[int, Binding]:
    """Swap bindings with this node's other processes, and return them all by rank.

    The first process starts fresh ones for all the node's ranks, so it must know every binding.
    """
    agent = psutil.Process(os.getppid())
    attempt = f"{agent.pid}-{agent.create_time()}-{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    (folder := Path(tempfile.gettempdir(), f"dlprof-ranks-{attempt}")).mkdir(0o700, exist_ok=True)
    devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    with atomic_path(folder / f"{rank}.json") as draft:
        draft.write_text(
            json.dumps([int(os.environ["LOCAL_RANK"]), sorted(allowed_cpus()), devices])
        )
    files = _wait_for_files(folder, "*.json", local_ranks)
    found = {int(file.stem): Binding(*json.loads(file.read_text())) for file in files}
    (folder / f"{rank}.read").touch()
    if rank == min(found):
        _wait_for_files(folder, "*.read", local_ranks)
        shutil.rmtree(folder, ignore_errors=True)
    return found


def _wait_for_files(folder: Path, pattern: str, count: int) -> list[Path]:
    deadline = time.monotonic() + PATIENCE_S
    while len(files := list(folder.glob(pattern))) < count:
        if time.monotonic() > deadline:
            raise ConfigError(f"Only {len(files)} of this node's {count} processes have started.")
        time.sleep(0.05)
    return files


# In the order of Place's fields.
PLACE_VARIABLES = (
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "GROUP_RANK",
    "GROUP_WORLD_SIZE",
)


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
    if not all(name in os.environ for name in (*PLACE_VARIABLES, "MASTER_ADDR")):
        return None
    rank, ranks, local_rank, local_ranks, node, nodes = (
        int(os.environ[name]) for name in PLACE_VARIABLES
    )
    return Place(rank, ranks, local_rank, local_ranks, node, nodes, os.environ["MASTER_ADDR"])


def with_bindings(own: Place) -> Place:
    """Return `own` with its node's bindings, if any. Every process of the node must call this.

    The local rank is recomputed, since --virtual-local-rank gives every process 0.
    """
    if not uses_bindings():
        return own
    found = exchange_bindings(own.rank, own.local_ranks)
    if own.rank == min(found) and hasattr(os, "sched_setaffinity"):  # it supervises them all
        os.sched_setaffinity(0, {core for each in found.values() for core in each.cores})
    return replace(own, local_rank=own.rank - min(found), bindings=found)


def broadcast(value: Any = None) -> Any:
    """Return the first node's `value`, through torchrun's store. A subprocess imports torch."""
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
