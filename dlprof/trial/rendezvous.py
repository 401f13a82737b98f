"""`python -m dlprof.trial.rendezvous`: prints the first node's standard input on every node."""

import os
import sys
from datetime import timedelta

from torch import distributed

TIMEOUT = timedelta(minutes=10)


def main() -> None:
    node, nodes = int(os.environ["GROUP_RANK"]), int(os.environ["GROUP_WORLD_SIZE"])
    store = next(distributed.rendezvous("env://", node, nodes, timeout=TIMEOUT))[0]
    # torchrun's store keeps its keys when it restarts a job.
    key = f"dlprof/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    if node == 0:
        store.set(key, sys.stdin.read())
    print(store.get(key).decode(), flush=True)
    if node:
        store.set(f"{key}/{node}", "read")
    else:  # this process may be the one that serves the store
        store.wait([f"{key}/{other}" for other in range(1, nodes)])


if __name__ == "__main__":
    main()
