"""Cleans up after a trial, even when the supervisor has been killed.

Run as a script, with the trial's scratch folder as its argument. It reads the ids of the trial's
processes from standard input, and acts when that closes: because the supervisor is done, or dead.
"""

import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

GRACE_S = 2.0
# These remove semaphores and shared memory once the processes that used them have gone.
JANITORS = ("multiprocessing.resource_tracker", "torch_shm_manager")


def members(leaders: set[int]) -> list[psutil.Process]:
    """Everything in the leaders' sessions, and whatever those started in sessions of their own."""
    processes = list(psutil.process_iter(["ppid"]))
    pids = {process.pid for process in processes if _session(process.pid) in leaders}
    while children := {p.pid for p in processes if p.info["ppid"] in pids} - pids:
        pids |= children
    return [process for process in processes if process.pid in pids]


def _session(pid: int) -> int | None:
    with suppress(OSError):
        return os.getsid(pid) if hasattr(os, "getsid") else pid
    return None


def is_running(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _is_janitor(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return any(name in " ".join(process.cmdline()) for name in JANITORS)
    return False


def _outlasting(processes: list[psutil.Process]) -> list[psutil.Process]:
    deadline = time.monotonic() + GRACE_S
    while (running := list(filter(is_running, processes))) and time.monotonic() < deadline:
        time.sleep(0.01)
    return running


def _signal(processes: list[psutil.Process], action: str) -> list[psutil.Process]:
    for process in processes:
        with suppress(psutil.Error):
            getattr(process, action)()
    return processes


def end(leaders: set[int]) -> None:
    found = members(leaders)
    workers = [process for process in found if not _is_janitor(process)]
    _outlasting(_signal(_outlasting(_signal(workers, "terminate")), "kill"))
    # A process may have started another while it was being ended.
    late = [process for process in members(leaders) if not _is_janitor(process)]
    _signal(late, "kill")
    _outlasting(_signal(_outlasting(found), "kill"))
    for process in found + late:
        for segment in Path("/dev/shm").glob(f"torch_{process.pid}_*"):
            segment.unlink(missing_ok=True)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler signals every process at once
    try:
        end({int(line) for line in sys.stdin})
    finally:
        shutil.rmtree(sys.argv[1], ignore_errors=True)


if __name__ == "__main__":
    main()
