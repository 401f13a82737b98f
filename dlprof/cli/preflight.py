"""Checks what needs torch or the user's modules, in a process of its own."""

import json
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from dlprof.cli import protection
from dlprof.config.checking import Import
from dlprof.config.measure import Measure
from dlprof.config.options import Config
from dlprof.config.script import is_from_script
from dlprof.errors import ConfigError
from dlprof.supervisor.processes.launch import Launcher, python_module


def check(imports: list[Import], configs: list[Config]) -> None:
    """A crash or hang is left for the trial, which explains those better."""
    devices = sorted({config["device"].get("kind") for config in configs} & {"cuda", "mps"})
    if not imports and not devices:
        return
    if sys.stderr.isatty():
        print("Checking the config...", file=sys.stderr)
    request = {"imports": [asdict(each) for each in dict.fromkeys(imports)], "devices": devices}
    # A name may lie in the script itself, whose import runs it.
    scripts = [config for config in configs if is_from_script(config["dataset"])]
    launcher = Launcher(protection=protection.agreed_for(scripts[0]) if scripts else None)
    verdict = launcher.scratch / "verdict"
    try:
        with (launcher.scratch / "output").open("wb") as output:
            command = python_module("dlprof.trial.preflight", json.dumps(request), verdict)
            process = launcher.start(command, output, Path.cwd(), {})
        with suppress(subprocess.TimeoutExpired):
            process.wait(Measure(**configs[0]["measure"]).startup_limit)
        if verdict.exists():
            raise ConfigError(json.loads(verdict.read_text()))
    finally:
        launcher.close()
