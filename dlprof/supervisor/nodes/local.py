"""Starts the ranks of one trial on this machine."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from dlprof.config.measure import Measure
from dlprof.config.options import Config
from dlprof.supervisor.bindings import Binding
from dlprof.supervisor.nodes.observed import ObservedNode
from dlprof.supervisor.nodes.rank import Rank
from dlprof.supervisor.processes.awake import Clock
from dlprof.supervisor.processes.launch import Launcher, python_module
from dlprof.system.machine import loopback_variables
from dlprof.wire import events


class LocalNode(ObservedNode):
    """Starts a fresh process for each rank, and leaves nothing of them behind."""

    def __init__(
        self,
        spec: Config,
        numbers: range,
        directory: Path,
        name: str,
        clock: Clock,
        bindings: Mapping[int, Binding] | None = None,
    ) -> None:
        self._launcher = Launcher()
        config, ranks = spec["config"], {}
        store_file = None if "group" in spec else self._launcher.scratch / "store"
        for nth, number in enumerate(numbers):
            binding = (bindings or {}).get(number)
            local_rank = binding.local_rank if binding else nth
            scratch = self._launcher.scratch / str(number)
            scratch.mkdir()
            own = spec | {"rank": number, "local_rank": local_rank, "store_file": store_file}
            (scratch / "spec.json").write_text(json.dumps(own, default=str), encoding="utf-8")
            rank = Rank(number, scratch, Measure(**config["measure"]), clock.origin)
            variables = _variables(number, numbers, config["ranks"])
            if binding:
                variables["LOCAL_RANK"] = str(local_rank)
            if binding and binding.devices is not None:
                variables["CUDA_VISIBLE_DEVICES"] = binding.devices
            with rank.output.open("ab") as output, _on_cores(binding):
                command = python_module("dlprof.trial", scratch)
                rank.process = self._launcher.start(command, output, directory, variables)
            ranks[rank.process.pid] = rank
        super().__init__(ranks, clock, name)

    def close(self) -> list[events.Event]:
        try:
            return super().close()
        finally:
            self._launcher.close()


@contextmanager
def _on_cores(binding: Binding | None) -> Iterator[None]:
    """A process that this thread starts meanwhile has them from its first instruction."""
    if binding is None or not hasattr(os, "sched_setaffinity"):
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, binding.cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def _variables(rank: int, local: range, ranks: int) -> dict[str, str]:
    """What torchrun would set, since datasets read it to shard themselves."""
    variables = {"PYTHONUNBUFFERED": "1"}
    if ranks == 1 and "RANK" not in os.environ:
        return variables
    defaults = {"OMP_NUM_THREADS": "1"} if len(local) > 1 else {}
    if len(local) == ranks:
        defaults |= loopback_variables()
    place = {
        "RANK": rank,
        "WORLD_SIZE": ranks,
        "LOCAL_RANK": local.index(rank),
        "LOCAL_WORLD_SIZE": len(local),
    }
    variables |= {name: os.environ.get(name, value) for name, value in defaults.items()}
    return variables | {name: str(value) for name, value in place.items()}
