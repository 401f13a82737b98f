"""Cleans up after a trial, even when the supervisor has been killed.

Run as a script, with the trial's scratch folder as its argument. It reads the ids of the trial's
processes from standard input, and acts when that closes: because the supervisor is done, or dead.
"""

import os
import signal
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from dlprof.config.trackers import TRIAL_VARIABLE

GRACE_S = 2.0
SHM = Path("/dev/shm")
# These remove semaphores and shared memory once the processes that used them have gone.
RESOURCE_TRACKERS = ("multiprocessing.resource_tracker", "torch_shm_manager")


def find_trial_processes(leaders: set[int], scratch: Path) -> list[psutil.Process]:
    """Return the trial's processes, parents first, including those that have left its sessions."""
    processes = {each.pid: each for each in psutil.process_iter(["ppid", "environ"])}
    parents = {pid: each.info["ppid"] for pid, each in processes.items()}
    pids = {
        pid
        for pid, each in processes.items()
        if _session(pid) in leaders
        or (each.info["environ"] or {}).get(TRIAL_VARIABLE) == str(scratch)
    }
    ordered = [pid for pid in pids if parents[pid] not in pids]
    for pid in ordered:
        ordered += [child for child, parent in parents.items() if parent == pid]
    return [processes[pid] for pid in ordered]


def _session(pid: int) -> int | None:
    with suppress(OSError):
        return os.getsid(pid)
    return None


def is_running(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _is_resource_tracker(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return any(name in " ".join(process.cmdline()) for name in RESOURCE_TRACKERS)
    return False


def _wait_for_exit(processes: list[psutil.Process]) -> list[psutil.Process]:
    deadline = time.monotonic() + GRACE_S
    while (running := list(filter(is_running, processes))) and time.monotonic() < deadline:
        time.sleep(0.01)
    return running


def _signal(processes: Iterable[psutil.Process], action: str) -> None:
    for process in processes:
        with suppress(psutil.Error):
            getattr(process, action)()


def end(leaders: set[int], scratch: Path) -> None:
    """Kill the trial's processes and remove their shared memory. Suspend them all first, so that
    none can react to another's death."""
    found: list[psutil.Process] = []
    stopped: list[psutil.Process] = []
    while late := [each for each in find_trial_processes(leaders, scratch) if each not in found]:
        workers = [each for each in late if not _is_resource_tracker(each)]
        _signal(workers, "suspend")
        found, stopped = found + late, stopped + workers
    _signal(reversed(stopped), "kill")  # the kernel wakes a stopped group whose parent has died
    _signal(_wait_for_exit(found), "kill")
    _wait_for_exit(found)
    left = [SHM / note.name for note in scratch.glob("shm/*")]  # as the overlay noted them
    for path in left + [path for each in found for path in SHM.glob(f"torch_{each.pid}_*")]:
        _remove(path)


def _remove(path: Path) -> None:
    """Remove a file or a folder, even one that a script has made read-only. Follow no link."""
    with suppress(OSError):
        if path.is_symlink() or not path.is_dir():
            return path.unlink()
        path.chmod(0o700)
        for child in path.iterdir():
            _remove(child)
        path.rmdir()


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler signals every process at once
    scratch = Path(sys.argv[1])
    try:
        end({int(line) for line in sys.stdin}, scratch)
    finally:
        _remove(scratch)


if __name__ == "__main__":
    main()
