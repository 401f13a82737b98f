"""Builds the library that gives a trial's writes a private copy. `overlay.h` says how it works."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from dlprof.records.writer import atomic_path
from dlprof.sandbox.kernel import CHECKED_MARK
from dlprof.storage.folders import cache_folder

SOURCES = Path(__file__).parent
FLAGS = ("-shared", "-fPIC", "-O2", "-w", f"-DCHECKED_MARK={CHECKED_MARK}")
# Before glibc 2.34, some of the functions that the overlay replaces are in these libraries.
LINKED = ("-Wl,--no-as-needed", "-ldl", "-lrt", "-lpthread")
FILTER_BYTES = 1 << 16  # a power of two
# The kinds of mark that dlprof reads.
COPIED, READ_BACK = "c", "r"


class BuildError(Exception):
    """The library could not be built."""


@cache
def build_library() -> Path:
    """Return the library for this machine, which is compiled once and then cached."""
    texts = [file.read_bytes() for file in sorted(SOURCES.glob("*.[ch]"))]
    machine = repr((FLAGS, platform.machine(), platform.libc_ver())).encode()
    name = hashlib.sha256(b"".join([machine, *texts])).hexdigest()[:16]
    library = cache_folder() / "overlay" / f"{name}.so"
    if library.exists():
        return library
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(library) as draft:
            sources = sorted(SOURCES.glob("*.c"))
            command: list[str | Path] = [*_compiler(), *FLAGS, *sources, "-o", draft, *LINKED]
            subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
    except subprocess.CalledProcessError as error:
        raise BuildError(f"the C compiler failed: {error.stderr.strip()[:300]}") from None
    except OSError as error:
        raise BuildError(str(error)) from None
    return library


def _compiler() -> list[str]:
    for command in (os.environ.get("CC"), "cc", "gcc", "clang"):
        if command and shutil.which(shlex.split(command)[0]):
            return shlex.split(command)
    if find_spec("ziglang"):
        return [sys.executable, "-m", "ziglang", "cc"]
    raise BuildError("there is no C compiler")


class Overlay:
    """The private copy that receives one trial's writes."""

    def __init__(self, folder: Path, writable: list[str]) -> None:
        self._folder, self.link = folder, folder / "overlay.so"
        self.link.symlink_to(build_library())
        for name in ("copy", "marks", "shm"):
            (folder / name).mkdir()
        (folder / "names").write_bytes(bytes(FILTER_BYTES))
        (folder / "writable").write_bytes(b"".join(os.fsencode(p) + b"\0" for p in writable))

    def marked(self, kind: str) -> set[Path]:
        """Return the paths that were `COPIED` from the user's files, or `READ_BACK`."""
        return {link.readlink() for link in (self._folder / "marks").glob(f"{kind}*")}

    def files(self) -> dict[Path, int]:
        """Return the size of each private file, by the path that the trial knows it by."""
        root, sizes = self._folder / "copy", {}
        for folder, _, names in os.walk(root):
            for file in (Path(folder, name) for name in names):
                with suppress(OSError):  # the trial is still running
                    sizes["/" / file.relative_to(root)] = file.lstat().st_size
        return sizes
