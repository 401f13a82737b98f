"""Runs py-spy, which reads a process's memory without pausing it."""

import json
import math
import re
import shutil
import signal
import subprocess
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dlprof.errors import ConfigError, first_line, missing_extra
from dlprof.supervisor.processes import interrupts

THREAD = re.compile(r'Process (\d+) Thread (\S+)(?: "(.*)")?')
NO_RIGHT = (
    "Reading process {} needs the right to trace it. Run this with sudo, or as the job's user with "
    "kernel.yama.ptrace_scope=0. Start a container with --cap-add SYS_PTRACE. A job that you can "
    "start again needs none of that: use dlprof watch."
)
ENDING_S = 30.0


class Frame(NamedTuple):
    file: str
    line: int
    function: str


class Thread(NamedTuple):
    pid: int
    name: str | None
    stacks: list[list[Frame]]  # each with its outermost frame first


def program() -> str:
    found = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or shutil.which("py-spy")
    if found is None:
        raise missing_extra("dlprof attach", "py-spy")
    return found


@dataclass
class Recording:
    pid: int
    process: "subprocess.Popen[bytes]"
    file: Path
    log: Path

    def is_going(self) -> bool:
        """After Ctrl-C it writes what it has."""
        if interrupts.is_pending() and self.process.poll() is None:
            self.process.send_signal(signal.SIGINT)
            self.process.wait(ENDING_S)
        return self.process.poll() is None

    def threads(self) -> list[Thread]:
        if not (self.file.exists() and self.file.stat().st_size):
            raise self._refusal(self.log.read_text(errors="replace"))
        data = json.loads(self.file.read_bytes())
        # Some versions name a function with its class. Frames without a file stand for processes.
        frames = [
            Frame(each["file"], each["line"] or 0, each["name"].rpartition(".")[2])
            for each in data["shared"]["frames"]
        ]
        named = ((THREAD.match(each["name"]), each["samples"]) for each in data["profiles"])
        return [
            Thread(
                int(found[1]),
                found[3],
                [[frames[n] for n in each if frames[n].file] for each in samples],
            )
            for found, samples in named
            if found
        ]

    def _refusal(self, output: str) -> ConfigError:
        if re.search(r"permission denied|not permitted", output, re.IGNORECASE):
            return ConfigError(NO_RIGHT.format(self.pid))
        cause = first_line(output.partition("Error: ")[2] or output).rstrip(".")
        return ConfigError(
            f"py-spy found no Python to read in process {self.pid} or below it ({cause}). Give the "
            "id of the training script, or of its launcher."
        )


@contextmanager
def recording(pid: int, seconds: float, rate: int, scratch: Path) -> Iterator[Recording]:
    file, log = scratch / "stacks.json", scratch / "py-spy.log"
    command = [program(), "record", f"--pid={pid}", f"--duration={math.ceil(seconds)}"]
    command += [f"--rate={rate}", "--format=speedscope", f"--output={file}", "--full-filenames"]
    command += ["--subprocesses", "--idle", "--nonblocking"]
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
    try:
        yield Recording(pid, process, file, log)
    finally:
        process.kill()
        process.wait()
