"""Sends requests to the process that holds the script's loaders: see `trial/lab/`."""

import itertools
import os
import platform
import time
from pathlib import Path
from typing import Any, Literal

from dlprof.config.options import Config
from dlprof.fixes import dump_fix
from dlprof.fixes.base import Fix
from dlprof.fixes.settings import cores_environment
from dlprof.supervisor.nodes.local import LocalNode
from dlprof.supervisor.processes import interrupts
from dlprof.supervisor.processes.awake import Clock
from dlprof.supervisor.trial import Outcome
from dlprof.wire import lab
from dlprof.workloads.prove.commands import Aborted, Commands

POLL_S, NODE_POLL_S = 0.02, 0.5
FOR_EVER_S = 1e9


class LabError(Exception):
    """A request failed. The message is a clause, such as "it crashed"."""


class LabHung(LabError):
    """The forked process gave no batch for too long."""


class Lab:
    """Runs a process that borrows the script's loaders to survey, record or time them."""

    def __init__(
        self, dataset: Config, is_distributed: bool, folder: Path, commands: Commands
    ) -> None:
        """Start the script that `dataset` borrows, with the sandbox and timeout of `commands`."""
        folder.mkdir()
        self.folder, self._numbers = folder, itertools.count(1)
        self._display, self._patience_s = commands.supervisor.display, commands.patience_s
        measure = {"stall_seconds": FOR_EVER_S, "startup_seconds": FOR_EVER_S}
        config = {"dataset": dataset, "measure": measure, "ranks": 1}
        spec = {
            "config": config | commands.protection.as_config(),
            "task": {"_target_": "dlprof.trial.lab.serve", "folder": str(folder)},
            "is_distributed": is_distributed,
        }
        os.environ.update(cores_environment())
        self._node = LocalNode(spec, range(1), Path.cwd(), platform.node(), Clock())

    def loaders(self) -> list[lab.ListedLoader]:
        listed: list[lab.ListedLoader] = self._answer(0)
        self._patience_s = FOR_EVER_S
        return listed

    def ask(
        self,
        task: Literal["survey", "record", "time"],
        loader: str,
        fixes: list[Fix],
        patience_s: float,
        variables: dict[str, str] | None = None,
        **options: Any,
    ) -> Any:
        question: lab.Question = {
            "task": task,
            "loader": loader,
            "fixes": list(map(dump_fix, fixes)),
            "patience_s": patience_s,
            "variables": variables or {},
            "options": options,
        }
        lab.put(lab.question_file(self.folder, number := next(self._numbers)), question)
        return self._answer(number)

    def close(self) -> None:
        self._node.close()

    def _answer(self, number: int) -> Any:
        polled = time.monotonic()
        while (answer := lab.get(lab.answer_file(self.folder, number))) is None:
            if interrupts.is_pending():
                raise Aborted(Outcome("interrupted"))
            if time.monotonic() > polled + NODE_POLL_S:
                polled = time.monotonic()
                self._require_alive()
            time.sleep(POLL_S)
        if "problem" in answer:
            raise (LabHung if answer.get("is_hang") else LabError)(answer["problem"])
        return answer["value"]

    def _require_alive(self) -> None:
        for event in self._node.poll():
            if event["event"] == "remark":
                self._display.remark(event["message"])
            is_idle = event["event"] == "pulse" and event["silence_s"] > self._patience_s
            if event["event"] == "end" or is_idle:
                cause = event["error"] if event["event"] == "end" else "its set-up hung"
                error = f"The script's loader could not be borrowed, to try fixes on: {cause}"
                raise Aborted(Outcome("failed", error))
