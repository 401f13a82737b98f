"""An imitation of other systems, which shows that dlprof's own fallbacks work and no more."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import QUICK, run, unwrapped


@pytest.fixture
def elsewhere(tmp_path):
    paths = [str(Path(__file__).with_name("not_linux")), os.environ.get("PYTHONPATH", "")]
    return lambda *keys: run(
        tmp_path / "out", *keys, cold=True, PYTHONPATH=os.pathsep.join(filter(None, paths))
    )


@pytest.mark.slow
def test_a_run_works_and_says_what_it_could_not_measure(elsewhere):
    done = elsewhere("loader.num_workers=1", "loader.batch_size=2", "measure.cache=cold", *QUICK)
    assert done.code == 0, done.stderr
    assert done.one("loader")["start_method"] == "spawn"
    assert done.one("summary")["samples_per_s"] and done.records("stage")
    assert done.one("summary")["peak_memory_bytes"] is None
    for expected in ("does not report PSS", "has no /proc", "be cold"):
        assert expected in unwrapped(done.stdout).replace("is not cold", "be cold")


def test_fork_is_refused(elsewhere):
    done = elsewhere("mp_context=fork")
    assert (done.code, "spawn" in done.stderr) == (2, True)


@pytest.mark.exhaustive
def test_checkpoints_load_and_nothing_is_passed_off_as_cold(elsewhere, tmp_path):
    done = elsewhere("workload=tensor_load", "workload.end=1MB", f"workload.dir={tmp_path}")
    assert done.code == 0, done.stderr
    assert {each["error"] for each in done.records("load")} == {None}
    assert "cold" not in {each["cache"] for each in done.records("load")}
    assert "cold" in done.stdout


@pytest.mark.parametrize("use", ["import dlprof.cli.main", "dlprof.profile"])
def test_windows_is_sent_to_wsl(use):
    script = f"import sys, dlprof; sys.platform = 'win32'\nwith dlprof.stage('a'): print(1)\n{use}"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "1\n") and "WSL" in done.stderr
