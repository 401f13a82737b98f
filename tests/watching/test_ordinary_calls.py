"""Commands that people really type, and Pythons that wrappers really start."""

import ast
import os
import subprocess
import sys

import pytest

from dlprof.instrument.sampling import sampler
from dlprof.system.code_owners import SITE
from dlprof.wire import recordings

from support import records, unwrapped, wait_for


@pytest.mark.parametrize("verb", ["watch", "fix"])
@pytest.mark.parametrize(
    ("name", "said"),
    [("a.ipynb", "nbconvert --to script"), ("a.sh", "-- bash"), ("a.yaml", "is no script")],
)
def test_a_file_that_is_not_python_is_not_run_as_python(verb, name, said, cli, tmp_path):
    (tmp_path / name).write_text("{}")
    done = cli(verb, str(tmp_path / name))
    assert done.code == 2 and said in unwrapped(done.stderr)


@pytest.mark.parametrize(("program", "is_told"), [("pass", True), ("exit(3)", False)])
def test_only_a_command_that_ends_well_is_told_that_it_has_no_loader(program, is_told, tmp_path):
    command = ["-m", "dlprof", "watch", f"--out={tmp_path}", "--", sys.executable, "-c", program]
    subprocess.run([sys.executable, *command], capture_output=True)
    assert [each["code"] for each in records(tmp_path, "note")] == ["no_loader"] * is_told


def test_sitecustomize_has_no_syntax_or_module_that_an_old_python_lacks():
    nodes = list(ast.walk(ast.parse((SITE / "sitecustomize.py").read_text())))
    assert not [e for e in nodes if isinstance(e, ast.JoinedStr | ast.Starred | ast.NamedExpr)]
    imported = {name.name for each in nodes if isinstance(each, ast.Import) for name in each.names}
    assert imported == {"os", "sys", "sitecustomize", "_dlprof_attach"}


def test_without_the_gil_no_other_threads_stack_is_read(monkeypatch):
    monkeypatch.setattr(sys, "_is_gil_enabled", lambda: False, raising=False)
    monkeypatch.setattr(sys, "_current_frames", lambda: pytest.fail("it could crash"))
    assert sampler.StackSample(0.1, 0.0).frames == {}


def test_the_sampler_has_ended_before_python_does():
    program = """
import atexit, threading, time
atexit.register(lambda: print(is_busy, sampler.stack_sampler.thread))  # runs after the sampler's
from dlprof.instrument.sampling import sampler

class Slow(sampler.Subscriber):
    def interval_s(self):
        return 0.001

    def on_sample(self, sample):
        global is_busy
        is_busy = True
        begun.set()
        time.sleep(0.05)
        is_busy = False

sampler.CLOSING_S, begun = 100, threading.Event()
sampler.stack_sampler.subscribe(Slow())
begun.wait()
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False None\n"


@pytest.mark.slow
def test_a_killed_fix_leaves_nothing_behind(tmp_path):
    for name in ("cache", "tmp", "job"):
        (tmp_path / name).mkdir()
    variables = os.environ | {"DLPROF_CACHE": f"{tmp_path}/cache", "TMPDIR": f"{tmp_path}/tmp"}
    command = [sys.executable, "-m", "dlprof", "fix", "--in-place", "--", "sh", "-c"]
    with subprocess.Popen(
        [*command, "> begun; sleep 600"], cwd=tmp_path / "job", env=variables
    ) as fix:
        wait_for((tmp_path / "job/begun").exists)
        fix.kill()
    wait_for(lambda: not any((tmp_path / "tmp").iterdir()))
    assert not list((tmp_path / "cache").glob("watch-*"))


DRAWS = """
import os, random, numpy, torch, torch.multiprocessing
from dlprof.instrument.script.recording import seeds
for module in seeds.FUNCTIONS:
    seeds.attach(module)

def draw(_rank):
    os.write(1, f"{random.random()} {numpy.random.rand()} {torch.rand(1).item()}\\n".encode())

if __name__ == "__main__":
    torch.multiprocessing.spawn(draw, nprocs=2)
    for name in ("SLURM_PROCID", "LOCAL_RANK"):
        os.environ[name] = "1"
        for module in seeds.FUNCTIONS:
            seeds.attach(module)
        draw(0)
        del os.environ[name]
"""


@pytest.mark.slow
def test_a_proof_seeds_ranks_apart_whatever_starts_them(tmp_path):
    recordings.Plan(samples=8, seconds=1).write(tmp_path)
    (tmp_path / "draws.py").write_text(DRAWS)
    variables = os.environ | {recordings.VARIABLE: str(tmp_path)}
    first, again = (
        sorted(
            subprocess.check_output([sys.executable, tmp_path / "draws.py"], env=variables).split()
        )
        for _ in range(2)
    )
    assert first == again and len(set(first)) == 4 * 3
