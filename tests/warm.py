"""Forks trials from a server that has imported torch, which spares each one several seconds.

`server()` runs one, and `python -m warm ARGUMENTS` is then dlprof with such trials. They
are still processes with sessions of their own, and run the same module as a cold one would.
"""

import ctypes
import gc
import json
import os
import resource
import runpy
import select
import shlex
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

from dlprof.sandbox import kernel, overlay
from dlprof.supervisor.processes import launch
from dlprof.supervisor.processes.launch import start_in_session as start_cold

SOCKET, MARK = "DLPROF_TEST_SERVER", "DLPROF_TEST_MARK"
PIDFD_OPEN = 434  # Python's portable builds lack os.pidfd_open
PRELOADED = (
    "torch",
    "torchvision",
    "dlprof.trial.tasks",
    "dlprof.trial.ranks",
    "dlprof.config.targets",
)


class Forked:
    """As much of a Popen as dlprof uses. The server says its id, and later its return code."""

    def __init__(self, request, output):
        self._link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._link.connect(os.environ[SOCKET])
        socket.send_fds(self._link, [json.dumps(request).encode()], [output.fileno()])
        self.pid, self.returncode = int(self._link.recv(32)), None

    def poll(self, seconds=0):
        if self.returncode is None and select.select([self._link], [], [], seconds)[0]:
            with self._link:
                self.returncode = int(self._link.recv(32))
        return self.returncode

    def wait(self, timeout):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired("a forked trial", timeout)
        return self.returncode


def start_warm(command, output, directory, environment, rules):
    """Of the commands that go to a shell, only one that starts with `warm SCRIPT` is forked."""
    is_for_a_shell = command[1] == "-c"
    if command[1] == "record" or (is_for_a_shell and not command[2].startswith("warm ")):
        return start_cold(command, output, directory, environment, rules)
    request = {
        "argv": shlex.split(command[2])[1:] if is_for_a_shell else command[2:],
        "directory": str(directory),
        "environment": environment,
        "rules": rules,
        "cores": list(os.sched_getaffinity(0)),
        "open_files": resource.getrlimit(resource.RLIMIT_NOFILE),
    }
    return Forked(request, output)


def sessions(mark):
    """Of the trials that were forked for one command. They show the server's environment."""
    lines = Path(os.environ[SOCKET]).with_name("sessions").read_text().splitlines()
    return {pid for owner, pid in map(json.loads, lines) if owner == mark}


@contextmanager
def server():
    with (
        tempfile.TemporaryDirectory(prefix="warm-") as folder,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
    ):
        os.environ[SOCKET] = f"{folder}/socket"
        Path(folder, "sessions").touch()
        listener.bind(os.environ[SOCKET])
        listener.listen()  # requests wait here while the server imports
        command = [sys.executable, __file__, "--serve", str(listener.fileno())]
        # The overlay does nothing until a fork starts it.
        variables = os.environ | {"LD_PRELOAD": str(overlay.build_library())}
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], env=variables
        ):
            listener.close()
            yield


def serve(listener):
    """Until its input closes. Only a forked trial returns, with its request and its output."""
    for name in PRELOADED:
        import_module(name)
    gc.freeze()  # or each trial's collections would go through all of that
    running = {}  # each trial's id and link, by a descriptor that is readable once it has ended
    while sys.stdin not in (ready := select.select([sys.stdin, listener, *running], [], [])[0]):
        for ended in running.keys() & ready:
            pid, link = running.pop(ended)
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            os.close(ended)
            with link, suppress(OSError):  # its supervisor was killed
                link.send(b"%d" % code)
        if listener in ready:
            link = listener.accept()[0]
            message, (output,), *_ = socket.recv_fds(link, 1 << 20, 1)
            request = json.loads(message)
            if not (pid := os.fork()):
                for descriptor in running:
                    os.close(descriptor)
                for each in (listener, *(other for _, other in running.values())):
                    each.close()
                os.setsid()
                with Path(os.environ[SOCKET]).with_name("sessions").open("a") as log:
                    print(json.dumps([request["environment"].get(MARK), os.getpid()]), file=log)
                with link:
                    link.send(b"%d" % os.getpid())
                return request, output
            os.close(output)
            running[ctypes.CDLL(None).syscall(PIDFD_OPEN, pid, 0)] = pid, link
    os._exit(0)


def become_trial(request, output):
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.stdout.reconfigure(write_through=True, line_buffering=True)
    os.chdir(request["directory"])
    os.sched_setaffinity(0, request["cores"])
    resource.setrlimit(resource.RLIMIT_NOFILE, request["open_files"])
    os.environ.clear()
    os.environ.update(request["environment"])
    tempfile.tempdir = None
    if request["rules"]:
        kernel.confine(kernel.Rules(*request["rules"]))
        ctypes.CDLL(None).dlprof_start_overlay(os.environb[b"LD_PRELOAD"].split(b":")[0])
    if threads := os.environ.get("OMP_NUM_THREADS"):
        sys.modules["torch"].set_num_threads(int(threads))
    sys.path[0], sys.argv = os.getcwd(), request["argv"]
    if "DLPROF_WATCH" in os.environ:
        return run_watched(sys.argv[0])
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


def run_watched(script):
    """What sitecustomize does as each module is imported, which here they already are."""
    if os.environ["DLPROF_RECORD"]:
        for module in ("random", "numpy.random", "torch"):
            import_module("dlprof.instrument.script.recording.seeds").attach(module)
    import_module("dlprof.instrument.script.loaders").attach()
    if os.environ.get("DLPROF_QUESTIONS"):
        import_module("dlprof.trial.switching").attach()
    if "DLPROF_FIXES" in os.environ:
        import_module("dlprof.fixes.apply").attach()
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        become_trial(*serve(socket.socket(fileno=int(sys.argv[2]))))
    else:
        launch.start_in_session = start_warm
        runpy.run_module("dlprof", run_name="__main__", alter_sys=True)
