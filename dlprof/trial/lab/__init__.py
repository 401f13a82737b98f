"""A script, held where it iterates its training loader, on whose loaders fixes are tried.

Each question is answered by a fork. So it starts from the script's untouched objects, the script's
set-up is paid for once, and a crash or a hang costs only that answer.
"""

import gc
import itertools
import mmap
import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil
import torch

from dlprof import units
from dlprof.fixes import parse_fixes
from dlprof.fixes.fixed_loader import refusals
from dlprof.instrument.dataloader import internals
from dlprof.system.machine import signal_name
from dlprof.trial.build import Trial
from dlprof.trial.lab import listing, recording, survey, timing
from dlprof.wire import lab

POLL_S = 0.01
TASKS: dict[str, Any] = {"survey": survey.survey, "record": recording.record, "time": timing.timed}


def serve(trial: Trial, folder: str) -> None:
    """Until it is killed."""
    place, loaders = Path(folder), listing.loaders()
    listed = [listing.described(name, loader) for name, loader in loaders.items()]
    lab.put(lab.answer_file(place, 0), {"value": listed})
    gc.collect()  # or each fork would do it
    for number in itertools.count(1):
        while (question := lab.get(lab.question_file(place, number))) is None:
            time.sleep(POLL_S)
        draft = place / f"{number}.found"
        answer = _from_a_fork(question, loaders[question["loader"]], draft)
        lab.put(lab.answer_file(place, number), answer)


def _from_a_fork(question: lab.Question, loader: Any, file: Path) -> dict[str, Any]:
    latest = memoryview(mmap.mmap(-1, 8)).cast("d")  # when it last had a batch

    def beat() -> None:
        latest[0] = time.monotonic()

    beat()
    if not (pid := os.fork()):
        _answer(question, loader, file, beat)
    child = psutil.Process(pid)
    try:
        while (answer := lab.get(file)) is None:
            if child.status() == psutil.STATUS_ZOMBIE:
                return {"problem": f"it crashed ({_ending(pid)})"}
            if time.monotonic() > latest[0] + question["patience_s"]:
                problem = f"it hung: no batch for {units.duration(question['patience_s'])}"
                return {"problem": problem, "is_hang": True}
            time.sleep(POLL_S)
        return dict(answer)
    finally:
        _end(child)


def _answer(question: lab.Question, loader: Any, file: Path, beat: Any) -> NoReturn:
    """It then waits to be ended with its workers, which is quicker than shutting those down."""
    try:
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        vars(loader).update(pin_memory=False)  # nor does CUDA
        internals.set_persistent_iterator(loader, None)
        os.environ.update(question["variables"])
        fixes = parse_fixes(question["fixes"])
        if refused := refusals(loader, fixes):
            answer = {"problem": next(iter(refused.values()))}
        else:
            answer = {"value": TASKS[question["task"]](loader, fixes, beat, **question["options"])}
        lab.put(file, answer)
    except BaseException as error:
        name = type(error).__name__
        cause = str(error).strip().rpartition("\n")[2]  # that of a worker ends its traceback
        lab.put(file, {"problem": f"it failed ({name}: {cause.removeprefix(f'{name}: ')})"})
    finally:
        os.kill(os.getpid(), signal.SIGSTOP)
        os._exit(0)


def _ending(pid: int) -> str:
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return signal_name(-code) if code < 0 else f"exit status {code}"


def _end(child: psutil.Process) -> None:
    with suppress(psutil.Error):
        child.suspend()  # or it would report each worker's death
        for process in [*child.children(recursive=True), child]:
            with suppress(psutil.Error):
                process.kill()
        child.wait()
