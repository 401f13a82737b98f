"""Chooses the folders in which dlprof keeps data between runs."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from dlprof.errors import ConfigError
from dlprof.records.writer import nearest_existing
from dlprof.system.machine import mount_of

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
    mount = None if "DLPROF_CACHE" in os.environ else mount_of(usual)
    is_far = mount and mount.fstype.startswith(NETWORK_FILESYSTEMS)
    return _own_folder_in("/var/tmp") if is_far else usual


def _own_folder_in(folder: str) -> Path:
    """Anyone can make a folder of this name first, and dlprof runs code that it keeps there."""
    own = Path(folder, f"dlprof-cache-{os.getuid()}")
    with suppress(OSError):
        own.mkdir(mode=0o700)
    if own.is_symlink() or (own.exists() and own.stat().st_uid != os.getuid()):
        raise ConfigError(f"{own} is not a folder of your own. Choose another with DLPROF_CACHE.")
    return own
