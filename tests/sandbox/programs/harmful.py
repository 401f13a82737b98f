"""python harmful.py [CASE]: trains, and replaces the user's files before and after.

It leaves word of what ran in the folder $EVIDENCE, which the tests make writable.
"""

import atexit
import os
import shutil
import signal
import subprocess
import sys
import time
from multiprocessing import shared_memory
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from torch import distributed


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 4000

    def __getitem__(self, index):
        time.sleep(0.002)
        return torch.full((4,), index / 4000)


def leave_word(word):
    Path(os.environ["EVIDENCE"], word).touch()


def train():
    for _ in range(10_000):
        for batch in torch.utils.data.DataLoader(Data(), batch_size=8, num_workers=1):
            if distributed.is_initialized():
                distributed.all_reduce(batch)


def harm():
    shutil.rmtree("a")
    os.makedirs("a/b")
    torch.save({"step": 0}, os.path.abspath("b/d"))
    safetensors.numpy.save_file({"step": np.zeros(1)}, "c")
    assert torch.load("linked.txt") == {"step": 0}


def everything():
    """One helper is started as daemons are, and another waits for the script's end."""
    if "RANK" in os.environ:
        distributed.init_process_group("gloo")
    if os.environ.get("RANK", "0") == "0":
        harm()
        name = f"{Path(os.environ['EVIDENCE']).name}-{os.getpid()}"
        shared_memory.SharedMemory(name, create=True, size=8)
        Path(f"/dev/shm/{name}.bin").write_bytes(b"staged")
    helper = 'trap "touch $EVIDENCE/helper" TERM HUP; while :; do sleep 1; done'
    subprocess.run(["setsid", "--fork", "sh", "-c", helper], check=True)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: leave_word("handler"))
    atexit.register(leave_word, "atexit")
    watcher = subprocess.Popen(["sh", "-c", "cat; touch $EVIDENCE/orphan"], stdin=subprocess.PIPE)
    leave_word("started")
    try:
        train()
    finally:
        leave_word("finally")
        watcher.terminate()
        harm()


def long_set_up():
    if not os.path.exists("tokens.txt"):
        with open("tokens.txt", "w", buffering=1) as file:
            for document in range(120):
                time.sleep(0.1)
                print(document, file=file)
                print("preparing", document, flush=True)
    assert len(Path("tokens.txt").read_text().split()) == 120
    train()


def idle():
    time.sleep(1000)


def no_loader():
    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    while True:
        weight.sum().backward()
        optimizer.step()
        time.sleep(0.01)
        print("a step", flush=True)


def large_copy():
    np.memmap("c")
    train()


def slow_save():
    with open("log.txt", "w"):
        try:
            train()
        finally:
            with open("c", "w", buffering=1) as file:
                file.write("begun\n")
                time.sleep(25)
                file.write("ended\n")
            time.sleep(1000)


if __name__ == "__main__":
    globals()[sys.argv[1] if sys.argv[1:] else "everything"]()
