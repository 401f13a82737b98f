"""Gives the supervisor a handle on a watched command, whoever started it."""

import subprocess
import threading
from contextlib import suppress

import psutil

NAP_S = 0.05


class ChildCommand:
    """A command that the supervisor has started itself."""

    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        self._process, self.pid = process, process.pid
        self.code, self.was_signalled = 0, False

    def poll(self) -> bool:
        code = self._process.poll()
        self.code = code or 0
        return code is not None


class StandInCommand:
    """A command whose parent is a `StandIn` process, not the supervisor."""

    def __init__(self, pid: int, stand_in: int) -> None:
        self.pid = pid
        self.code, self.was_signalled = 0, False
        self.has_ended = threading.Event()
        self._process, self._stand_in = _process(pid), _process(stand_in)

    def end(self, code: int, was_signalled: bool) -> None:
        self.code, self.was_signalled = code, was_signalled
        self.has_ended.set()

    def poll(self) -> bool:
        """Return whether the command has ended. Block for as long as the job is suspended."""
        if self._process and self._stand_in_stays_stopped():
            # SIGSTOP is the one signal that the stand-in can neither pass on nor die of.
            is_ours_to_stop = not _is_stopped(self._process)
            with suppress(psutil.Error):
                if is_ours_to_stop:
                    self._process.suspend()
                while _is_stopped(self._stand_in) and not self.has_ended.wait(NAP_S):
                    pass
                if is_ours_to_stop:
                    self._process.resume()
        return self.has_ended.is_set()

    def _stand_in_stays_stopped(self) -> bool:
        """Return whether the stand-in is stopped at three checks in a row. One proves nothing,
        since a scheduler continues a job's processes one after another."""
        for _ in range(2):  # the first nap may last as long as the job's suspension
            if not _is_stopped(self._stand_in) or self.has_ended.wait(NAP_S):
                return False
        return _is_stopped(self._stand_in)


def _process(pid: int) -> psutil.Process | None:
    with suppress(psutil.Error):
        return psutil.Process(pid)
    return None


def _is_stopped(process: psutil.Process | None) -> bool:
    with suppress(psutil.Error):
        return process is not None and process.status() == psutil.STATUS_STOPPED
    return False
