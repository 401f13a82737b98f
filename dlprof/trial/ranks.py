"""Joins a trial's ranks into a torch.distributed process group."""

from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from dlprof.trial.build import Trial
from dlprof.trial.pace import waiting_for_ranks

# The supervisor ends a hang long before this, and with a better account of it.
TIMEOUT = timedelta(days=1)


def join(trial: Trial, group: str, store_file: str | None) -> None:
    """Join the process group. `group` is a name that no other trial has. Ranks on one machine meet
    in `store_file`."""
    session = trial.session
    has_nccl = trial.device.torch.type == "cuda" and distributed.is_nccl_available()
    session.announce("waiting for the other ranks")
    with waiting_for_ranks(session):
        store: Any
        if store_file:
            store = distributed.FileStore(store_file, session.ranks)
        else:
            store = next(distributed.rendezvous("env://", timeout=TIMEOUT))[0]
        distributed.init_process_group(
            "cpu:gloo,cuda:nccl" if has_nccl else "gloo",
            # torchrun's store outlives a trial, and keeps the keys of its group.
            store=distributed.PrefixStore(group, store),
            rank=session.rank,
            world_size=session.ranks,
            timeout=TIMEOUT,
        )


def leave(trial: Trial) -> None:
    """Leave the group once all ranks are done, since they may need this one's store or sockets."""
    trial.session.announce("waiting for the other ranks to finish")
    with waiting_for_ranks(trial.session):
        distributed.all_reduce(torch.zeros(1))
    distributed.destroy_process_group()
