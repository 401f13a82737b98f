"""Small facts about this machine, which both the supervisor and the trials need."""

import multiprocessing
import os


def allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def default_start_method() -> str:
    return multiprocessing.get_all_start_methods()[0]
