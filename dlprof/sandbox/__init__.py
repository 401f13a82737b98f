"""Keeps a trial run of a script from changing the user's files.

The kernel refuses every change outside a few folders (`kernel.py`). So that the script still runs,
a preloaded library turns its changes into those of a private copy (`overlay/`).
"""

import getpass
import os
import re
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dlprof.config.options import Config
from dlprof.errors import ConfigError
from dlprof.sandbox import kernel
from dlprof.sandbox.overlay import BuildError, Overlay
from dlprof.storage import folders, store

# CUDA names its threads in /proc. A rule of its own shortens the check of each tensor in /dev/shm.
SYSTEM = ("/dev", "/dev/shm", "/proc")
REFUSED = re.compile(r"permission denied|bad system call", re.IGNORECASE)
NAMED_PATH = re.compile(r"""['"‘]([^'"’]+)['"’]|([^\s:]*/[^\s:]*):""")  # noqa: RUF001


@dataclass(frozen=True)
class Protection:
    """The paths that the user lets a trial write to for real."""

    writable: tuple[str, ...] = ()
    in_place: bool = False  # every path, so there is no sandbox

    @classmethod
    def of(cls, config: Config) -> "Protection":
        return cls(tuple(config.get("writable") or ()), bool(config.get("in_place")))

    def also_writable(self, folder: Path) -> "Protection":
        return Protection((*self.writable, str(folder)), self.in_place)

    def as_config(self) -> Config:
        return {"writable": list(self.writable), "in_place": self.in_place}


def require_available() -> None:
    if reason := kernel.why_unavailable():
        raise ConfigError(
            f"This system cannot protect your files from a trial run: {reason}. To let the script "
            "write, replace and remove files for real, add --in-place."
        )


class Sandbox:
    """The rules, the environment and the private copy of one trial, kept in `scratch`."""

    def __init__(self, scratch: Path, protection: Protection) -> None:
        require_available()
        self._scratch = scratch = scratch.resolve()
        writable = list(
            map(os.path.realpath, [scratch, *map(Path, protection.writable), *_caches()])
        )
        self._temporary = self._make_temporary_folder()
        self.overlay: Overlay | None = None
        with suppress(BuildError):  # the user has been told that writes are then refused
            self.overlay = Overlay(scratch, writable)
        self.rules = kernel.Rules([*writable, *SYSTEM], self.overlay is not None)

    def variables(self, environment: dict[str, str]) -> dict[str, str]:
        """Return what a process with that environment needs to run in the sandbox."""
        variables = {"TMPDIR": str(self._temporary)}
        if self.overlay:
            preloaded = [str(self.overlay.link), environment.get("LD_PRELOAD")]
            variables["LD_PRELOAD"] = ":".join(filter(None, preloaded))
        return variables

    def _make_temporary_folder(self) -> Path:
        """Make a TMPDIR with links to the real one's contents, since jobs stage data there."""
        (folder := self._scratch / "tmp").mkdir()
        with suppress(OSError):
            for each in Path(tempfile.gettempdir()).iterdir():
                if not each.name.startswith("dlprof-"):
                    (folder / each.name).symlink_to(each)
        return folder


def explain_refusal(error: str) -> str:
    """Add advice to a sandboxed script's error output, if it shows a refused write."""
    for line in reversed(error.splitlines()):
        if REFUSED.search(line):
            paths = [quoted or bare for quoted, bare in NAMED_PATH.findall(line)]
            path = paths[-1] if paths else "that path"
            return (
                f"{error}\ndlprof could not give this write to {path} a private copy, so it may "
                "have been refused. To allow it for real, add --writable with that file or its "
                "folder."
            )
    return error


def _caches() -> list[Path]:
    """Return the libraries' download and compile caches, and dlprof's own for samples.

    Not all of ~/.cache, where some projects keep their checkpoints.
    """

    def chosen(variable: str, usual: Path) -> Path:
        return Path(os.path.expanduser(os.environ.get(variable) or usual)).absolute()

    home, temporary = Path(os.path.expanduser("~")), Path(tempfile.gettempdir())
    usual = chosen("XDG_CACHE_HOME", home / ".cache")
    hugging_face, torch = chosen("HF_HOME", usual / "huggingface"), usual / "torch"
    user = f"uid_{os.getuid()}"
    with suppress(KeyError, OSError):  # a container's user may have no name
        user = getpass.getuser()
    caches = [
        chosen("HF_HUB_CACHE", hugging_face / "hub"),
        chosen("HF_DATASETS_CACHE", hugging_face / "datasets"),
        chosen("HF_MODULES_CACHE", hugging_face / "modules"),
        chosen("HF_XET_CACHE", hugging_face / "xet"),
        chosen("TORCH_HOME", torch) / "hub",
        chosen("PYTORCH_KERNEL_CACHE_PATH", torch / "kernels"),
        chosen("TORCH_EXTENSIONS_DIR", usual / "torch_extensions"),
        chosen("TORCHINDUCTOR_CACHE_DIR", temporary / f"torchinductor_{user}"),
        chosen("TRITON_CACHE_DIR", chosen("TRITON_HOME", home) / ".triton" / "cache"),
        chosen("CUDA_CACHE_PATH", home / ".nv" / "ComputeCache"),
        chosen("UV_CACHE_DIR", usual / "uv"),
    ]
    # A variable may name a folder that holds much more than a cache.
    more = [each.resolve() for each in (Path.cwd(), home, temporary)]
    caches = [c for c in caches if not any(each.is_relative_to(c.resolve()) for each in more)]
    for cache in caches:
        with suppress(OSError):  # Landlock can only open a folder that exists
            cache.mkdir(parents=True, exist_ok=True)
    return [*caches, folders.samples_folder() / f"samples-{store.VERSION}"]
