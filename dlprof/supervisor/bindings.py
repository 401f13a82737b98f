"""The cores and GPUs that torchrun gave each of a node's processes.

The first of them starts fresh processes for all the node's ranks, so it has to know the others'.
"""

import json
import os
import re
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from dlprof.errors import ConfigError
from dlprof.records.files import drafted
from dlprof.system.machine import allowed_cpus

FLAGS = re.compile(r"--(numa[-_]binding|virtual[-_]local[-_]rank)")
VARIABLES = ("PET_NUMA_BINDING", "PET_VIRTUAL_LOCAL_RANK")
PATIENCE_S = 120.0


class Binding(NamedTuple):
    local_rank: int  # as that process has it: with --virtual-local-rank, always 0
    cores: list[int]
    devices: str | None


def are_in_use() -> bool:
    with suppress(psutil.Error):
        if FLAGS.search(" ".join(psutil.Process(os.getppid()).cmdline())):
            return True
    return any(os.environ.get(name, "0") not in ("", "0") for name in VARIABLES)


def exchanged(rank: int, local_ranks: int) -> dict[int, Binding]:
    """By rank, for all of this node's."""
    agent = psutil.Process(os.getppid())
    attempt = f"{agent.pid}-{agent.create_time()}-{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    (folder := Path(tempfile.gettempdir(), f"dlprof-ranks-{attempt}")).mkdir(0o700, exist_ok=True)
    devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    with drafted(folder / f"{rank}.json") as draft:
        draft.write_text(
            json.dumps([int(os.environ["LOCAL_RANK"]), sorted(allowed_cpus()), devices])
        )
    files = _awaited(folder, "*.json", local_ranks)
    found = {int(file.stem): Binding(*json.loads(file.read_text())) for file in files}
    (folder / f"{rank}.read").touch()
    if rank == min(found):
        _awaited(folder, "*.read", local_ranks)
        shutil.rmtree(folder, ignore_errors=True)
    return found


def _awaited(folder: Path, pattern: str, count: int) -> list[Path]:
    deadline = time.monotonic() + PATIENCE_S
    while len(files := list(folder.glob(pattern))) < count:
        if time.monotonic() > deadline:
            raise ConfigError(f"Only {len(files)} of this node's {count} processes have started.")
        time.sleep(0.05)
    return files
