"""Small facts about this machine, which both the supervisor and the trials need."""

import multiprocessing
import os
import signal
import sys


def allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def default_start_method() -> str:
    return multiprocessing.get_all_start_methods()[0]


def loopback_variables() -> dict[str, str]:
    """Return the variables that keep the ranks of one machine off its network."""
    return {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def signal_name(number: int) -> str:
    """Most real-time signals have none."""
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")
