"""Runs py-spy, which reads a process's memory without pausing it, at a rate that costs little."""

import json
import math
import re
import shutil
import signal
import subprocess
import sysconfig
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from dlprof.errors import ConfigError, first_line, missing_extra
from dlprof.supervisor.processes import interrupts
from dlprof.supervisor.processes.launch import Launcher
from dlprof.system.machine import allowed_cpus

# Stack samples a second, over all processes. Each costs about a millisecond of a core.
TOTAL_RATE, RATE_PER_BUSY_CORE = 120, 12
LOWEST_RATE, HIGHEST_RATE = 5, 40  # a second, at each process
# The default time is long enough for this many samples, which give a share to about 4 points.
ENOUGH_STACKS, SHORTEST_S, LONGEST_S = 500, 20.0, 60.0
SPARE_CORES, SETTLING_S = 0.5, 0.3
READING_S, BUSY_READING_S = 0.25, 5.0


class SamplingPace(NamedTuple):
    rate: int  # stack samples a second, of each process
    seconds: float
    reading_s: float  # between two readings of memory and CPU


def pace_for(processes: int, cores: int, spare_cores: float, seconds: float | None) -> SamplingPace:
    is_busy = spare_cores < SPARE_CORES
    looks = min(TOTAL_RATE, RATE_PER_BUSY_CORE * cores) if is_busy else TOTAL_RATE
    rate = min(HIGHEST_RATE, max(LOWEST_RATE, looks // processes))
    seconds = seconds or min(LONGEST_S, max(SHORTEST_S, ENOUGH_STACKS / rate))
    return SamplingPace(rate, seconds, min(seconds / 4, BUSY_READING_S if is_busy else READING_S))


def choose_pace(job: psutil.Process, seconds: float | None) -> SamplingPace:
    cpus, busy = allowed_cpus(), psutil.cpu_percent(SETTLING_S, percpu=True)
    spare = sum(1 - percent / 100 for cpu, percent in enumerate(busy) if cpu in cpus)
    return pace_for(1 + len(job.children(recursive=True)), len(cpus), spare, seconds)


THREAD = re.compile(r'Process (\d+) Thread (\S+)(?: "(.*)")?')
NO_PTRACE_PERMISSION = (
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
class SpyRecording:
    """A running `py-spy record` process, and its output."""

    pid: int
    process: "subprocess.Popen[bytes]"
    file: Path
    log: Path

    def is_going(self) -> bool:
        """Return whether py-spy still runs. After Ctrl-C, make it write what it has and exit."""
        if interrupts.is_pending() and self.process.poll() is None:
            self.process.send_signal(signal.SIGINT)
            try:
                self.process.wait(ENDING_S)
            except subprocess.TimeoutExpired:
                self.process.kill()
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
            return ConfigError(NO_PTRACE_PERMISSION.format(self.pid))
        cause = first_line(output.partition("Error: ")[2] or output).rstrip(".")
        return ConfigError(
            f"py-spy found no Python to read in process {self.pid} or below it ({cause}). Give the "
            "id of the training script, or of its launcher."
        )


@contextmanager
def recording(pid: int, seconds: float, rate: int) -> Iterator[SpyRecording]:
    """Run py-spy under a guardian, so that it ends even if dlprof is killed."""
    with closing(Launcher()) as launcher:
        file, log = launcher.scratch / "stacks.json", launcher.scratch / "py-spy.log"
        command = [program(), "record", f"--pid={pid}", f"--duration={math.ceil(seconds)}"]
        command += [f"--rate={rate}", "--format=speedscope", f"--output={file}"]
        command += ["--full-filenames", "--subprocesses", "--idle", "--nonblocking"]
        with log.open("wb") as output:
            process = launcher.start(command, output, launcher.scratch, {})
        yield SpyRecording(pid, process, file, log)
