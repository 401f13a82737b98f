"""Takes from a Python on Linux what macOS lacks: PSS, affinities, posix_fadvise,
O_DIRECT, fork, and /proc and /sys (only for dlprof, since psutil needs them here)."""

import collections
import multiprocessing.context
import os
import sys

import psutil

ABSENT = ("/proc/", "/sys/", "/dev/shm")


def is_hidden(path):
    if not isinstance(path, str | os.PathLike) or not str(path).startswith(ABSENT):
        return False
    frame = sys._getframe(2)
    while frame.f_globals["__name__"].partition(".")[0] in sys.stdlib_module_names and frame.f_back:
        frame = frame.f_back
    return frame.f_globals["__name__"].startswith("dlprof.")


def refuse(event, arguments):
    if event in ("open", "os.listdir", "os.scandir") and is_hidden(arguments[0]):
        raise FileNotFoundError(2, "No such file or directory", arguments[0])


def memory_without_pss(process, whole=psutil.Process.memory_full_info):
    info = whole(process)
    return collections.namedtuple("Memory", "rss uss")(info.rss, info.uss)


sys.addaudithook(refuse)
os.path.isdir = lambda path, isdir=os.path.isdir: not is_hidden(path) and isdir(path)
psutil.Process.memory_full_info = memory_without_pss
del psutil.Process.rlimit, psutil.Process.cpu_affinity
del os.posix_fadvise, os.sched_getaffinity, os.O_DIRECT
multiprocessing.get_all_start_methods = lambda: ["spawn"]
multiprocessing.context._default_context._default_context = multiprocessing.get_context("spawn")
