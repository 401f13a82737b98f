"""Records the machine, the software and the user's code that a run was made with."""

import ast
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import metadata, util
from itertools import product
from pathlib import Path

import psutil

from dlprof import __version__
from dlprof.config.options import DOTTED_PATH, Config
from dlprof.config.recipe import leaves
from dlprof.records import Json, schema
from dlprof.system.machine import allowed_cpus, cpu_quota, memory_limit, mount_of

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
    """Describe the machine and software, given the working `directory` and the `data` path."""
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
    mount = mount_of(path)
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
    """Return the files below `directory` that have uncommitted edits, relative to it."""
    git = ("git", "--no-optional-locks", "-C", str(directory))
    names = _output(*git, "diff", "--name-only", "--relative", "-z", "HEAD") or ""
    return list(filter(None, names.split("\0")))


def _output(*command: str) -> str | None:
    try:
        done = subprocess.run(command, capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip()


MOST_SOURCES, LARGEST_BYTES = 300, 10 << 20


def add_code(machine: schema.Environment, config: Config, directory: Path) -> None:
    """Add checksums of the user's code to `machine`. `code` has the files that the config names.
    `sources` has the local files that they import, and those with uncommitted edits."""
    named = sorted({name for _, value in leaves(config) for name in _files_named(value)})
    machine["code"] = _checksums(named, directory)
    others = [*_imported_by(list(machine["code"]), directory), *edited_files(directory)]
    machine["sources"] = _checksums(others[:MOST_SOURCES], directory)


def _checksums(names: list[str], directory: Path) -> dict[str, str]:
    checksums = {}
    for name in names:
        with suppress(OSError, ValueError):
            if (file := directory / name).stat().st_size <= LARGEST_BYTES:
                checksums[name] = hashlib.sha256(file.read_bytes()).hexdigest()[:12]
    return checksums


def _imported_by(names: list[str], directory: Path) -> list[str]:
    roots = dict.fromkeys(["", *map(os.path.dirname, names)])
    found = list(names)
    for name in found:  # the loop appends to it
        for file in _files_imported(name, directory, roots):
            if file not in found and len(found) < MOST_SOURCES and (directory / file).is_file():
                found.append(file)
    return found[len(names) :]


def _files_imported(name: str, directory: Path, roots: Iterable[str]) -> Iterator[str]:
    """Yield every path that the imports in the file `name` might refer to, existing or not."""
    nodes: Iterable[ast.AST] = ()
    with suppress(OSError, SyntaxError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        nodes = ast.walk(ast.parse((directory / name).read_bytes()))
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            module, level = getattr(node, "module", None), getattr(node, "level", 0)
            places = [os.path.join(name, *[".."] * level)] if level else roots
            for alias, place in product(node.names, places):
                files = _files_of(".".join(filter(None, [module, alias.name, "*"])))
                yield from (os.path.normpath(os.path.join(place, file)) for file in files)


def _files_named(value: object) -> Iterator[str]:
    if isinstance(value, str) and value.endswith(".py"):
        yield value
    elif isinstance(value, str) and DOTTED_PATH.holds(value) and not value.startswith("dlprof."):
        yield from _files_of(value)


def _files_of(dotted: str) -> Iterator[str]:
    """Yield the paths of the modules and packages that a dotted name may lead through."""
    parts = dotted.split(".")
    for module in ("/".join(parts[:length]) for length in range(1, len(parts))):
        yield from (f"{module}.py", f"{module}/__init__.py")
