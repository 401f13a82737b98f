"""Explains why a trial ended badly. The first line names the cause; the evidence follows."""

import os
import re
import signal
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from dlprof.errors import NO_DESCRIPTORS
from dlprof.system.code_owners import is_plumbing
from dlprof.system.machine import signal_name
from dlprof.wire import events
from dlprof.wire.shared import Activity
from dlprof.wire.side_files import DUMP_SIGNAL, stack_file

SPIN_CHECKS, SPIN_CHECK_S = 8, 0.3
STACK_PATIENCE_S = 5.0
SHM_ADVICE = (
    "Shared memory ran out. Give /dev/shm more room (docker run --shm-size), or lower "
    "loader.prefetch_factor, loader.num_workers or loader.batch_size."
)
SIGNAL_ADVICE = {
    "SIGKILL": "The usual cause is that the machine or its container ran out of memory.",
    "SIGBUS": f"This usually means: {SHM_ADVICE}",
}
TORCHS_NOTICE = re.compile(
    r"worker \(pid (\d+)\) (?:is killed by signal: ([^.]+)|exited .* exit code (\d+))"
)
# Text in an error, and what to do about it.
ERROR_ADVICE = {
    "unable to allocate shared memory|unable to write to file </torch": SHM_ADVICE,
    "stack expects each tensor to be equal size|resize storage that is not resizable": (
        "Samples differ in size, so they cannot be stacked. Resize them to one size, or give "
        "loader.collate_fn."
    ),
    "AF_UNIX path too long": "Workers need a socket in TMPDIR. Point that at a shorter path.",
    NO_DESCRIPTORS: (
        "A process ran out of file descriptors. Raise the limit with ulimit -n, or use fewer "
        "workers, or fewer tensors in a batch."
    ),
    "Can't (pickle|get) local object|Can't pickle|cannot pickle": (
        "Under spawn and forkserver, the dataset and its functions must pickle: no lambdas, "
        "local classes or open handles. Move them to a module's top level, or use mp_context=fork."
    ),
}


@dataclass(frozen=True)
class Member:
    """A process of the trial that has sent a `hello` event, as it was last seen."""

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


def explain_exception(
    error: events.Error, faults: list[events.Fault], members: dict[int, Member], scratch: Path
) -> str:
    """Explain an exception in the main process, by a worker's death or error if that caused it."""
    exits = {int(pid): code for pid, code in error["exits"].items()}
    for pid, code in (exits or _parse_exit_codes(error["cause"])).items():
        if pid in members and not any(
            fault["pid"] == pid and _is_sys_exit(fault) for fault in faults
        ):
            return explain_death(members[pid], code, scratch)
    if fault := _find_matching_fault(faults, error):
        member = members.get(fault["pid"])
        where = f" in worker {member.worker}" if member and member.worker is not None else ""
        cause = f"{fault['cause'].rstrip('.')} (while {fault['activity']}{where})"
        return _join_parts(cause, fault["traceback"], *_advice(fault["cause"]))
    return _join_parts(error["cause"], error["traceback"], *_advice(error["cause"]))


def _parse_exit_codes(cause: str) -> dict[int, int]:
    """Return the workers' exit codes, by process id, that torch's error message names.

    torch raises it from a signal handler, which can interrupt the trial's own check of them.
    """
    signals = {signal.strsignal(number): -number for number in signal.valid_signals()}
    found = TORCHS_NOTICE.findall(cause)
    return {
        int(pid): int(code or signals[name]) for pid, name, code in found if code or name in signals
    }


def _is_sys_exit(fault: events.Fault) -> bool:
    return fault["cause"].startswith("sys.exit")


def _find_matching_fault(faults: list[events.Fault], error: events.Error) -> events.Fault | None:
    """Return the worker's fault behind `error`. Of several, torch raises the earliest batch's."""
    text = error["cause"] + error["traceback"]
    same = (
        fault
        for fault in faults
        if fault["cause"].partition(": ")[2][-200:] in text or _is_sys_exit(fault)
    )
    exact = (fault for fault in faults if f"worker process {fault['worker']}" in text)
    return next(exact, None) or next(same, None)


def explain_unsendable(event: events.Unsendable) -> str:
    advice = _advice(event["cause"])
    if advice and "pickle" not in event["cause"].lower():
        return _join_parts(
            f"Worker {event['worker']} cannot send a batch: {event['cause']}", *advice
        )
    return _join_parts(
        f"A batch cannot be pickled, so worker {event['worker']} cannot send it: {event['cause']}",
        event["traceback"],
        "Return only tensors, arrays and plain Python values from the dataset and collate_fn.",
    )


def explain_full_disk(scratch: Path) -> str:
    return (
        f"The disk of the temporary folder {scratch.parents[1]} filled up, so measurements were "
        "lost from there on. Make room, or point TMPDIR at another disk."
    )


def explain_death(member: Member, code: int, scratch: Path, output: Iterable[str] = ()) -> str:
    if code >= 0:
        return _join_parts(f"{member} exited with status {code}{member.doing}.", *output)
    name = signal_name(-code)
    return _join_parts(
        f"{member} was killed by {name} ({signal.strsignal(-code)}){member.doing}.",
        _stack(scratch, member.pid),
        SIGNAL_ADVICE.get(name, ""),
    )


def explain_hang(reason: str, members: list[Member], scratch: Path) -> str:
    """Explain a hang with every process's stack. Those that are stuck in a sample come first."""
    spinning = _check_spinning([member.pid for member in members])
    _ask_for_stacks(list(spinning), scratch)
    reports = [
        (
            f"{member} is {'spinning' if spinning[member.pid] else 'idle'}{member.doing}.",
            _stack(scratch, member.pid),
        )
        for member in sorted(members, key=lambda each: (not each.doing, each.worker is not None))
        if member.pid in spinning
    ]
    stuck = reports[0][0] if reports and any(member.doing for member in members) else ""
    headline = f"Hang: {stuck} {reason}" if stuck else f"Hang: {reason}"
    return _join_parts(headline, *(f"{title}\n{stack}" for title, stack in reports))


def _check_spinning(pids: list[int]) -> dict[int, bool]:
    """Return whether each process is using the CPU, or on a busy machine keeps asking for it."""
    looks: dict[int, list[tuple[float, bool]]] = {}
    for _ in range(SPIN_CHECKS):
        for pid in pids:
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                is_runnable = sys.platform == "linux" and process.status() == psutil.STATUS_RUNNING
                looks.setdefault(pid, []).append((sum(process.cpu_times()[:2]), is_runnable))
        time.sleep(SPIN_CHECK_S / SPIN_CHECKS)
    return {
        pid: seen[-1][0] - seen[0][0] > SPIN_CHECK_S / 5 or all(runnable for _, runnable in seen)
        for pid, seen in looks.items()
    }


def _ask_for_stacks(pids: list[int], scratch: Path) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, DUMP_SIGNAL)
    deadline = time.monotonic() + STACK_PATIENCE_S
    before, stacks = None, [""]
    while time.monotonic() < deadline and not (all(stacks) and stacks == before):
        time.sleep(0.1)
        before, stacks = stacks, [_stack(scratch, pid) for pid in pids]


def _stack(scratch: Path, pid: int) -> str:
    """Return faulthandler's dump, without dlprof's own frames and the threads that only wait."""
    try:
        text = stack_file(scratch, pid).read_text(errors="replace")
    except OSError:
        return ""
    threads = text.partition("\nExtension modules:")[0].strip().split("\n\n")
    helpers = (" in _feed\n", " in _serve\n", " in _serve_subscriber\n")
    lines = "\n".join(t for t in threads if not any(name in t for name in helpers)).splitlines()
    kept = []
    for line in lines:
        file = line.partition('File "')[2].partition('"')[0]
        if not (is_plumbing(file) or file == "<frozen runpy>"):
            kept.append(line)
        if "in _worker_loop" in line:  # what lies beneath is the parent's stack at the fork
            break
    return "\n".join(kept)


def _advice(cause: str) -> list[str]:
    return [advice for pattern, advice in ERROR_ADVICE.items() if re.search(pattern, cause)]


def _join_parts(*parts: str) -> str:
    return "\n".join(filter(None, parts))
