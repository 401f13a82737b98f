"""Each signal, sent in each way, does to a watched script what it does to plain Python."""

import fcntl
import os
import shlex
import signal
import subprocess
import sys
import termios
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from dlprof.supervisor.processes.command import StandInCommand

from support import has_record, records, wait_for

SCRIPT = str(Path(__file__).with_name("programs") / "signalled.py")
CAUGHT = ["SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGTSTP"]
SLOW = pytest.mark.slow
FATAL = ["SIGKILL", *(pytest.param(name, marks=SLOW) for name in ("SIGINT", "SIGTERM", "SIGQUIT"))]
WITHOUT_AND_WITH = [False, pytest.param(True, marks=SLOW)]
TARGETS = ["process", "group", "all"]
FENCE = "SIGVTALRM"  # whatever was on its way has arrived before it


def watching(folder):
    return [sys.executable, "-m", "dlprof", "watch", "--out", str(folder / "out"), "--"]


class Job:
    def __init__(self, process, log, keyboard):
        self.process, self._log, self.keyboard = process, log, keyboard
        wait_for(lambda: log.exists() and log.read_text())
        self.script = psutil.Process(int(log.read_text().split()[0]))

    def send(self, name, target):
        number = getattr(signal, name)
        if target == "group":
            return os.killpg(self.process.pid, number)
        family = self.process.children(recursive=True) if target == "all" else []
        for member in [self.process, *family]:
            with suppress(psutil.NoSuchProcess):
                member.send_signal(number)

    def heard(self, action):
        """The signals that the script gets because of the action."""
        before = len(self._lines())
        action()
        wait_for(lambda: self._lines()[before:])
        self.send(FENCE, "process")
        wait_for(lambda: FENCE in self._lines()[before:])
        return self._lines()[before:-1]

    def status(self):
        with suppress(psutil.NoSuchProcess):
            return self.script.status().replace(psutil.STATUS_ZOMBIE, "gone")
        return "gone"

    def _lines(self):
        return self._log.read_text().split()


@contextmanager
def job(folder, prefix, has_terminal, *arguments, wrap=lambda command: command, typed=b""):
    keyboard, terminal = os.openpty()
    os.write(keyboard, typed)
    log = folder / f"{len(prefix)}.log"

    def take_terminal():
        if has_terminal:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    process = psutil.Popen(
        [*prefix, *wrap([sys.executable, SCRIPT, str(log), *arguments])],
        stdin=terminal if has_terminal else subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=take_terminal,
        env=os.environ | {"TMPDIR": str(folder)},
    )
    try:
        yield Job(process, log, keyboard)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        os.close(keyboard)
        os.close(terminal)


@pytest.mark.parametrize("has_terminal", WITHOUT_AND_WITH)
def test_a_script_that_handles_a_signal_gets_it_once(tmp_path, has_terminal):
    def table(prefix):
        with job(tmp_path, prefix, has_terminal, "handle", *CAUGHT, FENCE) as run:
            cells = {
                (name, target): run.heard(lambda: run.send(name, target))  # noqa: B023
                for name in CAUGHT
                for target in TARGETS
            }
            keys = (
                {"SIGINT": b"\x03", "SIGQUIT": b"\x1c", "SIGTSTP": b"\x1a"} if has_terminal else {}
            )
            for name, key in keys.items():
                cells[name, "key"] = run.heard(lambda: os.write(run.keyboard, key))  # noqa: B023
            return cells

    plain = table([])
    assert table(watching(tmp_path)) == plain == {cell: [cell[0]] for cell in plain}


@pytest.mark.parametrize("has_terminal", WITHOUT_AND_WITH)
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", FATAL)
def test_a_signal_ends_the_script_and_us_in_the_same_way(tmp_path, name, target, has_terminal):
    def ending(prefix):
        with job(tmp_path, prefix, has_terminal, "default") as run:
            run.send(name, target)
            code = run.process.wait(120)
            wait_for(lambda: run.status() == "gone")
            return code

    assert ending(watching(tmp_path)) == ending([]) == -getattr(signal, name)
    if (name, target) != ("SIGKILL", "all"):
        wait_for(lambda: has_record(tmp_path / "out", "summary"))
        assert records(tmp_path / "out", "summary")[0]["status"] == "interrupted"


@pytest.mark.parametrize("target", TARGETS)
def test_a_job_can_be_stopped_and_continued(tmp_path, target):
    with job(tmp_path, watching(tmp_path), False, "default") as run:
        run.send("SIGSTOP", target)
        wait_for(lambda: run.status() == psutil.STATUS_STOPPED)
        run.send("SIGCONT", target)
        wait_for(lambda: run.status() == psutil.STATUS_SLEEPING)


def test_a_script_that_is_continued_before_its_stand_in_is_not_stopped_again(tmp_path):
    with (
        job(tmp_path, [], False, "handle", "SIGCONT", "SIGUSR1", FENCE) as run,
        job(tmp_path, ["env"], False, "default") as stand_in,
    ):
        stand_in.send("SIGSTOP", "process")
        wait_for(lambda: stand_in.status() == psutil.STATUS_STOPPED)
        command = StandInCommand(run.script.pid, stand_in.script.pid)
        command.has_ended.wait = lambda _: stand_in.script.resume()  # during the first nap

        def poll_and_signal():
            command.poll()
            run.send("SIGUSR1", "process")

        assert run.heard(poll_and_signal) == ["SIGUSR1"]


def test_ctrl_z_and_fg_work_at_a_shell(tmp_path):
    def at_a_shell(command):
        line = shlex.join([*watching(tmp_path), *command])
        shell = ["bash", "-mc", f"{line}; echo $? > {tmp_path}/stopped; read; fg"]
        return ["sh", "-c", f"exec {shlex.join(shell)} 2>&0"]  # it finds its terminal there

    with job(tmp_path, [], True, "default", wrap=at_a_shell) as run:
        os.write(run.keyboard, b"\x1a")
        wait_for(lambda: (tmp_path / "stopped").exists() and (tmp_path / "stopped").read_text())
        assert int((tmp_path / "stopped").read_text()) == 128 + signal.SIGTSTP
        os.write(run.keyboard, b"\n")
        wait_for(lambda: run.status() == psutil.STATUS_SLEEPING)
        os.write(run.keyboard, b"\x03")
        wait_for(lambda: run.status() == "gone")


def test_a_script_that_makes_its_own_group_can_still_read_the_terminal(tmp_path):
    def reading_first(command):
        program = "import os, sys; os.setpgrp(); input(); os.execv(sys.argv[1], sys.argv[1:])"
        line = shlex.join([*watching(tmp_path), sys.executable, "-c", program, *command])
        return ["sh", "-c", f"exec {shlex.join(['bash', '-mc', f'{line}; true'])} 2>&0"]

    with job(tmp_path, [], True, "default", wrap=reading_first, typed=b"\n") as run:
        os.write(run.keyboard, b"\x03")
        wait_for(lambda: run.status() == "gone")


def test_a_script_behind_a_shell_gets_what_timeout_sends(tmp_path):
    def behind_a_shell(command):
        return ["bash", "-c", f"{shlex.join(command)}; true"]

    prefix = ["timeout", "1000", *watching(tmp_path)]
    with job(tmp_path, prefix, False, "default", wrap=behind_a_shell) as run:
        run.send("SIGALRM", "process")  # as if its time were up
        assert run.process.wait(120) == 124
        wait_for(lambda: run.status() == "gone")


def test_what_is_ignored_or_blocked_stays_so(tmp_path):
    def prepare():
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])

    show = ["grep", "-E", "SigIgn|SigBlk", "/proc/self/status"]
    plain, watched = (
        subprocess.run([*prefix, *show], preexec_fn=prepare, capture_output=True).stdout
        for prefix in ([], watching(tmp_path))
    )
    assert watched == plain != b""


@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-", ">&- <&-", "2>&1 | head -3"])
@pytest.mark.parametrize("status", [0, pytest.param(3, marks=SLOW)])
def test_the_exit_status_is_the_scripts_whatever_becomes_of_the_report(
    tmp_path, redirection, status
):
    command = shlex.join([*watching(tmp_path), sys.executable, "-c", f"print(1); exit({status})"])
    line = f"{command} {redirection}; exit ${{PIPESTATUS[0]}}"
    assert subprocess.run(["bash", "-c", line], capture_output=True).returncode == status
    assert (tmp_path / "out" / "report.html").exists()
