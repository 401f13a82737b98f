"""Explains why a trial ended badly. The first line names the cause; the evidence follows."""

import os
import re
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from dlprof.wire.journal import Event
from dlprof.wire.shared import Activity
from dlprof.wire.stacks import DUMP_SIGNAL, stack_file

PACKAGE = str(Path(__file__).parents[1])
SHM_ADVICE = (
    "Shared memory ran out. Give /dev/shm more room (docker run --shm-size), or lower "
    "loader.prefetch_factor, loader.num_workers or loader.batch_size."
)
SIGNAL_ADVICE = {
    "SIGKILL": "The usual cause is that the machine or its container ran out of memory.",
    "SIGBUS": f"This usually means: {SHM_ADVICE}",
}
# Text in an error, and what to do about it.
ERROR_ADVICE = {
    "unable to allocate shared memory|unable to write to file </torch": SHM_ADVICE,
    "stack expects each tensor to be equal size|resize storage that is not resizable": (
        "Samples differ in size, so they cannot be stacked. Resize them to one size, or give "
        "loader.collate_fn."
    ),
    "Can't (pickle|get) local object|Can't pickle|cannot pickle": (
        "Under spawn and forkserver, the dataset and its functions must pickle: no lambdas, "
        "local classes or open handles. Move them to a module's top level, or use mp_context=fork."
    ),
}


@dataclass(frozen=True)
class Member:
    """A process of the trial that has said hello, as it was last seen."""

    pid: int
    worker: int | None
    activities: list[Activity]

    def __str__(self) -> str:
        name = "The main process" if self.worker is None else f"Worker {self.worker}"
        return f"{name} (pid {self.pid})"

    @property
    def doing(self) -> str:
        busy = [str(activity) for activity in self.activities if activity.doing]
        return f" while {' and '.join(busy)}" if busy else ""


def raised(error: Event, faults: list[Event], members: dict[int, Member], scratch: Path) -> str:
    """The main process met an exception, which may stand for what happened in a worker."""
    exits = {int(pid): code for pid, code in error.get("exits", {}).items()}
    for pid, code in exits.items():
        if pid in members and not any(fault["pid"] == pid and _exited(fault) for fault in faults):
            return died(members[pid], code, scratch)
    if fault := _matching(faults, error):
        member = members.get(fault["pid"])
        where = f" in worker {member.worker}" if member and member.worker is not None else ""
        cause = f"{fault['cause'].rstrip('.')} (while {fault['activity']}{where})"
        return _joined(cause, fault["traceback"], *_advice(fault["cause"]))
    return _joined(error["cause"], error["traceback"], *_advice(error["cause"]))


def _exited(fault: Event) -> bool:
    return bool(fault["cause"].startswith("sys.exit"))


def _matching(faults: list[Event], error: Event) -> Event | None:
    """Several workers may have met errors; torch raises the one whose batch came first."""
    text = error["cause"] + error["traceback"]
    same = (
        fault
        for fault in faults
        if fault["cause"].partition(": ")[2][-200:] in text or _exited(fault)
    )
    exact = (fault for fault in faults if f"worker process {fault['worker']}" in text)
    return next(exact, None) or next(same, None)


def unsendable(event: Event) -> str:
    if advice := [text for text in _advice(event["cause"]) if text == SHM_ADVICE]:
        return _joined(f"Worker {event['worker']} cannot send a batch: {event['cause']}", *advice)
    return _joined(
        f"A batch cannot be pickled, so worker {event['worker']} cannot send it: {event['cause']}",
        event["traceback"],
        "Return only tensors, arrays and plain Python values from the dataset and collate_fn.",
    )


def died(member: Member, code: int, scratch: Path, output: Iterable[str] = ()) -> str:
    if code >= 0:
        return _joined(f"{member} exited with status {code}{member.doing}.", *output)
    name = signal.Signals(-code).name if -code in signal.valid_signals() else f"signal {-code}"
    return _joined(
        f"{member} was killed by {name} ({signal.strsignal(-code)}){member.doing}.",
        _stack(scratch, member.pid),
        SIGNAL_ADVICE.get(name, ""),
    )


def hung(reason: str, members: list[Member], scratch: Path) -> str:
    """Asks every process for its stack. Those that are stuck in a sample come first."""
    processes, before = {}, {}
    for member in members:
        with suppress(psutil.Error, OSError):
            process = psutil.Process(member.pid)
            before[member.pid] = sum(process.cpu_times()[:2])
            if DUMP_SIGNAL is not None:
                os.kill(member.pid, DUMP_SIGNAL)
            processes[member.pid] = process
    time.sleep(pause := 0.4)
    reports = []
    for member in sorted(members, key=lambda member: (not member.doing, member.worker is not None)):
        with suppress(psutil.Error, KeyError):
            used = sum(processes[member.pid].cpu_times()[:2]) - before[member.pid]
            state = "spinning" if used > pause / 5 else "idle"
            reports.append((f"{member} is {state}{member.doing}.", _stack(scratch, member.pid)))
    stuck = reports[0][0] if reports and any(member.doing for member in members) else ""
    headline = f"Hang: {stuck} {reason}" if stuck else f"Hang: {reason}"
    return _joined(headline, *(f"{title}\n{stack}" for title, stack in reports))


def _stack(scratch: Path, pid: int) -> str:
    """faulthandler's dump, without dlprof's own frames and the threads that only wait."""
    try:
        text = stack_file(scratch, pid).read_text(errors="replace")
    except OSError:
        return ""
    threads = text.partition("\nExtension modules:")[0].strip().split("\n\n")
    helpers = (" in _feed\n", " in _serve\n", "probes/lines.py")
    lines = "\n".join(t for t in threads if not any(name in t for name in helpers)).splitlines()
    plumbing = re.compile(rf"{re.escape(PACKAGE)}(?!.datasets)|<frozen runpy>|_utils.fetch\.py")
    kept = []
    for line in lines:
        if not plumbing.search(line):
            kept.append(line)
        if "in _worker_loop" in line:  # what lies beneath is the parent's stack at the fork
            break
    return "\n".join(kept)


def _advice(cause: str) -> list[str]:
    return [advice for pattern, advice in ERROR_ADVICE.items() if re.search(pattern, cause)]


def _joined(*parts: str) -> str:
    return "\n".join(filter(None, parts))
