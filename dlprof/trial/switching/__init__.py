"""Switches a running script's loaders between sets of fixes, for `dlprof fix`.

The script trains in its own loop. At a step that all ranks agree on, it is paused inside `next()`,
and answers the supervisor's questions there. To time a block of batches, the loop goes on, and its
iterator serves them. `wire/questions.py` has the protocol.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.utils.data import DataLoader, get_worker_info

from dlprof.fixes import notices, parse_fixes
from dlprof.instrument.core import ownership
from dlprof.instrument.core.guard import safely
from dlprof.instrument.core.hooks import Call
from dlprof.instrument.core.proxies import is_copy
from dlprof.instrument.core.side_table import SideTable
from dlprof.instrument.dataloader import hooks
from dlprof.instrument.dataloader.hooks import Layer
from dlprof.instrument.script import naming, origins
from dlprof.instrument.script.hooks import epochs, inside, watched_process
from dlprof.system.machine import Pacer
from dlprof.trial.switching import tasks
from dlprof.trial.switching.blocks import Block, Source
from dlprof.trial.switching.loaders import ScriptLoader, evaluation_loaders
from dlprof.wire import questions, shared
from dlprof.wire.questions import BEATS, IN_DLPROF, IN_THE_SCRIPT, PAUSED, STATE, STEPS, Answer

POLL_S = 0.002


class _ThisThread(threading.local):
    is_in_a_loader = False  # so any loader that it uses is a part of that one
    is_in_the_bare_loop = False


_this_thread = _ThisThread()


def attach() -> None:
    """Take part in the `dlprof fix` that started this process. Call it once torch is imported."""
    notices.ledger.is_silent = True
    origins.note_transforms(torch.nn.Module)
    rank = _Rank(Path(os.environ[questions.VARIABLE]))
    hooks.ITER.subscribe(Layer.SWITCHING, rank.iterate)
    hooks.NEXT.subscribe(Layer.SWITCHING, rank.fetch)
    hooks.pass_subclasses_through_iter()
    os.register_at_fork(after_in_child=rank.forget)


class _Rank:
    """One process of the script: its loaders, and the block that its loop is being served."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._orders = folder, shared.open_board(folder)
        self._retired: list[object] = []
        self.forget()

    def forget(self) -> None:
        """Start afresh. A fork keeps what its parent had alive, since finalisers stop workers."""
        self._retired.append(dict(vars(self)))
        self._loaders: dict[str, ScriptLoader] = {}
        self._by_iterator: SideTable[ScriptLoader] = SideTable()
        self._block: Block | None = None
        self._rests: dict[ScriptLoader, Source] = {}  # they finish the epochs that were resumed
        self._number = 0  # of the latest question that was read
        self._pausing = threading.Lock()

    def iterate(self, proceed: Call, loader: Any) -> Any:
        if _this_thread.is_in_a_loader or is_copy(loader) or get_worker_info():
            return proceed(loader)
        if step_s := _step_to_emulate(loader):
            _run_bare_loop(loader, float(step_s))
        known = next((each for each in self._loaders.values() if each.loader is loader), None)
        name = known.name if known else _name_of(loader)
        if (own := self._loaders.get(name) or safely(self._add, name, loader)) is None:
            return proceed(loader)
        if rest := self._rests.pop(own, None):
            rest.stop()
            own.is_taken_over = False
        if self._block and self._block.loader is own:
            self._block.begin_epoch()
        with _in_a_loader():
            iterator = own.begin_epoch(loader, proceed)
        self._by_iterator.put(iterator, own)
        return iterator

    def _add(self, name: str, loader: Any) -> ScriptLoader:
        own = self._loaders[name] = ScriptLoader(name, loader)
        own.page = questions.create_page(self._folder, name, os.getpid())
        return own

    def fetch(self, proceed: Call, iterator: Any) -> Any:
        own = None if _this_thread.is_in_a_loader else self._by_iterator.get(id(iterator))
        if own is None:
            return proceed(iterator)
        own.end_step()
        own.page[STATE] = IN_DLPROF
        try:
            with _in_a_loader():
                if self._is_due_to_pause(own):
                    with self._pausing:
                        self._pause(own)
                own.page[STEPS] += 1
                batch = self._next_batch(own, proceed, iterator)
        finally:
            own.page[STATE] = IN_THE_SCRIPT
        own.begin_step()
        return batch

    def _next_batch(self, own: ScriptLoader, proceed: Call, iterator: Any) -> Any:
        if self._block and self._block.loader is own:
            return self._block.next_batch()
        if not own.is_taken_over:
            return proceed(iterator)
        if own.position >= (own.length or 0):
            raise StopIteration
        if own not in self._rests:
            self._rests[own] = Source(own, [])
        return self._rests[own].next_batch()

    def _is_due_to_pause(self, own: ScriptLoader) -> bool:
        """Return whether to pause before this batch. A block that is over is answered first."""
        if self._orders[questions.IS_OVER]:
            _hold()
        if (block := self._block) is None:
            where = self._orders[questions.PAUSE_IN]
            if where == questions.ANY_EPOCH:
                return not own.position
            return where == own.key and not self._is_behind(own)
        if block.loader is own:
            block.end_step()
        if block.loader is own and block.is_over:
            answer = block.finish()
        elif block.options["gives_way_to"] == own.name:
            answer = block.finish() | {"problem": "the loop left it", "cause": "left"}
        else:
            return False
        self._block, own.page[STATE] = None, PAUSED
        self._send(answer)
        return True

    def _is_behind(self, own: ScriptLoader) -> bool:
        is_awaited = self._orders[questions.PAUSE_IN] == own.key
        return is_awaited and own.page[STEPS] < self._orders[questions.PAUSE_AT]

    def _pause(self, own: ScriptLoader) -> None:
        """Answer questions until one needs the loop, or until other ranks are ahead."""
        watched_process().stop_watching()
        while not (self._is_behind(own) or self._block):
            own.page[STATE] = PAUSED
            if self._orders[questions.IS_OVER]:
                _hold()
            if self._orders[questions.ASKED] == self._number:
                time.sleep(POLL_S)
                continue
            self._number += 1
            question = questions.get(questions.question_file(self._folder, self._number))
            if os.getpid() in question["pids"]:
                own.page[STATE] = IN_DLPROF
                own.page[BEATS] += 1
                answer = self._answer(question)
                own.page[STATE] = IN_DLPROF if question["task"] == "resume" else PAUSED
                if answer:
                    self._send(answer)
                if question["task"] == "resume":
                    break
        own.page[STATE] = IN_DLPROF

    def _answer(self, question: questions.Question) -> Answer | None:
        """Return the answer, or None if it has to wait for a block in the script's loop."""
        if question["task"] == "list":
            for name, loader in evaluation_loaders([each.loader for each in self._alive()]):
                if name not in self._loaders:
                    safely(self._add, name, loader)
            return {"value": [each.described() for each in self._alive()]}
        if (own := self._loaders.get(question["loader"])) not in self._alive() or own is None:
            return {"value": None}  # another rank has it
        own.take_over()
        if question["task"] == "resume":
            os.environ.update(question["variables"])
            self._rests[own] = Source(own, parse_fixes(question["fixes"]))
            return {"value": None}
        if question["task"] == "time" and question["options"]["step_s"] is None:
            self._block = Block(own, question)
            return None
        return tasks.answer(own, question, rank=question["pids"].index(os.getpid()))

    def _alive(self) -> list[ScriptLoader]:
        return [each for each in self._loaders.values() if each.loader is not None]

    def _send(self, answer: Answer) -> None:
        questions.put(questions.answer_file(self._folder, self._number, os.getpid()), answer)


@contextmanager
def _in_a_loader() -> Iterator[None]:
    _this_thread.is_in_a_loader = True
    try:
        yield
    finally:
        _this_thread.is_in_a_loader = False


def _name_of(loader: Any) -> str:
    """Return the loader's name in the records, which is that of any wrapper around it."""
    return inside.epoch.observer.name if inside.epoch else watched_process().names.of(loader)


def _hold() -> NoReturn:
    watched_process().hold()


def _step_to_emulate(loader: Any) -> str | None:
    """Return `--step-time`, if it was given and the script is about to train on `loader`."""
    step_s = os.environ.get(questions.STEP_VARIABLE)
    if not step_s or _this_thread.is_in_the_bare_loop or not torch.is_grad_enabled():
        return None
    name = _name_of(loader)
    return None if naming.NOT_TRAINING.search(name) or naming.precedes_training(name) else step_s


def _run_bare_loop(loader: Any, step_s: float) -> NoReturn:
    """Iterate `loader` until the process is ended, with a pause for a step."""
    _this_thread.is_in_the_bare_loop = True
    watched_process().names.rename(loader, _name_of(loader))
    inside.epoch = ownership.this_thread.owner = None  # any wrapper is left behind
    epochs.clear()
    pacer = Pacer()
    while True:
        for _batch in DataLoader.__iter__(loader):
            pacer.sleep_until(time.perf_counter() + step_s, step_s)
