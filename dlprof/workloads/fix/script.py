"""Runs the user's script, and puts questions to its ranks: see `trial/switching/`."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import psutil

from dlprof import units
from dlprof.fixes.settings import cores_environment
from dlprof.records.run import Run
from dlprof.supervisor.nodes.launched import LastingNode
from dlprof.supervisor.processes import interrupts
from dlprof.supervisor.processes.launch import lending_variables
from dlprof.supervisor.trial import Outcome, Policy
from dlprof.wire import events, questions, shared
from dlprof.wire.questions import ANY_EPOCH, PAUSED, STATE, STEPS, Answer, Question
from dlprof.workloads.prove.commands import Aborted, Budget, Commands

POLL_S, LOOK_S = 0.005, 0.25
FIRST_STEPS = 3  # of a new start, which are slow
STRAGGLER_S = 2.0  # the wait for the other ranks to reach a loader
# A rank has hung after this many times a batch's patience. Its workers time out before that.
HANG_FACTOR = 5
# A script that has ended is paused for good, unless the budget has room for so many more starts.
STARTS_AHEAD = 4
# A script that has left a loader for this long, and for longer than two starts, is started again.
AWAY_S, AWAY_STEPS = 60.0, 20
FAILS_BY_ITSELF = "The script fails without any fix."


class TrialError(Exception):
    """A set of fixes has failed. The message is a clause, such as "it hung"."""


class DroppedByGuards(TrialError):
    pass


class OutOfTime(Exception):
    pass


class AskAgain(Exception):
    """The script is no longer where it was, so the question has to be put anew."""


class Script(Protocol):
    """Where questions about loaders are answered."""

    folder: Path  # for files that both sides use
    starts: int
    is_protected: bool  # it cannot change the user's files
    may_overrun: bool  # its epochs
    training: str  # the name of that loader

    def is_in_the_loop_of(self, loader: str) -> bool:
        """Return whether a block of this loader can go to the script's own loop now."""

    def ask(self, question: Question) -> list[Any]:
        """Return each rank's answer, or raise one of this module's errors."""


def values_of(answers: list[Answer], loader: str, training: str) -> list[Any]:
    """Return the ranks' answers about `loader`, or raise the first problem."""
    for answer in (each for each in answers if "problem" in each):
        if answer["cause"] == "left":
            raise AskAgain
        if answer["cause"] == "script" and loader == training:  # it may never read another
            error = f"{FAILS_BY_ITSELF} When {loader} was read, {answer['problem']}."
            raise Aborted(Outcome("failed", error))
        raise (DroppedByGuards if answer["cause"] == "guards" else TrialError)(answer["problem"])
    return [each["value"] for each in answers if each["value"] is not None]


class _Ended(Exception):
    def __init__(self, end: events.End) -> None:
        self.error, self.has_hung = end["error"], end["status"] == "hung"


class _Start:
    """One start of the script."""

    def __init__(self, commands: Commands, folder: Path, step_s: float | None) -> None:
        folder.mkdir()
        self.folder, self._commands, self._budget = folder, commands, commands.budget
        self.orders = shared.open_board(folder, create=True)
        variables = cores_environment() | lending_variables() | {questions.VARIABLE: str(folder)}
        variables[questions.STEP_VARIABLE] = "" if step_s is None else str(step_s)
        self.node = commands.start("A", variables, kind=LastingNode)
        self._pages: dict[tuple[int, int], memoryview] = {}
        self.away_s = math.inf  # how long the script may go on without the awaited loader
        self.paused: dict[int, int] = {}  # each rank's loader, by process id

    def pages(self, loader: str | None = None) -> dict[tuple[int, int], memoryview]:
        for key, folder in questions.page_folders(self.folder).items():
            if key not in self._pages:
                self._pages[key] = shared.open_board(folder)
        wanted = loader and questions.key_of(loader)
        return {key: page for key, page in self._pages.items() if wanted in (None, key[0])}

    def pause_in(self, loader: str, step: int, ranks: int, is_watched: bool = False) -> None:
        """Pause all ranks at one step of `loader`: this one, or else the furthest that any has."""
        self.orders[questions.PAUSE_AT] = step
        self.orders[questions.PAUSE_IN] = questions.key_of(loader)

        def have_paused() -> bool:
            pages = [
                page for (_, pid), page in self.pages(loader).items() if psutil.pid_exists(pid)
            ]
            # A rank that is ahead may be waiting for the others, so those have to catch up.
            self.orders[questions.PAUSE_AT] = at = max([step, *(page[STEPS] for page in pages)])
            return len(pages) >= ranks and all(e[STATE] == PAUSED and e[STEPS] == at for e in pages)

        self._wait(have_paused, None if is_watched else loader, is_watched=is_watched)
        self._note_pauses()

    def await_an_epoch(self, loader: str, ranks: int) -> None:
        """Wait until the ranks pause in an epoch after that of `loader`. Not all may have one."""
        self._wait(lambda: bool(self._note_pauses()), loader)
        end_s = time.monotonic() + STRAGGLER_S
        self._wait(lambda: len(self._note_pauses()) >= ranks or time.monotonic() > end_s)

    def _note_pauses(self) -> dict[int, int]:
        self.paused = {pid: key for (key, pid), e in self.pages().items() if e[STATE] == PAUSED}
        return self.paused

    def ask(self, question: Question) -> list[Answer]:
        number, pids = self.orders[questions.ASKED] + 1, sorted(self.paused)
        questions.put(questions.question_file(self.folder, number), question | {"pids": pids})
        self.orders[questions.ASKED] = number
        files = [questions.answer_file(self.folder, number, pid) for pid in pids]
        hang_s = HANG_FACTOR * question["patience_s"] if question["fixes"] else math.inf
        self._wait(lambda: all(map(Path.exists, files)), question["loader"] or None, hang_s)
        self._note_pauses()
        return list(map(questions.get, files))

    def _wait(
        self,
        is_done: Callable[[], bool],
        loader: str | None = None,
        hang_s: float = math.inf,
        is_watched: bool = False,
    ) -> None:
        """Wait for `is_done`, for as long as the script runs and `loader` shows signs of life."""
        looked_s = alive_s = time.monotonic()
        signs: object = None
        while not is_done():
            if interrupts.is_pending():
                raise Aborted(Outcome("interrupted"))
            if not self._budget.has_time():
                raise OutOfTime
            if (now_s := time.monotonic()) > looked_s + LOOK_S:
                looked_s, pages = now_s, self.pages(loader).values()
                if end := self._ending(is_watched):
                    raise _Ended(end)
                before, signs = signs, [(page[questions.BEATS], page[STATE]) for page in pages]
                alive_s = now_s if signs != before or not loader else alive_s
                if all(page[STATE] != questions.IN_DLPROF for page in pages):
                    if now_s > alive_s + self.away_s:
                        self.cut()
                        raise _Ended({"event": "end", "status": "ok", "error": None})
                elif now_s > alive_s + hang_s:
                    error = f"It gave no batch for {units.duration(hang_s)}."
                    raise _Ended({"event": "end", "status": "hung", "error": error})
            time.sleep(POLL_S)

    def _ending(self, is_watched: bool) -> events.End | None:
        for event in self.node.poll() if is_watched else ():
            if event["event"] == "remark":
                self._commands.supervisor.display.remark(event["message"])
            elif event["event"] == "end":
                return event
        return self.node.ending()

    def cut(self) -> None:
        try:
            self.orders[questions.IS_OVER] = True
            self.node.await_the_cut(self.folder.parent)
        finally:
            self.node.kill()


class RunningScript:
    """The user's command, paused in its training loop. It is started again only if it ends."""

    def __init__(self, commands: Commands, folder: Path, step_s: float | None) -> None:
        self._commands, self.folder, self._step_s = commands, folder, step_s
        self._budget: Budget = commands.budget
        self.is_protected, self.may_overrun = not commands.protection.in_place, True
        self.starts, self.training, self._ranks = 0, "", 1
        self._start: _Start | None = None
        self._start_up_s, self._has_a_loop, self._blocks = 0.0, True, 0
        self._away_s = math.inf

    def watch(self, policy: Policy) -> Run:
        """Start the script, and return its records once `policy` has seen enough."""
        start = self._begin()
        try:
            return self._commands.watch(start.node, policy)
        except Aborted as ended:
            self._kill()
            if ended.outcome.status == "interrupted":
                raise
            raise Aborted(Outcome("failed", f"{FAILS_BY_ITSELF} {ended.outcome.error}")) from None

    def pause(self, training: str, start_up_s: float, step_s: float) -> bool:
        """Pause the script in its loader `training`. Return False if that one is out of reach."""
        assert self._start
        self.training, self._start_up_s = training, start_up_s
        self._away_s = self._start.away_s = max(AWAY_S, 2 * start_up_s, AWAY_STEPS * step_s)
        self._ranks, self._blocks = len(self._start.pages(training)), 1
        try:
            if self._ranks:
                self._start.pause_in(training, FIRST_STEPS, self._ranks)
        except _Ended as ended:
            self._kill()
            if ended.error:
                raise Aborted(Outcome("failed", f"{FAILS_BY_ITSELF} {ended.error}")) from None
        return bool(self._ranks)

    def is_in_the_loop_of(self, loader: str) -> bool:
        if self._start is None:
            return self._has_a_loop and loader == self.training
        places = list(self._start.paused.values())
        return self._has_a_loop and places == [questions.key_of(loader)] * self._ranks

    def ask(self, question: Question) -> list[Any]:
        if self._start is None:
            self._commands.tell("The script has ended. Starting it again...")
            if not self._runs_to(FIRST_STEPS):
                raise Aborted(Outcome("failed", "Started again, the script ended before training."))
            if question["task"] != "list":  # which also finds the loaders that are only built
                self.ask(listing_question())
        assert self._start
        is_in_the_loop = question["task"] == "time" and question["options"]["step_s"] is None
        try:
            answers = self._start.ask(question)
        except _Ended as ended:
            self._recover(ended, bool(question["fixes"]), is_in_the_loop)
            raise AskAgain from None
        self._blocks += is_in_the_loop
        return values_of(answers, question["loader"], self.training)

    def reach_another_loader(self, resuming: Question) -> None:
        """Let the loop finish its epoch, and pause it in the loader that it then begins."""
        if self._start is None or not self.is_in_the_loop_of(resuming["loader"]):
            return
        self._start.orders[questions.PAUSE_IN] = ANY_EPOCH
        try:
            self._start.ask(resuming)
            self._start.await_an_epoch(resuming["loader"], self._ranks)
        except _Ended as ended:
            self._recover(ended, has_fixes=False, is_in_the_loop=True)

    @property
    def is_running(self) -> bool:
        return self._start is not None

    def _recover(self, ended: _Ended, has_fixes: bool, is_in_the_loop: bool) -> None:
        """Find out why the script has ended. Raise an error if it, or the fixes, are to blame."""
        assert self._start
        pages = self._start.pages().values()
        has_overrun = any(page[questions.HAS_OVERRUN] for page in pages)
        is_its_own = any(0 < page[questions.FAILED_AT] == page[STEPS] for page in pages)
        step = max(page[STEPS] for page in self._start.pages(self.training).values())
        self._kill()
        if not ended.error and is_in_the_loop:
            has_room = self._budget.left_s > STARTS_AHEAD * self._start_up_s
            self._has_a_loop = has_room and self._blocks > 0
            return
        if has_fixes and not is_its_own and (ended.has_hung or not is_in_the_loop):
            raise TrialError("it hung" if ended.has_hung else f"it crashed ({_last_line(ended)})")
        if is_its_own or ended.has_hung or not is_in_the_loop:
            raise Aborted(Outcome("failed", f"{FAILS_BY_ITSELF} {ended.error}"))
        if has_overrun and self.may_overrun:
            self.may_overrun = False
            return
        self._commands.tell(
            f"The script failed at step {step:,}. Running it as written to there..."
        )
        try:
            self._runs_to(step + FIRST_STEPS)
        except OutOfTime:
            error = "The script failed, and the budget ran out before it was clear why."
            raise Aborted(Outcome("failed", f"{error} {ended.error}")) from None
        if has_fixes:
            raise TrialError(f"the script failed with it ({_last_line(ended)})")
        self._has_a_loop = False

    def _runs_to(self, step: int) -> bool:
        """Start the script, and pause it at `step`. Return False if it finishes before that."""
        try:
            self._begin().pause_in(self.training, step, self._ranks, is_watched=True)
        except _Ended as ended:
            self._kill()
            if ended.error:
                raise Aborted(Outcome("failed", f"{FAILS_BY_ITSELF} {ended.error}")) from None
        return self.is_running

    def _begin(self) -> _Start:
        self.starts, self._blocks = self.starts + 1, 0
        self._start = _Start(self._commands, self.folder / f"start {self.starts}", self._step_s)
        self._start.away_s = self._away_s
        return self._start

    def _kill(self) -> None:
        start, self._start = self._start, None
        if start:
            start.node.kill()

    def close(self) -> None:
        start, self._start = self._start, None
        if start:
            start.cut()


def listing_question() -> Question:
    return Question(task="list", loader="", fixes=[], patience_s=0, variables={}, options={})


def _last_line(ended: _Ended) -> str:
    return (ended.error or "it exited").strip().rpartition("\n")[2][:200]
