"""Makes a distributed script one of a trial's ranks, which starts none of its own."""

import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from dlprof.system.machine import loopback_variables

# A script that finds these takes one device, and does not scale its batch to all that there are.
AS_A_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
READS_ITS_RANK = re.compile(r"""["'](LOCAL_)?RANK["']""")
LIGHTNING = ("lightning.fabric", "lightning_fabric")


def run_as_one_rank(file: Path, scratch: Path, is_distributed: bool | None) -> None:
    """Where it is not known whether the script `is_distributed`, its source decides."""
    join = distributed.init_process_group

    def join_once(backend: str | None = None, *_args: Any, **_kwargs: Any) -> None:
        if not distributed.is_initialized():
            _set_defaults(loopback_variables())
            is_missing = backend == "nccl" and not distributed.is_nccl_available()  # as on a Mac
            store = distributed.FileStore(str(scratch / "own store"), 1)
            join("gloo" if is_missing else backend, store=store, rank=0, world_size=1)

    def run_here(
        fn: Callable[..., Any], args: tuple[Any, ...] = (), *_args: Any, **_kwargs: Any
    ) -> None:
        fn(int(os.environ.get("LOCAL_RANK", 0)), *args)

    distributed.init_process_group = join_once
    torch.multiprocessing.spawn = torch.multiprocessing.start_processes = run_here
    sys.meta_path.insert(0, _LightningFinder())
    if is_distributed is None:
        is_distributed = bool(READS_ITS_RANK.search(file.read_text(errors="replace")))
    if is_distributed:
        _set_defaults(AS_A_RANK)


def _set_defaults(variables: dict[str, str]) -> None:
    for name, value in variables.items():
        os.environ.setdefault(name, value)


class _LightningFinder:
    """Lightning runs the script again for each further device, unless it finds LOCAL_RANK. Other
    libraries take that variable for a launcher's, so it is set only for a script that uses this."""

    def find_spec(self, name: str, *_args: Any) -> None:
        if name in LIGHTNING:
            os.environ.setdefault("LOCAL_RANK", "0")
