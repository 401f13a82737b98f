"""Hard conditions. Small disks are real ones, mounted in a namespace of the command's own."""

import os
import shutil
import subprocess
import sys

import pytest
from hydra import compose, initialize_config_dir

from dlprof.cli.app import CONF

from support import QUICK, custom, finish, records, start, strays, unwrapped

UNSHARE = ["unshare", "--map-root-user", "--mount"]
SLEEPING = ("dataset=synthetic", "loader.batch_size=2", "dataset.sleep_time=0.002")
NO_SOCKETS = "loader.num_workers=0"  # a test's folder, as TMPDIR, is too long a path for them

needs_mounts = pytest.mark.skipif(
    not shutil.which("unshare")
    or subprocess.run([*UNSHARE, "mount", "-t", "tmpfs", "tmpfs", "/dev/shm"]).returncode,
    reason="needs mount namespaces",
)


def run_after(setup, out, *arguments, prefix=(), **variables):
    launcher = [*prefix, "sh", "-c", f'{setup} && exec "$@"', "-", sys.executable]
    done = finish(start(out, *arguments, launcher=launcher, **variables), out)
    assert strays(out) == []
    assert "dlprof/cli/main.py" not in done.stderr
    return done


def small_disk(folder, size):
    return f"mkdir -p {folder} && mount -t tmpfs -o size={size} tmpfs {folder}"


@needs_mounts
@pytest.mark.slow
def test_records_outlive_an_output_disk_that_fills_up(tmp_path):
    disk, keys = tmp_path / "disk", [*SLEEPING, *QUICK, NO_SOCKETS]
    done = run_after(
        small_disk(disk, "32k"), disk / "out", *keys, prefix=UNSHARE, TMPDIR=str(tmp_path)
    )
    (rescued,) = tmp_path.glob("dlprof-rescued-*")
    assert str(rescued) in done.stderr
    assert records(rescued, "summary")[0]["status"] == "ok"
    assert "Throughput" in done.stdout
    assert "report.html" not in done.stdout  # no page fits, and a part of one is not offered


@needs_mounts
def test_an_output_disk_that_is_already_full_is_named(tmp_path):
    done = run_after(small_disk(tmp_path, "4k"), tmp_path / "out", *SLEEPING, prefix=UNSHARE)
    assert (done.code, "No space left on device" in done.stderr) == (1, True)


@needs_mounts
@pytest.mark.slow
def test_a_full_scratch_disk_fails_the_run_rather_than_dropping_batches(tmp_path):
    disk = tmp_path / "disk"
    keys = [
        *custom("FillsTheDisk", folder=disk),
        "loader.batch_size=1",
        "loader.shuffle=false",
        NO_SOCKETS,
    ]
    done = run_after(
        small_disk(disk, "4m"), tmp_path / "out", *keys, prefix=UNSHARE, cold=True, TMPDIR=str(disk)
    )
    assert (done.code, "point TMPDIR at another disk" in done.one("summary")["error"]) == (1, True)


@needs_mounts
@pytest.mark.slow
def test_dockers_64_mb_of_shared_memory_is_explained(tmp_path):
    keys = ["dataset=synthetic", "dataset.resolution=512", "dataset.sleep_time=0"]
    done = run_after(
        small_disk("/dev/shm", "64m"), tmp_path / "out", *keys, prefix=UNSHARE, cold=True
    )
    assert (done.code, done.records("finding")[0]["code"]) == (1, "shm_shortage")
    assert "--shm-size" in unwrapped(done.stdout)


@pytest.mark.slow
def test_a_leak_of_descriptors_is_foretold_and_then_explained(tmp_path):
    done = run_after(
        "ulimit -n 400",
        tmp_path / "out",
        *custom("Leaky"),
        "measure.min_seconds=60",
        "loader.batch_size=1",
    )
    assert done.one("forecast")["code"] == done.records("finding")[0]["code"] == "descriptor_growth"
    assert "ulimit -n" in done.one("summary")["error"]


@pytest.mark.slow
def test_many_epochs_run_on_one_core_with_few_descriptors(tmp_path):
    keys = [*SLEEPING, "dataset.length=8", "measure.epochs=30"]
    core = min(os.sched_getaffinity(0))
    done = run_after("ulimit -n 48", tmp_path / "out", *keys, prefix=["taskset", "-c", str(core)])
    assert (done.code, done.one("summary")["samples"]) == (0, 240)
    assert done.one("run")["environment"]["usable_cores"] == 1


def test_runs_of_the_same_second_get_folders_of_their_own():
    with initialize_config_dir(str(CONF), version_base="1.3"):
        folders = [compose("config", return_hydra_config=True).hydra.run.dir for _ in range(3)]
    assert len({folder.rpartition("-")[2] for folder in folders}) > 1
