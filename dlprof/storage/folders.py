"""Chooses the folders in which dlprof keeps data between runs."""

import os
import tempfile
from pathlib import Path

import psutil

SAMPLES_VARIABLE = "DLPROF_SAMPLE_CACHE"
NETWORK_FILESYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "ceph", "beegfs", "wekafs", "fuse.")


def cache_folder() -> Path:
    if chosen := os.environ.get("DLPROF_CACHE"):
        return Path(chosen).expanduser().absolute()
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "dlprof"
    if os.access(nearest_existing(usual), os.W_OK):
        return usual.absolute()
    return _own_folder_in(tempfile.gettempdir())


def samples_folder() -> Path:
    """Return the sample cache's folder. By default it avoids a home folder on a network."""
    if chosen := os.environ.get(SAMPLES_VARIABLE):
        return Path(chosen).expanduser().absolute()
    usual = cache_folder()
    is_far = "DLPROF_CACHE" not in os.environ and _filesystem(usual).startswith(NETWORK_FILESYSTEMS)
    return _own_folder_in("/var/tmp") if is_far else usual


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if os.path.exists(folder))


def _own_folder_in(folder: str) -> Path:
    user = os.getuid()
    return Path(folder, f"dlprof-cache-{user}")


def _filesystem(path: Path) -> str:
    real = path.resolve()
    mounts = [e for e in psutil.disk_partitions(all=True) if real.is_relative_to(e.mountpoint)]
    return max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype if mounts else ""
