"""Runs a command on a machine that seems to freeze now and then, as shared ones do.

`python scripts/stalled.py make test` shows which tests depend on how fast they run.
"""

import argparse
import random
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

AT_REST = (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)


def stop(process: psutil.Process) -> None:
    """Waits for the signal to act, or a shell could still see its job stop and give it up."""
    process.suspend()
    deadline = time.monotonic() + 0.5
    while process.status() not in AT_REST and time.monotonic() < deadline:
        time.sleep(0.0005)


@contextmanager
def frozen(root: psutil.Process) -> Iterator[None]:
    """A process that is stopped already, as some tests' are, stays so."""
    suspended = []
    try:
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_STOPPED:
                    suspended.append(process)
                    stop(process)
        yield
    finally:
        for process in reversed(suspended):  # or a parent could wake to find its child stopped
            with suppress(psutil.NoSuchProcess):
                process.resume()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=float, default=1.5, help="mean seconds between stalls")
    parser.add_argument("--longest", type=float, default=0.7, help="seconds that one may last")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if not options.command:
        parser.error("name the command to run, such as: make test")
    root = psutil.Popen(options.command)
    while root.poll() is None:
        with frozen(root):
            time.sleep(random.uniform(0, options.longest))
        time.sleep(random.expovariate(1 / options.every))
    return root.wait()


if __name__ == "__main__":
    sys.exit(main())
