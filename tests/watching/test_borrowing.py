"""A rerun starts the script as the watched command did."""

import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

from dlprof.storage import environments

import support

PROGRAMS = Path(__file__).with_name("programs")
WRAPPER = """\
cd src && export PREFIX={prefix} HF_TOKEN=not-for-others GLOO_SOCKET_IFNAME=lo
{prefix}/bin/python -m torch.distributed.run --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 \\
    --local-addr=127.0.0.1 borrowed.py
"""


def environment_without_hydra(prefix):
    """Make one that has all of this one's packages but dlprof and what it is configured with."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", prefix], check=True)
    (packages,) = prefix.glob("lib/*/site-packages")
    for each in (e for folder in site.getsitepackages() for e in Path(folder).glob("*")):
        if not any(name in each.name.lower() for name in ("dlprof", "hydra", "omegaconf", "xxh")):
            (packages / each.name).symlink_to(each)


@pytest.mark.exhaustive
def test_a_rerun_has_the_interpreter_folder_and_variables_of_a_wrapped_stream(tmp_path):
    def dlprof(*arguments, **variables):
        command = [sys.executable, "-m", "dlprof", *arguments]
        variables = os.environ | {"DLPROF_CACHE": str(tmp_path / "cache")} | variables
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    environment_without_hydra(prefix := tmp_path / "other")
    (tmp_path / "src").mkdir()
    shutil.copy(PROGRAMS / "borrowed.py", tmp_path / "src")
    (tmp_path / "src" / "beside_the_script").touch()
    (tmp_path / "run.sh").write_text(WRAPPER.format(prefix=prefix))
    dlprof("watch", "--out", "watched", "--", "bash", "run.sh", FROM_THE_SHELL="7")
    done = dlprof("rerun", "watched", *support.QUICK, "hydra.run.dir=again")
    assert support.records(tmp_path / "again", "loader")[0]["batch_size"] == 7
    assert "HF_TOKEN" in done.stderr
    (stored,) = (tmp_path / "cache" / "environments").iterdir()
    assert stored.stat().st_mode & 0o077 == 0 and "not-for-others" not in stored.read_text()
    assert "FROM_THE_SHELL" not in (tmp_path / "watched" / "stats.jsonl").read_text()


def test_the_present_shell_overrules_the_watched_one_but_not_the_wrapper(monkeypatch):
    monkeypatch.setenv("INHERITED", "then")
    watched = {"INHERITED": "then", "WRAPPED": "then", "RANK": "3", "DB": "db://me:hidden@host/"}
    name = environments.store(watched | {"DB_PASSWORD_PROD": "x", "SLACK_WEBHOOK_URL": "y"})
    monkeypatch.setenv("INHERITED", "now")
    monkeypatch.setenv("WRAPPED", "now")
    assert environments.load(name).variables() == {"WRAPPED": "then"}
    assert "needs DB" in environments.describe_gaps(name)
    assert "not stored here" in environments.describe_gaps("../../etc/passwd")
