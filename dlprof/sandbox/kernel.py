"""Has the kernel keep a process, and all that it starts, from changing the user's files.

Landlock refuses to write, add or remove anything outside the writable paths. It does not cover
modes, owners and times, nor truncation before Linux 6.2, so a seccomp filter covers those.
"""

import ctypes
import errno
import os
import platform
import struct
import sys
from functools import cache
from typing import NamedTuple

# The overlay passes this as a sixth argument, with a call whose path it has checked.
CHECKED_MARK = 0x646C7072

CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
ASK_VERSION = PATH_BENEATH = 1
WRITE_FILE, REMOVE_AND_MAKE, MOVE = 1 << 1, 0x1FF0, 1 << 13
NO_NEW_PRIVILEGES, SET_FILTER = 38, 1
KEEP_SPECULATING = 4  # or kernels before 5.16 slow down a process that has a filter

# Classic BPF: its instructions, where it finds the parts of a call, and its verdicts.
LOAD, AND, IF_EQUAL, RETURN = 0x20, 0x54, 0x15, 0x06
NUMBER, ARCHITECTURE, CALLER_HIGH_HALF, ARGUMENTS = 0, 4, 12, 16
ALLOW, TRAP, ERROR = 0x7FFF0000, 0x30000, 0x50000
SKIP = ERROR | 0  # the call does nothing, and succeeds


class SyscallNumbers(NamedTuple):
    """The numbers of one processor's system calls."""

    architecture: int
    seccomp: int
    opens: dict[int, int]  # with the position of their flags
    truncate: int
    renames: tuple[int, ...]
    modes_and_times: tuple[int, ...]
    owners: tuple[int, ...]
    attributes: tuple[int, ...]


CALLS = {
    "x86_64": SyscallNumbers(
        architecture=0xC000003E,
        seccomp=317,
        opens={257: 2, 2: 1},
        truncate=76,
        renames=(82, 264, 316),
        modes_and_times=(90, 91, 268, 452, 132, 235, 261, 280),
        owners=(92, 93, 94, 260),
        attributes=(188, 189, 190, 197, 198, 199, 463, 466, 469),
    ),
    "aarch64": SyscallNumbers(
        architecture=0xC00000B7,
        seccomp=277,
        opens={56: 2},
        truncate=45,
        renames=(38, 276),
        modes_and_times=(52, 53, 452, 88),
        owners=(54, 55),
        attributes=(5, 6, 7, 14, 15, 16, 463, 466, 469),
    ),
}
OPENAT2 = 437  # a filter cannot see its flags, and its callers fall back on openat


class Rules(NamedTuple):
    writable: list[str]
    has_overlay: bool


def why_unavailable() -> str | None:
    """Return why this system cannot confine a process, or None."""
    if sys.platform != "linux" or platform.machine() not in CALLS:
        return "that takes Linux on x86-64 or 64-bit Arm"
    if not _landlock_version():
        return "its kernel or container does not offer Landlock (Linux 5.13 or later)"
    return None


def confine(rules: Rules) -> None:
    """Restrict the calling process for good. It must have only one thread."""
    calls = CALLS[platform.machine()]
    _libc().prctl(*map(ctypes.c_long, (NO_NEW_PRIVILEGES, 1, 0, 0, 0)))
    _restrict_paths(rules.writable)
    program = b"".join(_filter(calls, rules.has_overlay))
    code = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
    _syscall(calls.seccomp, SET_FILTER, KEEP_SPECULATING, header)


def _restrict_paths(writable: list[str]) -> None:
    rights = WRITE_FILE | REMOVE_AND_MAKE | (MOVE if _landlock_version() > 1 else 0)
    ruleset = _syscall(CREATE_RULESET, struct.pack("Q", rights), 8, 0)
    for path in filter(os.path.exists, writable):
        place = os.open(path, os.O_PATH)
        allowed = rights if os.path.isdir(path) else WRITE_FILE
        _syscall(ADD_RULE, ruleset, PATH_BENEATH, struct.pack("=Qi", allowed, place), 0)
        os.close(place)
    _syscall(RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _filter(calls: SyscallNumbers, has_overlay: bool) -> list[bytes]:
    def step(code: int, value: int, skipped: int = 0) -> list[bytes]:
        return [struct.pack("HBBI", code, 0, skipped, value)]

    def when(value: int, steps: list[bytes]) -> list[bytes]:
        return step(IF_EQUAL, value, len(steps)) + steps

    allow, refuse = step(RETURN, ALLOW), step(RETURN, ERROR | errno.EACCES)
    if_checked = step(LOAD, ARGUMENTS + 5 * 8) + when(CHECKED_MARK, allow)
    # A static program lies at a low address, and has no overlay that could handle the trap.
    rename = if_checked + step(LOAD, CALLER_HIGH_HALF) + when(0, allow) + step(RETURN, TRAP)
    answers = {
        number: step(LOAD, ARGUMENTS + flags * 8)
        + step(AND, os.O_TRUNC | os.O_ACCMODE)
        + when(os.O_TRUNC | os.O_RDONLY, refuse)
        + allow
        for number, flags in calls.opens.items()
    }
    answers |= {calls.truncate: refuse, OPENAT2: step(RETURN, ERROR | errno.ENOSYS)}
    answers |= dict.fromkeys(calls.renames if has_overlay else (), rename)
    answers |= dict.fromkeys(calls.modes_and_times, if_checked + step(RETURN, SKIP))
    answers |= dict.fromkeys(calls.owners, step(RETURN, SKIP))
    answers |= dict.fromkeys(calls.attributes, step(RETURN, ERROR | errno.ENOTSUP))
    by_number = [each for number, steps in answers.items() for each in when(number, steps)]
    own = when(calls.architecture, step(LOAD, NUMBER) + by_number + allow)
    return step(LOAD, ARCHITECTURE) + own + step(RETURN, ERROR | errno.ENOSYS)


def _landlock_version() -> int:
    try:
        return _syscall(CREATE_RULESET, 0, 0, ASK_VERSION)
    except OSError:
        return 0


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _syscall(*arguments: int | bytes) -> int:
    result: int = _libc().syscall(*(ctypes.c_long(a) if type(a) is int else a for a in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
