"""The machine and software of a run, found without importing torch."""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
from contextlib import suppress
from importlib import metadata, util
from pathlib import Path

import psutil

from dlprof import __version__
from dlprof.records import Json, schema
from dlprof.system.cgroups import cpu_quota, memory_limit
from dlprof.system.machine import allowed_cpus

OTHER_PACKAGES = (
    "av",
    "decord",
    "torchcodec",
    "opencv-python",
    "opencv-python-headless",
    "albumentations",
    "pandas",
    "pyarrow",
    "h5py",
    "datasets",
    "webdataset",
    "spdl",
    "safetensors",
)
# A fixed list, since people share their records and other variables may hold secrets.
VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
    "TOKENIZERS_PARALLELISM",
    "KMP_AFFINITY",
    "OMP_PROC_BIND",
    "CUDA_VISIBLE_DEVICES",
)


def environment(directory: Path, data: Path | None, seed: int | None) -> schema.Environment:
    """`directory` is the working directory, and `data` is where the dataset lies."""
    cores, quota = len(allowed_cpus()), cpu_quota()
    shm = shutil.disk_usage("/dev/shm") if os.path.isdir("/dev/shm") else None
    return {
        "dlprof": __version__,
        "python": {"version": platform.python_version(), "location": sys.executable},
        "torch": _package("torch", "torch"),
        "torchvision": _package("torchvision", "torchvision"),
        "numpy": _package("numpy", "numpy"),
        "pillow": _package("pillow", "PIL"),
        "packages": {name: version for name in OTHER_PACKAGES if (version := _version(name))},
        "platform": platform.platform(),
        "host": platform.node(),
        "cpu_model": _cpu_model(),
        "logical_cores": psutil.cpu_count(),
        "physical_cores": psutil.cpu_count(logical=False),
        "allowed_cores": cores,
        "usable_cores": cores if quota is None else min(cores, quota),
        "ram_bytes": psutil.virtual_memory().total,
        "memory_limit_bytes": memory_limit(),
        "shm_bytes": shm.total if shm else None,
        "shm_free_bytes": shm.free if shm else None,
        "gpus": _gpus(),
        "dataset_filesystem": filesystem(data) if data else None,
        "variables": {name: os.environ.get(name) for name in VARIABLES},
        "directory": str(directory),
        "git": _git(directory),
        "seed": seed,
    }


def filesystem(path: Path) -> schema.Filesystem | None:
    path = path.resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint)]
    # Of two mounts on one point, the later hides the earlier.
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return {"type": mount.fstype, "mount": mount.mountpoint, "path": str(path)} if mount else None


def _package(name: str, module: str) -> Json | None:
    spec = util.find_spec(module)
    if spec is None or spec.origin is None:
        return None
    return {"version": _version(name), "location": str(Path(spec.origin).parent)}


def _version(name: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(name)
    return None


def _cpu_model() -> str | None:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    brand = _output("sysctl", "-n", "machdep.cpu.brand_string")
    return brand or platform.processor() or platform.machine() or None


def _gpus() -> list[Json]:
    query = "--query-gpu=name,memory.total,driver_version"
    lines = (_output("nvidia-smi", query, "--format=csv,noheader,nounits") or "").splitlines()
    return [
        {"name": name, "memory_bytes": int(mib) << 20 if mib.isdigit() else None, "driver": driver}
        for name, mib, driver in (line.rsplit(", ", 2) for line in lines if line.count(", ") >= 2)
    ]


def _git(directory: Path) -> Json | None:
    git = ("git", "--no-optional-locks", "-C", str(directory))
    commit = _output(*git, "rev-parse", "HEAD")
    if not commit:
        return None
    changes = _output(*git, "diff", "--no-ext-diff", "--no-textconv", "HEAD")
    checksum = hashlib.sha256(changes.encode()).hexdigest()[:12] if changes else None
    return {
        "commit": commit,
        "dirty": None if changes is None else bool(changes),
        "edits": checksum,
    }


def edited_files(directory: Path) -> list[str]:
    """Relative to the directory, and only those below it."""
    git = ("git", "--no-optional-locks", "-C", str(directory))
    names = _output(*git, "diff", "--name-only", "--relative", "-z", "HEAD") or ""
    return list(filter(None, names.split("\0")))


def _output(*command: str) -> str | None:
    try:
        done = subprocess.run(command, capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip()
