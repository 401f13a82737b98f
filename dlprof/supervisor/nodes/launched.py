"""Launches a trial run of the user's command, sandboxed and with its output captured."""

import shutil
from pathlib import Path

from dlprof import units
from dlprof.sandbox import Protection
from dlprof.supervisor.nodes import POLL_S
from dlprof.supervisor.nodes.watchdog import SetUpWatchdog, last_lines
from dlprof.supervisor.nodes.watched import STOP_GRACE_S, WatchedNode
from dlprof.supervisor.processes import interrupts
from dlprof.supervisor.processes.awake import Clock
from dlprof.supervisor.processes.command import ChildCommand
from dlprof.supervisor.processes.launch import Launcher, watching_variables
from dlprof.supervisor.resources.core_speed import CoreSpeed
from dlprof.wire import events, recordings, side_files

OUTPUT_FILE = "output.txt"
# A rank may be waiting for one that is held at the cut, and so never get there itself.
STRAGGLER_S = 2.0


class LaunchedNode(WatchedNode):
    """Starts a command, detects a hang, and kills all its processes once they are held at the cut,
    the point where the trial has measured enough."""

    _is_to_be_killed = True  # at the cut, which must then not fall in the middle of a save

    def __init__(
        self,
        command: str,
        variables: dict[str, str],
        protection: Protection,
        clock: Clock,
        fetch: str | None,
        patience_s: float,
        recording: Path | None = None,
    ) -> None:
        """Run `command` in a shell. It has hung if it shows no sign of life for `patience_s`."""
        self._launcher = Launcher(protection=protection)
        scratch = self._launcher.scratch
        variables = variables | watching_variables(str(scratch), fetch)
        variables[recordings.VARIABLE] = str(recording or "")
        shell = [shutil.which("bash") or "/bin/sh", "-c", command]
        with (scratch / OUTPUT_FILE).open("wb") as output:
            process = self._launcher.start(shell, output, Path.cwd(), variables)
        super().__init__(ChildCommand(process), scratch, clock, fetch)
        self.clock, self.core_speed = clock, CoreSpeed()
        self._set_up = SetUpWatchdog(self._tree, scratch / OUTPUT_FILE, self._launcher.overlay)
        self._patience_s = patience_s
        # Each rank's recording is needed whole, and ranks need not keep step.
        self._straggler_s = STOP_GRACE_S if recording else STRAGGLER_S
        self._last_batch_s = 0.0
        self._held: set[int] = set()  # the processes that have reached the cut

    def poll(self) -> list[events.Event]:
        batches = self._batches
        heard, now_s = super().poll(), self._awake.now_s()
        if self._batches:
            self.core_speed.read(self._clock.now_s())
        if self._batches != batches:
            self._last_batch_s = now_s
            heard += [] if batches else self._set_up.advice(now_s)
        if any(event["event"] == "end" for event in heard):
            return heard
        if self.was_stopped:
            return [*heard, self._end()] if self._is_ready_to_end(now_s) else heard
        return heard + self._look_for_a_hang(now_s)

    def close(self) -> list[events.Event]:
        try:
            return super().close()
        finally:
            self._launcher.close()

    def _note(self, event: events.Event) -> None:
        super()._note(event)
        if event["event"] == "held":
            self._held.add(event["pid"])
            self._stop(self._awake.now_s())

    def _insist_on_stopping(self, now_s: float) -> list[events.Remark]:
        """Send no signal, since the script's handler would take it for the end of training."""
        return []

    def _is_ready_to_end(self, now_s: float) -> bool:
        assert self._stopped_at_s is not None
        self._tree.refresh()
        waited_s = now_s - max(self._stopped_at_s, self._last_batch_s)
        running = self._ranks.keys() & self._tree.processes.keys()
        are_all_held = running <= self._held and len(self._ranks) >= self._world_size
        if not (are_all_held or waited_s > (self._straggler_s if self._held else STOP_GRACE_S)):
            return False
        if not self._is_to_be_killed:
            return True
        is_saving = self._saves.in_progress(self._tree.processes.values(), now_s, self._held)
        return not is_saving or waited_s > self._patience_s

    def _look_for_a_hang(self, now_s: float) -> list[events.Event]:
        if now_s > self._last_batch_s + 1:  # never while batches are being timed
            self._set_up.look(now_s)
        is_training = self._batches >= side_files.FEW_BATCHES
        alive_s = self._set_up.moved_data_s if is_training else self._set_up.worked_s
        if now_s > self._last_batch_s + self._patience_s:
            patience = units.duration(self._patience_s)
            if now_s > alive_s + self._patience_s:
                return [self._hung(f"It gave no batch, and no sign of work, for {patience}.")]
            likely_fetch = None if is_training else side_files.read_likely_fetch(self._scratch)
            if likely_fetch and likely_fetch["has_trained"]:
                return [self._hung(f"It trains, but gave no batch in {patience}. {self._hint()}.")]
        return [] if self._batches else [*self._set_up.progress(now_s)]

    def _hung(self, reason: str) -> events.End:
        return {"event": "end", "rank": 0, "status": "hung", "error": self._with_last_words(reason)}

    def _end(self) -> events.End:
        end = super()._end()
        if end["status"] == "ok":
            return end
        error = self._with_last_words(f"It exited with status {self._exit_status()}.")
        return end | {"status": "failed", "error": error}

    def _with_last_words(self, reason: str) -> str:
        return self._launcher.explain("\n".join([reason, *last_lines(self._scratch / OUTPUT_FILE)]))


class LastingNode(LaunchedNode):
    """A trial run that goes on, unwatched, once it has been followed. `kill` ends it."""

    _is_to_be_killed = False

    def close(self) -> list[events.Event]:
        self._held.clear()
        self._stopped_at_s = None
        for rank in self._ranks.values():
            rank.tell({"rank": rank.number, "stopped": 0, "sampling": 0})
        return WatchedNode.close(self)

    def ending(self) -> events.End | None:
        """Return how the command has ended, or None. Unlike `poll`, this costs it nothing."""
        return self._end() if self._command.poll() else None

    def await_the_cut(self, scratch: Path) -> None:
        """Wait until the ranks, which must have been told to hold, can be killed safely. A file
        that is open in `scratch` is none of the script's."""
        self._is_to_be_killed = True
        self._saves.ignored.append(scratch.resolve())
        self._stop(self._awake.now_s())
        while not (interrupts.is_pending() or any(e["event"] == "end" for e in self.poll())):
            self._clock.sleep(POLL_S)

    def kill(self) -> None:
        self._launcher.close()
