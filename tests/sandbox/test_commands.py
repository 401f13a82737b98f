"""Whatever dlprof cuts short leaves the user's files alone, and does not run as if it had ended."""

import os
import pty
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from dlprof.sandbox import kernel
from dlprof.supervisor.nodes import watchdog
from dlprof.workloads.prove import commands

import support
import warm
from support import unwrapped
from trees import plant, state_of

PROGRAMS = Path(__file__).with_name("programs")
LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *LOOPBACK]
BRIEF = ["--budget=1s", "--stop-after=0.3s", "--samples=32"]
BORROWED = ["dataset=script", "dataset.path=harmful.py", *support.QUICK]
COMMANDS = {
    "fix": ["fix", "--budget=1s", "--out={out}", "{allowed}", "harmful.py"],
    "prove": ["prove", *BRIEF, "--out={out}", "{allowed}", "bash run.sh", "bash run.sh"],
    "dataset=script": [*BORROWED, "hydra.run.dir={out}", "{allowed}"],
    "rerun": ["rerun", "../watched", *support.QUICK, "hydra.run.dir={out}", "{allowed}"],
}


@dataclass
class Project:
    folder: Path
    evidence: Path
    out: Path

    def start(self, *arguments, launcher=()):
        """In the home folder of a user who may write all of it."""
        values = {"out": self.out, "allowed": f"--writable={self.evidence}"}
        words = [each.format(**values) for each in map(str, arguments)]
        for path in [self.folder.parent, *self.folder.parent.rglob("*")] if launcher else ():
            os.lchown(path, os.getuid() or 65534, -1)
        self.before = state_of(self.folder)
        home = self.folder.parent
        variables = {"HOME": home, "DLPROF_CACHE": home / "cache"} if launcher else {}
        return subprocess.Popen(
            [*launcher, sys.executable, "-m", "dlprof", *words],
            env=os.environ | {name: str(value) for name, value in variables.items()},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, *arguments, **options):
        return support.finish(self.start(*arguments, **options), self.out, timeout=550)

    def assert_untouched(self):
        support.wait_for(lambda: not support.strays(self.out))
        assert state_of(self.folder) == self.before
        assert os.listdir(self.evidence) == ["started"]
        assert list(Path("/dev/shm").glob(f"{self.evidence.name}*")) == []


@pytest.fixture
def project(monkeypatch):
    """Not in pytest's folder, which only its owner can enter."""
    with tempfile.TemporaryDirectory(prefix="home-") as home:
        made = Project(
            plant(Path(home, "project")), Path(tempfile.mkdtemp(dir=home)), Path(home, "out")
        )
        shutil.copy(PROGRAMS / "harmful.py", made.folder)
        publishing = "cp c b/a; touch $EVIDENCE/published"
        script = f"trap 'touch $EVIDENCE/trap' EXIT\n{sys.executable} harmful.py\n{publishing}\n"
        (made.folder / "run.sh").write_text(script)
        monkeypatch.setenv("EVIDENCE", str(made.evidence))
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        monkeypatch.setenv(warm.MARK, str(made.out))
        monkeypatch.chdir(made.folder)
        yield made


def arguments_of(name, project):
    if name != "rerun":
        return COMMANDS[name]
    watch = project.start("watch", "--stop-after=1s", "--out=../watched", "harmful.py", "train")
    assert support.finish(watch, project.out).code == 0
    return [*COMMANDS[name], "dataset.args=[everything]"]


@pytest.mark.slow
@pytest.mark.table
@pytest.mark.parametrize("name", COMMANDS)
def test_as_an_ordinary_user_in_a_container(name, project):
    launcher = [sys.executable, PROGRAMS / "container.py"]
    done = project.run(*arguments_of(name, project), launcher=launcher)
    assert done.code == 0, done.stdout + done.stderr
    assert (project.evidence / "started").stat().st_uid != 0
    assert "private copy" in done.stderr and "srun" in done.stderr
    project.assert_untouched()


@pytest.mark.table
@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("name", COMMANDS)
def test_when_dlprof_is_interrupted_or_killed(name, ending, project):
    process = project.start(*arguments_of(name, project))
    support.wait_for((project.evidence / "started").exists)
    process.send_signal(ending)
    assert support.finish(process, project.out).code in (130, -signal.SIGKILL)
    project.assert_untouched()


@pytest.mark.exhaustive
def test_all_ranks_end_together(project):
    command = " ".join([*TORCHRUN, "harmful.py"])
    done = project.run("prove", *BRIEF, "--out={out}", "{allowed}", command, command)
    assert done.code == 0 and done.one("proof")["samples_compared"] >= 64  # 32 from each
    project.assert_untouched()


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["lightning", "trainer", "ranks"])
def test_frameworks_resume_log_and_save_under_fix(name, project):
    command = [
        *(TORCHRUN if name == "ranks" else [sys.executable]),
        PROGRAMS / "frameworks.py",
        name,
    ]
    subprocess.run([*command, "1"], check=True, capture_output=True)
    done = project.run("fix", "--budget=1s", "--out={out}", "--", *command, "1000")
    assert done.code == 0, done.stdout + done.stderr
    assert max(result["batches"] for result in done.records("result")) > 8  # so it has saved
    assert state_of(project.folder) == project.before


@pytest.mark.exhaustive
def test_watch_lets_a_slow_save_end_and_then_stops_the_script(project):
    done = project.run("watch", "--stop-after=1s", "--out={out}", "harmful.py", "slow_save")
    assert (done.code, (project.folder / "c").read_text()) == (0, "begun\nended\n")


@pytest.fixture
def here(cli, project, monkeypatch):
    monkeypatch.chdir(project.folder)
    project.before = state_of(project.folder)
    return cli


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["prove", "dataset=script"])
def test_a_long_set_up_is_awaited_and_explained(name, here, project, monkeypatch):
    for constant in ("FIRST_REMARK_S", "REMARK_EVERY_S", "LONG_S"):
        monkeypatch.setattr(watchdog, constant, 3)
    monkeypatch.setattr(commands, "PATIENCE_S", 8)
    if name == "prove":
        line = "warm harmful.py long_set_up"
        done = here("prove", *BRIEF, f"--out={project.out}", line, "exit 3")
        assert "status 3" in done.stdout  # so A got through
    else:
        done = here(*BORROWED, "dataset.args=[long_set_up]", "measure.startup_seconds=8")
        assert done.code == 0
    said = unwrapped(done.stderr)
    assert "is printing" in said and "Its last line: preparing" in said
    assert "set-up writes tokens.txt" in said and "once for real" in said
    assert state_of(project.folder) == project.before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "words"), [("idle", "no sign of work"), ("no_loader", "It trains, but gave no batch")]
)
def test_a_script_that_will_never_give_a_batch_is_ended(case, words, here, project, monkeypatch):
    monkeypatch.setattr(commands, "PATIENCE_S", 4)
    done = here("prove", *BRIEF, f"--out={project.out}", f"warm harmful.py {case}", "true")
    assert done.code and words in unwrapped(done.stdout)


@pytest.mark.slow
def test_a_large_file_that_each_start_copies_is_named(here, project, monkeypatch):
    monkeypatch.setattr(watchdog, "LARGE_BYTES", 4)
    done = here("prove", *BRIEF, f"--out={project.out}", "warm harmful.py large_copy", "exit 3")
    assert "opens c (" in unwrapped(done.stderr)


def test_checking_a_name_in_the_script_does_not_run_it_for_real(here, project):
    (project.folder / "unguarded.py").write_text("open('c', 'w')")
    before = state_of(project.folder)
    done = here("dataset=script", "dataset.path=unguarded.py", "workload._target_=unguarded.work")
    assert done.code == 2 and "unguarded has no work" in unwrapped(done.stderr)
    assert state_of(project.folder) == before


@pytest.fixture
def old_kernel(monkeypatch):
    monkeypatch.setattr(kernel, "_landlock_version", lambda: 0)


@pytest.mark.parametrize("name", ["fix", "prove", "dataset=script"])
def test_without_protection_or_a_terminal_nothing_starts(name, old_kernel, here, project):
    values = {"out": project.out, "allowed": f"--writable={project.evidence}"}
    done = here(*(word.format(**values) for word in COMMANDS[name]))
    assert done.code == 2 and "Landlock" in done.stderr and "--in-place" in done.stderr
    assert (state_of(project.folder), os.listdir(project.evidence)) == (project.before, [])


@pytest.mark.parametrize(
    ("answer", "flags", "runs"), [("y", [], True), ("", [], False), ("", ["--in-place"], True)]
)
def test_without_protection_the_user_decides(
    answer, flags, runs, old_kernel, here, project, monkeypatch
):
    keyboard, terminal = pty.openpty()
    with open(keyboard, "w", buffering=1) as keys, open(terminal) as typed:
        print(answer, file=keys)
        monkeypatch.setattr(sys, "stdin", typed)
        monkeypatch.setattr(type(sys.stderr), "isatty", lambda _: True)
        done = here("prove", *flags, f"--out={project.out}", "touch real", "true")
    assert ("Run it anyway?" in done.stderr) == (not flags)
    assert (project.folder / "real").exists() == runs


def test_a_rerun_does_not_inherit_leave_to_write(here, project, monkeypatch):
    first = here(*BORROWED, "dataset.args=[train]", "in_place=true", "measure.probes=false")
    assert first.code == 0 and "runs in place" in first.stderr
    again = here("rerun", str(first.out), "dataset.args=[harm]", f"hydra.run.dir={project.out}")
    assert "ended without iterating" in again.stderr
    assert state_of(project.folder) == project.before


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["fix", "--writable", "missing", "harmful.py"], "missing does not exist"),
        ([*BORROWED, "--writable", "a, (b)"], "a, (b) does not exist"),
        ([*BORROWED, "writable=a"], "a list of paths"),
        ([*BORROWED, "in_place=maybe"], "in_place"),
    ],
)
def test_a_wrong_call(arguments, words, here):
    done = here(*arguments)
    assert done.code == 2 and words in unwrapped(done.stderr)
