"""Starts trial processes under a guardian, which ends them and removes their scratch folder."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import IO

from dlprof.config.trackers import TRIAL_VARIABLE
from dlprof.errors import ConfigError
from dlprof.sandbox import Protection, Sandbox, explain_refusal, kernel
from dlprof.sandbox.overlay import Overlay
from dlprof.system.code_owners import INSTALLED, PACKAGE, SITE, holds_libraries


def python_module(module: str, *args: str | Path) -> list[str]:
    return [sys.executable, "-m", module, *map(str, args)]


def child_environment() -> dict[str, str]:
    """Return this process's environment, extended so that a child imports this same dlprof."""
    environment = dict(os.environ)
    if not INSTALLED.search(f"{PACKAGE.parent}/"):
        paths = filter(None, [environment.get("PYTHONPATH"), str(PACKAGE.parent)])
        environment["PYTHONPATH"] = os.pathsep.join(paths)
    return environment


def watching_variables(scratch: str, fetch: str | None) -> dict[str, str]:
    """Return the variables that make a command's Python processes report to `scratch`."""
    return site_variables() | {"DLPROF_WATCH": scratch, "DLPROF_FETCH": fetch or ""}


def site_variables(environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Return the variables that make a command's Python processes run dlprof's `sitecustomize`."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(SITE), environment.get("PYTHONPATH")]))}


def lending_variables() -> dict[str, str]:
    """Return the variable by which that `sitecustomize` lends dlprof's dependencies to a Python."""
    return {"DLPROF_LENDS": os.pathsep.join(filter(holds_libraries, sys.path))}


def start_in_session(
    command: list[str],
    output: IO[bytes],
    directory: Path,
    environment: dict[str, str],
    rules: kernel.Rules | None,
) -> subprocess.Popen[bytes]:
    """Start `command` in a new session, so that Ctrl-C reaches only the supervisor."""
    return subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        cwd=directory,
        env=environment,
        preexec_fn=partial(kernel.confine, rules) if rules else None,
        start_new_session=True,
    )


class Launcher:
    """Owns a trial's scratch folder, guardian and sandbox, and starts its processes."""

    def __init__(
        self,
        parent: Path | None = None,
        prefix: str = "dlprof-",
        protection: Protection | None = None,
    ) -> None:
        """Pass `protection` to run the user's script so that it cannot change their files."""
        protection = None if protection and protection.in_place else protection
        if protection and {" ", ":"} & set(tempfile.gettempdir()):
            parent = Path("/tmp")  # LD_PRELOAD cannot name a path with those
        try:
            self.scratch = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
        except OSError as error:
            raise ConfigError(f"No temporary folder: {error}. Point TMPDIR at one.") from None
        self._processes: list[subprocess.Popen[bytes]] = []
        self._guardian = subprocess.Popen(
            python_module("dlprof.supervisor.processes.guardian", self.scratch),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            env=child_environment(),
            start_new_session=True,
            bufsize=0,
        )
        self._sandbox = Sandbox(self.scratch, protection) if protection else None

    @property
    def overlay(self) -> Overlay | None:
        return self._sandbox.overlay if self._sandbox else None

    def explain(self, error: str) -> str:
        """Add advice to an error that the sandbox may have caused."""
        return explain_refusal(error) if self._sandbox else error

    def start(
        self, command: list[str], output: IO[bytes], directory: Path, variables: dict[str, str]
    ) -> subprocess.Popen[bytes]:
        environment = child_environment() | variables | {TRIAL_VARIABLE: str(self.scratch)}
        environment |= self._sandbox.variables(environment) if self._sandbox else {}
        rules = self._sandbox.rules if self._sandbox else None
        process = start_in_session(command, output, directory, environment, rules)
        self._processes.append(process)
        assert self._guardian.stdin is not None
        self._guardian.stdin.write(b"%d\n" % process.pid)
        return process

    def close(self) -> None:
        if self._guardian.returncode is None:
            self._guardian.communicate()
        for process in self._processes:
            process.poll()
