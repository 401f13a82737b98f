"""Workers may use every core that the command was started on."""

import os
from dataclasses import dataclass
from typing import Any

from dlprof.fixes.base import Fix, Specimen, Suggestion
from dlprof.system.cgroups import cpu_quota
from dlprof.system.machine import allowed_cpus

VARIABLE = "DLPROF_CORES"
BY_HAND = """\
CORES = os.sched_getaffinity(0)  # before any other import
DataLoader(..., worker_init_fn=lambda worker: os.sched_setaffinity(0, CORES))"""


@dataclass(frozen=True)
class WorkerAffinity(Fix):
    name = "worker_affinity"
    depends_on = ()
    findings = ("narrow_affinity",)

    @classmethod
    def suggest(cls, specimen: Specimen) -> Suggestion | None:
        return Suggestion(cls(), "let workers use all cores", "loader", BY_HAND)

    def refusal(self, loader: Any) -> str | None:
        if VARIABLE not in os.environ:
            return "it needs the dlprof apply command, on Linux"
        return super().refusal(loader)

    def start_worker(self, dataset: Any) -> None:
        os.sched_setaffinity(0, map(int, os.environ[VARIABLE].split()))


def usable_cores() -> float:
    """Return how many the command was started on, within the quota of its container."""
    cores = len(os.environ.get(VARIABLE, "").split() or allowed_cpus())
    return min(cores, cpu_quota() or cores)


def starting_cores() -> dict[str, str]:
    """For the environment of a command, whose own code may narrow them."""
    if not hasattr(os, "sched_getaffinity"):
        return {}
    return {VARIABLE: " ".join(map(str, os.sched_getaffinity(0)))}
