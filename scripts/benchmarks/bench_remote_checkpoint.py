"""`load_tensors` on 512 MiB in S3, against the best plain parallel reads, which need no header
and keep no bytes."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from operator import truediv
from statistics import median

import numpy as np

import dlprof
from dlprof import units
from dlprof.tensorfiles import generate
from dlprof.tensorfiles.contents import PAGE
from dlprof.tensorfiles.reading import allocate

import s3
from harness import finish, folder, show, verdict

TARGET = 0.8
SIZE, TENSORS, ROUNDS = 512 << 20, 300, 9
DELAYS_S = (0.0, 0.03)
THREADS, RANGE_BYTES = (4, 16, 32), (2 << 20, 8 << 20, 32 << 20)
FINALISTS = 2
BUCKET, KEY = "models", "model.safetensors"


def plain_reads(store, size, threads, range_bytes):
    """Each range is fetched and thrown away, so nothing has to hold the whole file."""
    import obstore

    def fetch(start):
        return len(obstore.get_range(store, KEY, start=start, end=min(size, start + range_bytes)))

    with ThreadPoolExecutor(threads) as pool:
        assert sum(pool.map(fetch, range(0, size, range_bytes))) == size


def seconds(read):
    # As in workload=tensor_load: some virtual machines are slow to fetch back idle memory.
    np.frombuffer(allocate(SIZE + SIZE // 4), np.uint8)[::PAGE] = 1
    began = time.perf_counter()
    result = read()
    elapsed = time.perf_counter() - began
    del result  # freeing the tensors is no part of loading them
    return elapsed


def compare(size, delay_s):
    from obstore.store import S3Store

    store = S3Store(BUCKET, client_options={"allow_http": True})
    plain = {
        f"{threads} threads of {units.size(range_bytes)}": partial(
            plain_reads, store, size, threads, range_bytes
        )
        for threads, range_bytes in product(THREADS, RANGE_BYTES)
    }
    ours = partial(dlprof.load_tensors, f"s3://{BUCKET}/{KEY}")
    ours()  # the server hashes the file at its first request
    finalists = sorted(plain, key=lambda name: min(seconds(plain[name]) for _ in range(2)))
    readers = {name: plain[name] for name in finalists[:FINALISTS]} | {"load_tensors": ours}
    times = {name: [] for name in readers}
    for turn in range(ROUNDS):  # alternating, so that drift favours none
        for name in list(readers)[:: -1 if turn % 2 else 1]:
            times[name].append(seconds(readers[name]))
    rates = {name: size / median(each) for name, each in times.items()}
    label = f"{delay_s * 1000:.0f} ms a request:"
    show(f"{label} {', '.join(f'{name} {units.size(rate)}/s' for name, rate in rates.items())}")
    own = times.pop("load_tensors")
    share = min(median(map(truediv, theirs, own)) for theirs in times.values())  # round by round
    verdict(
        share >= TARGET,
        f"{label} load_tensors at {share:.0%} of the best plain reads",
        f"{TARGET:.0%}",
    )


if __name__ == "__main__":
    if s3.rclone() is None:
        show(f"Skipped: {s3.MISSING}.")
        finish()
    file = folder() / BUCKET / KEY
    file.parent.mkdir(parents=True)
    generate.save(generate.random_state_dict(SIZE, TENSORS, 0), file, "safetensors")
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    for delay_s in DELAYS_S:
        with s3.serving(file.parents[1], delay_s) as server:
            os.environ.update(server.variables)
            compare(file.stat().st_size, delay_s)
    finish()
