"""A watched command that the supervisor starts itself, out of sight, and may give up on."""

import shutil
from pathlib import Path

from dlprof import units
from dlprof.supervisor.nodes.watched import WatchedNode
from dlprof.supervisor.processes.awake import Clock
from dlprof.supervisor.processes.command import Child
from dlprof.supervisor.processes.launch import Launcher, watching_variables
from dlprof.supervisor.resources.core_speed import CoreSpeed
from dlprof.wire import events, recordings

OUTPUT_FILE = "output.txt"
OUTPUT_LINES_SHOWN, OUTPUT_BYTES_READ = 15, 8192


class LaunchedNode(WatchedNode):
    def __init__(
        self,
        command: str,
        variables: dict[str, str],
        clock: Clock,
        fetch: str | None,
        patience_s: float,
        recording: Path | None = None,
    ) -> None:
        """`command` is for the shell. It has hung if it gives no batch for `patience_s`."""
        self._launcher = Launcher()
        scratch = self._launcher.scratch
        variables = variables | watching_variables(str(scratch), fetch)
        variables[recordings.VARIABLE] = str(recording or "")
        shell = [shutil.which("bash") or "/bin/sh", "-c", command]
        with (scratch / OUTPUT_FILE).open("wb") as output:
            process = self._launcher.start(shell, output, Path.cwd(), variables)
        super().__init__(Child(process), scratch, clock, fetch)
        self.core_speed = CoreSpeed()
        self._recording, self._patience_s = recording, patience_s
        self._progress = 0, 0.0  # the batches so far, and when the latest came

    def poll(self) -> list[events.Event]:
        heard, now_s = super().poll(), self._awake.now_s()
        if self._is_recording_full():
            self._insist_on_stopping(now_s)
        if self._batches:
            self.core_speed.read(self._clock.now_s())
        if self._batches != self._progress[0]:
            self._progress = self._batches, now_s
        if now_s > self._progress[1] + self._patience_s and not self.was_stopped:
            error = f"It gave no batch for {units.duration(self._patience_s)}.{self._last_words()}"
            heard.append({"event": "end", "rank": 0, "status": "hung", "error": error})
        return heard

    def close(self) -> list[events.Event]:
        try:
            return super().close()
        finally:
            self._launcher.close()

    def _is_recording_full(self) -> bool:
        return self._recording is not None and (self._recording / recordings.FULL_FILE).exists()

    def _end(self) -> events.End:
        if self._is_recording_full():  # a rank that is a batch behind may fail as its peers go
            self._insist_on_stopping(self._awake.now_s())
        end = super()._end()
        if end["status"] == "ok":
            return end
        error = f"It exited with status {self._exit_status()}.{self._last_words()}"
        return end | {"status": "failed", "error": error}

    def _last_words(self) -> str:
        with (self._scratch / OUTPUT_FILE).open("rb") as output:
            output.seek(max(0, output.seek(0, 2) - OUTPUT_BYTES_READ))
            lines = output.read().decode(errors="replace").splitlines()
        return "".join(f"\n{line}" for line in lines[-OUTPUT_LINES_SHOWN:])
