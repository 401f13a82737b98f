import subprocess
from contextlib import closing

import pytest

from dlprof.sandbox import Protection, kernel
from dlprof.supervisor.processes import launch
from dlprof.supervisor.processes.launch import Launcher

import warm


@pytest.fixture(autouse=True)
def landlock():
    if reason := kernel.why_unavailable():
        pytest.skip(reason)


@pytest.fixture
def confined(tmp_path, monkeypatch):
    """Runs a command to its end in a sandbox, and returns its status and what it printed."""
    monkeypatch.setattr(launch, "start_in_session", warm.start_cold)

    def run(command, folder, writable=()):
        protection = Protection(tuple(map(str, writable)))
        with closing(Launcher(protection=protection)) as launcher:
            with (output := launcher.scratch / "output").open("wb") as file:
                code = launcher.start(list(map(str, command)), file, folder, {}).wait(300)
            return subprocess.CompletedProcess(command, code, launcher.explain(output.read_text()))

    return run
