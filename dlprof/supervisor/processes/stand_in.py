"""Runs a command as if it had been started in this process's place.

The command shares this process's group, session and terminal, so whatever is sent to any of those
reaches it directly. Only a signal for this process alone has to be passed on. To tell the two
apart, a witness process stands beside the command: what the witness got, the command got too.

Handing the process id itself to the command would need no witness. But then nobody could learn
its exit status, and the shell, the container or the job would be over before the report was made.
"""

import math
import os
import resource
import select
import signal
import subprocess
import sys
from collections import deque
from contextlib import suppress
from time import monotonic
from typing import IO, NoReturn

# A scheduler signals a job's processes one after another, so the witness gets this long.
WITNESS_PATIENCE_S = 0.15
WITNESS_MEMORY_S = 1.0  # the witness may also have come first
ANSWER_PATIENCE_S = 5.0
# `timeout` signals the process and then its group. The command would take those two for one.
SAME_SIGNAL_S = 0.05
# A signal this soon after the command's end was still meant for the command.
LATE_SIGNAL_S = 1.0
ENDING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
STOPPING = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
WARNING = {signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU}  # how schedulers announce pre-emption
NEVER_PASSED = {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD, signal.SIGPIPE}

# The witness writes the number of each signal, and answers a question with a zero. If its input
# closes, this process was killed outright, so it kills the command. Its arguments are the
# command's, and its text does not name this package, so that pkill takes it for the command.
WITNESS = """
import os, signal
for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
    signal.signal(number, lambda *_: None)
os.set_blocking(1, False)
signal.set_wakeup_fd(1, warn_on_full_buffer=False)
signal.pthread_sigmask(signal.SIG_SETMASK, [])
os.write(1, b"\\0")
if command := os.read(0, 16):
    try:
        while os.read(0, 1):
            os.write(1, b"\\0")
    finally:
        os.kill(int(command), signal.SIGKILL)
"""


def catchable_signals() -> set[int]:
    return set(map(int, signal.valid_signals())) - NEVER_PASSED


def exit_as(code: int) -> NoReturn:
    """Exit with `code`, or die of that signal if it is negative. A shell ends its loop only if a
    command really died of the signal."""
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would replace the command's dump
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        signal.raise_signal(-code)
        code = 128 - code  # the first process of a container cannot signal itself
    sys.exit(code)


class _SignalWitness:
    def __init__(self, command: list[str]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", WITNESS, *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
        )
        assert self._process.stdin and self._process.stdout
        self._questions, self.pipe = self._process.stdin, self._process.stdout.fileno()
        self.is_alive = True
        self._seen: deque[tuple[float, int]] = deque(maxlen=256)
        self._await_answer()

    def stand_by(self, pid: int) -> None:
        with suppress(OSError):
            self._questions.write(b"%16d" % pid)

    def listen(self) -> bool:
        """Note the signals that the witness reports, and return whether it has answered."""
        heard = os.read(self.pipe, 256)
        self.is_alive = bool(heard)
        self._seen.extend((monotonic(), number) for number in heard if number)
        return 0 in heard

    def confirms(self, number: int, since: float) -> bool:
        """Return whether the witness got this signal after `since`, counting each signal once. Ask
        it first, since its answer comes after any signal that was on its way."""
        with suppress(OSError):
            self._questions.write(b"?")
            self._await_answer()
        sighting = next((s for s in self._seen if s[1] == number and s[0] >= since), None)
        if sighting:
            self._seen.remove(sighting)
        return sighting is not None

    def dismiss(self) -> None:
        self._process.kill()
        self._process.communicate()

    def _await_answer(self) -> None:
        while self.is_alive and select.select([self.pipe], [], [], ANSWER_PATIENCE_S)[0]:
            if self.listen():
                return


class StandIn:
    """Starts a command, and passes on its signals and its exit status. It may raise OSError."""

    def __init__(self, command: list[str], environment: dict[str, str]) -> None:
        self.was_signalled = False
        self._pending: deque[tuple[float, int]] = deque()
        self._shared_at: dict[int, float] = {}  # when the command last got a signal directly
        self._stop_signal: int | None = None  # such as that of Ctrl-Z, until the job goes on
        self._is_stopped = False
        self._witness = _SignalWitness(command)
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        self._handlers = {
            number: signal.signal(number, lambda *_: None)
            for number in catchable_signals() | {signal.SIGCHLD}
        }
        self._signals, self._alarm = os.pipe()
        os.set_blocking(self._alarm, False)
        signal.set_wakeup_fd(self._alarm, warn_on_full_buffer=False)
        try:
            self.process = subprocess.Popen(
                command, env=environment, close_fds=False, preexec_fn=self._as_inherited
            )
        except OSError:
            self._witness.dismiss()
            self._restore()
            raise
        self._witness.stand_by(self.process.pid)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])

    def wait(self) -> int:
        """Return the command's return code, once it has ended."""
        try:
            while (code := self._poll()) is None:
                self._relay()
            self.process.returncode = code
            return code
        finally:  # after a fault here too, or the witness would end the command
            self.process.wait()
            self._witness.dismiss()

    def last_words(self, pipe: IO[bytes]) -> bytes:
        """Read a pipe until it closes, unless this process is asked to end meanwhile."""
        words, ended = b"", monotonic()
        try:
            while True:
                if pipe.fileno() in select.select([pipe.fileno(), self._signals], [], [])[0]:
                    if not (more := os.read(pipe.fileno(), 256)):
                        return words
                    words += more
                else:
                    is_ending = ENDING & set(os.read(self._signals, 256))
                    if is_ending and monotonic() > ended + LATE_SIGNAL_S:
                        return words
        finally:
            self._restore()

    def _as_inherited(self) -> None:
        """Make the new process ignore and block the signals that it would without dlprof."""
        signal.set_wakeup_fd(-1)
        for number, handler in self._handlers.items():
            # Python itself ignores SIGXFSZ.
            is_ignored = handler == signal.SIG_IGN and number != signal.SIGXFSZ
            signal.signal(number, signal.SIG_IGN if is_ignored else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def _restore(self) -> None:
        signal.set_wakeup_fd(-1)
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
        os.close(self._signals)
        os.close(self._alarm)

    def _poll(self) -> int | None:
        pid, status = os.waitpid(self.process.pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
        if pid and (os.WIFEXITED(status) or os.WIFSIGNALED(status)):
            self._take_signals(wait_s=0)
            return os.waitstatus_to_exitcode(status)
        if pid:
            self._is_stopped = os.WIFSTOPPED(status)
            if self._is_stopped and self._has_left_the_group():
                self._act_for_its_group(os.WSTOPSIG(status))
        return None

    def _has_left_the_group(self) -> bool:
        """Return whether the command left the group that this process leads. Without dlprof it
        would be the leader, and its setpgrp() would have changed nothing."""
        with suppress(OSError):
            return os.getpgid(self.process.pid) == self.process.pid and os.getpgrp() == os.getpid()
        return False

    def _act_for_its_group(self, stop_signal: int) -> None:
        """Lend the command the terminal if it was stopped for using it, or else note its Ctrl-Z."""
        is_for_terminal = stop_signal in (signal.SIGTTIN, signal.SIGTTOU)
        with suppress(OSError), open("/dev/tty") as terminal:
            if os.tcgetpgrp(terminal.fileno()) == os.getpgrp() and is_for_terminal:
                os.tcsetpgrp(terminal.fileno(), self.process.pid)
                os.killpg(self.process.pid, signal.SIGCONT)
                return
        if stop_signal in STOPPING:
            self._stop_signal = stop_signal

    def _relay(self) -> None:
        if self._is_stopped and self._stop_signal and not self._take_signals(wait_s=0):
            self._stop_too(self._stop_signal)
        elif not self._pending:
            self._take_signals(wait_s=None)
        elif (left_s := self._pending[0][0] + WITNESS_PATIENCE_S - monotonic()) > 0:
            self._take_signals(left_s)
        else:
            self._pass_on(*self._pending.popleft())

    def _take_signals(self, wait_s: float | None) -> bool:
        pipes = [self._signals, self._witness.pipe] if self._witness.is_alive else [self._signals]
        ready = select.select(pipes, [], [], wait_s)[0]
        if self._witness.pipe in ready:
            self._witness.listen()
        for number in os.read(self._signals, 256) if self._signals in ready else b"":
            self.was_signalled |= number in (ENDING | WARNING)
            if number in STOPPING | {signal.SIGCONT}:
                self._stop_signal = None if number == signal.SIGCONT else number
            if number != signal.SIGCHLD:
                self._pending.append((monotonic(), number))
        return bool(ready)

    def _pass_on(self, received: float, number: int) -> None:
        pid = self.process.pid
        with suppress(OSError):  # it has just ended, or belongs to another user now
            if self._witness.confirms(number, since=received - WITNESS_MEMORY_S):
                self._shared_at[number] = received
                if self._has_left_the_group():
                    os.killpg(pid, number)
            elif received - self._shared_at.get(number, -math.inf) > SAME_SIGNAL_S:
                os.kill(pid, number)

    def _stop_too(self, number: int) -> None:
        """Stop this process too, since that is how the shell learns that the job has stopped."""
        self._stop_signal = None
        self._pending = deque(each for each in self._pending if each[1] != number)
        handler = signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        signal.signal(number, handler)
