"""Workers may use every core that the command was started on."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dlprof.fixes.base import Candidate, Fix, FixContext, LoaderHooks
from dlprof.system.cgroups import cpu_quota
from dlprof.system.machine import allowed_cpus

CORES_VARIABLE = "DLPROF_CORES"
AFFINITY_BY_HAND = """\
CORES = os.sched_getaffinity(0)  # before any other import
DataLoader(..., worker_init_fn=lambda worker: os.sched_setaffinity(0, CORES))"""


@dataclass(frozen=True)
class WorkerAffinity(Fix):
    name = "worker_affinity"
    depends_on = ()
    waits_for_workers = True

    @classmethod
    def candidates(cls, context: FixContext) -> Iterator[Candidate]:
        if "narrow_affinity" in context.profile["findings"]:
            yield Candidate(cls(), "let workers use all cores", "loader", AFFINITY_BY_HAND)

    def refusal(self, loader: Any) -> str | None:
        if CORES_VARIABLE not in os.environ:
            return "it needs the dlprof apply command, on Linux"
        return super().refusal(loader)

    def install(self, loader: Any, fixes: Sequence[Fix]) -> LoaderHooks:
        return LoaderHooks(start_worker=_use_all_cores)


def _use_all_cores(_dataset: Any) -> None:
    os.sched_setaffinity(0, map(int, os.environ[CORES_VARIABLE].split()))


def usable_cores() -> float:
    """Return how many the command was started on, within the quota of its container."""
    cores = len(os.environ.get(CORES_VARIABLE, "").split() or allowed_cpus())
    return min(cores, cpu_quota() or cores)


def starting_cores() -> dict[str, str]:
    """For the environment of a command, whose own code may narrow them."""
    if not hasattr(os, "sched_getaffinity"):
        return {}
    return {CORES_VARIABLE: " ".join(map(str, os.sched_getaffinity(0)))}
