"""After `dlprof fix --allow identical`, each script times its own epochs with 2 workers, from an
empty cache, in 3 rounds. The rivals are ported by hand. The S3 server is on the same cores, with
30 ms of latency.

ONLY=name,name picks some of: store, small, 12mp, boto3, obstore.
"""

import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import diskcache
import lmdb
import psutil

from dlprof.records import schema
from dlprof.records.run import read_run
from dlprof.storage import store

import s3
from bench_fix import SCRIPTS, data
from harness import execute, finish, folder, show, verdict

ROUNDS, EPOCHS, LATENCY_S, OBJECTS = 3, 4, 0.03, 1024
# The script's flags, and the target for later epochs.
LOCAL = {"small": (["--samples=3000"], 5), "12mp": (["--samples=400", "--batch-size=8"], 50)}
# The pictures, and the size of their crops.
REMOTE = {"boto3": ("small", 224), "obstore": ("thumbs", 64)}
RIVALS = ("litdata", "monai", "monai_uint8")
os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"


def epochs_s(command, epochs):
    """With an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        done = subprocess.run(
            [sys.executable, *map(str, command), f"--epochs={epochs}"],
            cwd=SCRIPTS,
            env=os.environ | {"DLPROF_SAMPLE_CACHE": cache},
            capture_output=True,
            text=True,
        )
    if done.returncode or "without" in done.stderr:
        sys.exit(f"{command} failed:\n{done.stdout}{done.stderr}")
    return list(map(float, re.findall(r"epoch_s (\S+)", done.stdout)))


def fixed(name, script):
    out = folder()
    fix = [sys.executable, "-m", "dlprof", "fix", "--out", out, "--allow", "identical"]
    took_s = execute([*fix, *script], SCRIPTS)
    run = read_run(out)
    kept = [each for each in run.select(schema.Fix) if each["kept"]]
    sameness = run.select(schema.Proof)[-1]["sameness"]
    verdict(
        sameness == "identical",
        f"{name}: {', '.join(e['title'] for e in kept)}; {sameness}",
        "identical",
    )
    for each in (each["cache"] for each in kept if "cache" in each):
        show(
            f"{name}: fix took {took_s:.0f} s, and stated {each['first_speedup']:.2f}x first, {each['later_speedup']:.1f}x later"
        )
    return ["-m", "dlprof", "apply", out / "fixes.yaml", *script]


def local(name):
    flags, target = LOCAL[name]
    script = ["validation.py", data(name), *flags]
    applied = fixed(name, script)
    rounds = [(epochs_s(script, 1)[0], epochs_s(applied, EPOCHS)) for _ in range(ROUNDS)]
    first = median(ours[0] / plain for plain, ours in rounds) - 1
    later = median(plain / median(ours[1:]) for plain, ours in rounds)
    verdict(later >= target, f"{name}: later epochs {later:.1f}x", f"{target}x")
    verdict(first <= 0.15, f"{name}: the first epoch takes {first:+.0%}", "+15%")
    first_s, later_s = (
        median(f(ours) for _, ours in rounds) for f in (max, lambda e: median(e[1:]))
    )
    for rival in RIVALS:
        theirs = epochs_s([*script, f"--port={rival}"], EPOCHS)
        ratio = median(theirs[1:]) / later_s
        verdict(
            ratio >= 1,
            f"{name}: {ratio:.2f}x {rival}'s speed in later epochs, {theirs[0] / first_s:.2f}x in the first",
            "1x",
        )


def remote(library):
    pictures = Path(data(REMOTE[library][0]))
    with tempfile.TemporaryDirectory(dir=pictures.parent) as root:
        for number in range(OBJECTS):
            (file := Path(root, "photos", f"{number % 8}/{number}.jpg")).parent.mkdir(
                0o700, True, True
            )
            file.hardlink_to(pictures / file.parent.name / file.name)
        flags = [f"--samples={OBJECTS}", f"--library={library}", f"--crop={REMOTE[library][1]}"]
        script = ["from_a_bucket.py", "s3://photos", *flags]
        on_disk = ["from_a_bucket.py", f"{root}/photos", *flags]
        with s3.serving(root, LATENCY_S) as server:
            os.environ.update(server.variables)
            applied = fixed(library, script)
            rounds = [
                (epochs_s(script, 1)[0], median(epochs_s(on_disk, 3)), epochs_s(applied, EPOCHS))
                for _ in range(ROUNDS)
            ]
    first = median(plain / ours[0] for plain, _, ours in rounds)
    later = median(median(ours[1:]) / near for _, near, ours in rounds) - 1
    verdict(first >= 8, f"{library}: the first epoch {first:.1f}x", "8x")
    verdict(later <= 0.2, f"{library}: later epochs take {later:+.0%} against local files", "+20%")
    show(
        f"{library}: local files themselves are {median(plain / near for plain, near, _ in rounds):.1f}x"
    )


def microseconds(work, keys):
    began = time.perf_counter()
    for key in keys:
        work(key)
    return (time.perf_counter() - began) / len(keys) * 1e6


def stores(root):
    """For entries of one 224 x 224 image."""
    value, keys = os.urandom(3 * 224 * 224), [b"%d" % number for number in range(3000)]
    cache_dir, disk = store.open_cache_dir("0" * 32, "ours"), diskcache.Cache(f"{root}/diskcache")
    database = lmdb.open(f"{root}/lmdb", map_size=1 << 32, sync=False)

    def lmdb_put(key, value):
        with database.begin(write=True) as transaction:
            transaction.put(key, value)

    def lmdb_get(key):
        with database.begin() as transaction:
            return transaction.get(key)

    for name, put, get in (
        ("ours, with its checksum", cache_dir.put, cache_dir.get),
        ("diskcache", disk.set, disk.get),
        ("LMDB", lmdb_put, lmdb_get),
    ):
        writing = microseconds(lambda key: put(key, value), keys)  # noqa: B023
        show(
            f"{name}: {writing:.0f} µs to write, {microseconds(get, random.sample(keys, len(keys))):.0f} µs to read"
        )


def a_million():
    cache_dir, process = store.open_cache_dir("1" * 32, "a million"), psutil.Process()
    for number in range(1_000_000):
        cache_dir.put(b"%d" % number, b"entry")
    before, began = process.memory_info().rss, time.perf_counter()
    cache_dir = store.open_cache_dir("1" * 32, "a million")
    assert cache_dir.get(b"999999") and store.summarize_cache_dir(cache_dir).entries == 1_000_000
    took_s = time.perf_counter() - began
    assert all(cache_dir.get(b"%d" % number) for number in range(0, 1_000_000, 5))
    grown = (process.memory_info().rss - before) / 2**20
    verdict(
        took_s < 1 and grown < 5,
        f"a million entries open in {took_s * 1000:.1f} ms; reading 200,000 adds {grown:.1f} MiB",
        "1 s, 5 MiB",
    )


if __name__ == "__main__":
    for chosen in os.environ.get("ONLY", "small,12mp,boto3,obstore,store").split(","):
        if chosen == "store":
            with tempfile.TemporaryDirectory() as scratch:
                os.environ["DLPROF_SAMPLE_CACHE"] = scratch
                stores(scratch)
                a_million()
        elif chosen in LOCAL:
            local(chosen)
        elif s3.rclone():
            remote(chosen)
        else:
            show(f"{chosen}: skipped, since {s3.MISSING}")
    finish()
