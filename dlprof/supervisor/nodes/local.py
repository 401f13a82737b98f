"""Starts the ranks of one trial on this machine."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from dlprof.config.options import Config
from dlprof.config.script import SETTING_UP, is_from_script
from dlprof.config.sections import Measure
from dlprof.sandbox import Protection
from dlprof.storage import environments
from dlprof.supervisor.nodes.observed import ObservedNode
from dlprof.supervisor.nodes.rank import Rank
from dlprof.supervisor.nodes.watchdog import SetUpWatchdog
from dlprof.supervisor.processes.awake import Clock
from dlprof.supervisor.processes.launch import (
    Launcher,
    lending_variables,
    python_module,
    site_variables,
)
from dlprof.supervisor.torchrun import Binding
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
        config, ranks = spec["config"], {}
        is_scripts = is_from_script(config.get("dataset") or {})
        self._launcher = Launcher(protection=Protection.of(config) if is_scripts else None)
        inherited = _scripts_variables(config["dataset"]) if is_scripts else {}
        python = config["dataset"].get("python") if is_scripts else None
        store_file = None if "group" in spec else self._launcher.scratch / "store"
        for nth, number in enumerate(numbers):
            binding = (bindings or {}).get(number)
            local_rank = binding.local_rank if binding else nth
            scratch = self._launcher.scratch / str(number)
            scratch.mkdir()
            own = spec | {"rank": number, "local_rank": local_rank, "store_file": store_file}
            (scratch / "spec.json").write_text(json.dumps(own, default=str), encoding="utf-8")
            rank = Rank(number, scratch, Measure(**config["measure"]), clock.origin)
            variables = inherited | _variables(number, numbers, config["ranks"], inherited)
            if binding:
                variables["LOCAL_RANK"] = str(local_rank)
            if binding and binding.devices is not None:
                variables["CUDA_VISIBLE_DEVICES"] = binding.devices
            with rank.output.open("ab") as output, _on_cores(binding):
                command = python_module("dlprof.trial", scratch)
                command[0] = os.path.expanduser(python or command[0])
                rank.process = self._launcher.start(command, output, directory, variables)
            ranks[rank.process.pid] = rank
        super().__init__(ranks, clock, name)
        first = next(iter(ranks.values()))  # scripts print their progress on this one
        self._set_up = SetUpWatchdog(self._tree, first.output, self._launcher.overlay)
        self._was_setting_up = False

    def poll(self) -> list[events.Event]:
        heard = super().poll()
        for event in heard:
            if event["event"] == "end" and event["error"]:
                event["error"] = self._launcher.explain(event["error"])
        return [*self._follow_set_up(), *heard]

    def _follow_set_up(self) -> list[events.Remark]:
        """Count work in a script's set-up as progress, and return any remarks about it."""
        now_s = self._awake.now_s()
        watchdogs = [r.watchdog for r in self._ranks.values() if r.watchdog.phase == SETTING_UP]
        has_ended = self._was_setting_up and not watchdogs
        self._was_setting_up = bool(watchdogs)
        if not watchdogs:
            return self._set_up.advice(now_s) if has_ended else []
        self._set_up.look(now_s)
        for watchdog in watchdogs:
            watchdog.excuse(self._set_up.worked_s)
        return self._set_up.progress(now_s)

    def close(self) -> list[events.Event]:
        try:
            return super().close()
        finally:
            self._launcher.close()


@contextmanager
def _on_cores(binding: Binding | None) -> Iterator[None]:
    """Pin this thread to the binding's cores, so that a process it starts begins on them."""
    if binding is None or not hasattr(os, "sched_setaffinity"):
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, binding.cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def _scripts_variables(dataset: Config) -> dict[str, str]:
    """Return the variables that a watched script had, and those that lend it dlprof."""
    stored = environments.load(dataset.get("environment"))
    variables = stored.variables() if stored else {}
    return variables | site_variables(os.environ | variables) | lending_variables()


def _variables(rank: int, local: range, ranks: int, given: dict[str, str]) -> dict[str, str]:
    """Return the variables that torchrun would set, since datasets shard themselves by them."""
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
    variables |= {name: (os.environ | given).get(name, value) for name, value in defaults.items()}
    return variables | {name: str(value) for name, value in place.items()}
