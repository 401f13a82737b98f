"""Makes each of dlprof's functions in this process fail in turn, and trains all the same."""

import gc
import io
import json
import multiprocessing
import os
import random
import signal
import sys
import time
from contextlib import ExitStack
from types import FunctionType

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset

import dlprof
from dlprof.instrument.core import guard, hooks
from dlprof.instrument.worker import calls
from dlprof.wire import shared

PACKAGE = os.path.dirname(dlprof.__file__)
USUAL_INTERVAL_S = sys.getswitchinterval()
# Hooks that only guard what they call, and the guard itself. The rest of the hooks are those that
# are on the stack while the script's own code runs.
GUARDS = (
    "WorkerProbe.each",
    "WorkerProbe.each_quickly",
    "WorkerProbe._show_only",
    "WorkerProbe._switch_off",
    "_Indices.__iter__",
    "_arrive",
    "BatchEnvelope.__reduce__",
    "_Worker._put",
    "_Worker._create_fetcher",
    "stage.__init__",
    "stage.__enter__",
    "stage.__exit__",
    "ProfilingTimer._hear",
    "LineTracer.__call__",
    "Tracer.__call__",
    "_reset",
    "_Listener.__call__",
    "_Collector.forget",
    "_receive",
    "_callback.<locals>.callback",
    "WatchedProcess.forget",
    "_Relay.__iter__",  # it returns itself
    "_time_stopping",
    "_noting_construction",
    "StackSampler.forget",
    "_SwitchInterval.after_fork",
    "_Tool.renew_lock",
    "DlprofFinder.find_spec",  # it compares a name, and hands on
    "AfterImport.find_spec",  # the same
    "_SwitchInterval.restore",  # nothing could undo the failure of an undoing
)
on_the_way = set()


def note_stack():
    frame = sys._getframe()
    while frame := frame.f_back:
        on_the_way.add((frame.f_code.co_filename, frame.f_code.co_firstlineno))


class File(io.BytesIO):
    def read(self, *args):
        note_stack()
        return super().read(*args)


def jitter(x):
    note_stack()
    return x + random.random()


class Data:
    def __init__(self):
        self.transforms, self.random = [jitter, abs, np.sqrt], random.Random(0)
        self.files = [f"{n}.png" for n in range(len(self))]
        Image.new("L", (16, 16), 7).save(file := io.BytesIO(), "PNG")
        self.picture = file.getvalue()

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index == 7:
            raise KeyError("the dataset's own")
        x = float(np.asarray(Image.open(File(self.picture))).sum())
        with dlprof.stage("marked"):
            x += self.random.random()
        for step in self.transforms:
            x = step(x)
        return torch.tensor(x)


class Stream(IterableDataset):
    def __iter__(self):
        note_stack()
        return (jitter(n) for n in range(3))


class Together(Data):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Sampler(list):
    def __iter__(self):
        for index in range(8):
            note_stack()
            yield index


class Loader(DataLoader):
    __module__ = "torch"  # as if a library's

    def __iter__(self):
        yield from super().__iter__()


def collate(samples):
    note_stack()
    return samples


def init(_worker):
    note_stack()


def get_batch(split):
    note_stack()
    return torch.rand(2)


class Message:
    """Takes the places that a worker has seen back to the script."""

    def __reduce__(self):
        note_stack()
        return receive, (on_the_way,)


def receive(places):
    on_the_way.update(places)


def with_message(samples):
    return [*collate(samples), Message()]


def train():
    random.seed(0)
    torch.manual_seed(0)
    workers = {"num_workers": 1, "worker_init_fn": init, "multiprocessing_context": "fork"}
    seen = [get_batch("train") for _ in range(3)]
    for loader in (
        DataLoader(Data(), 2, sampler=Sampler(), collate_fn=collate),
        DataLoader(Data(), 2, sampler=Sampler(), collate_fn=with_message, **workers),
        Loader(Together(), 2),
        DataLoader(Stream(), None, collate_fn=collate),
    ):
        batches = iter(loader)
        for _ in range(5):  # to its end, so that the worker ends too
            try:
                seen.append(next(batches, None))
            except KeyError as error:
                seen.append("the dataset's own" in str(error))
            if len(seen) == 5:
                ask_for_lines(of=1)
    ask_for_lines(of=-1)
    return repr([seen, gets_its_switch_interval_back(), sys.getprofile()])


def gets_its_switch_interval_back():
    """A thread that samples helper threads takes a moment to see that its burst is over."""
    for _ in range(400):
        if sys.getswitchinterval() == USUAL_INTERVAL_S:
            return True
        time.sleep(0.05)
    return False


def ask_for_lines(of):
    """As the supervisor does after a while. Loader 0 is `get_batch`, and -1 is none."""
    board = f"{os.environ['DLPROF_WATCH']}/{os.getpid()}/board"
    if os.path.exists(board):
        with open(board, "r+b") as file:
            file.seek(8 * shared.SAMPLING)
            file.write((of + 1).to_bytes(8, sys.byteorder))


def in_a_child(work):
    reader, writer = multiprocessing.Pipe(False)
    if not (pid := os.fork()):
        os.setpgrp()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        try:
            writer.send(work())
        except BaseException as error:
            writer.send(repr(error))
        os._exit(0)
    writer.close()
    answer = reader.recv() if reader.poll(30) else "it hangs"
    os.killpg(pid, signal.SIGKILL)  # with any worker
    os.waitpid(pid, 0)
    return answer


def train_sabotaged(functions, spared_calls):
    def wrap(function):
        def fail(*args, **kwargs):
            calls_made.append(None)
            if len(calls_made) <= spared_calls:
                return function(*args, **kwargs)
            struck.value = 1
            raise OSError("sabotage")

        return fail

    calls_made = []
    for function in functions:
        hooks.intercept(function, wrap, ExitStack())
    return train()


def count_calls(targets):
    """Train once, and return how often each target was called, up to 3 in any process."""
    most = multiprocessing.RawArray("b", len(targets))

    def counting(nth):
        calls_made = []

        def wrap(function):
            def count(*args, **kwargs):
                calls_made.append(None)
                most[nth] = max(most[nth], min(3, len(calls_made)))
                return function(*args, **kwargs)

            return count

        return wrap

    def train_counting():
        for nth, functions in enumerate(targets):
            for function in functions:
                hooks.intercept(function, counting(nth), ExitStack())
        return train()

    assert in_a_child(train_counting) == expected
    return list(most)


def probes():
    calls.call_timer()
    found = {}
    for each in gc.get_objects():
        if type(each) is FunctionType and (file := each.__code__.co_filename).startswith(PACKAGE):
            name = getattr(each.__code__, "co_qualname", each.__qualname__)
            is_guard = file in (guard.__file__, hooks.__file__) or name in GUARDS
            if not is_guard and (file, each.__code__.co_firstlineno) not in on_the_way:
                found.setdefault((name, file), []).append(each)
    return found


if __name__ == "__main__":
    get_batch("train")
    struck = multiprocessing.RawValue("b")
    expected, places = in_a_child(lambda: (train(), on_the_way))
    assert expected.endswith("True, None]"), expected
    on_the_way |= places
    on_the_way.add(((code := DataLoader.__init__.__code__).co_filename, code.co_firstlineno))
    targets = probes()
    gc.freeze()
    verdict = {"struck": [], "harmful": []}
    counts = count_calls(list(targets.values()))
    for ((name, _), functions), count in zip(targets.items(), counts, strict=True):
        for spared_calls in (each for each in (0, 2) if each < count):
            struck.value = 0
            got = in_a_child(lambda: train_sabotaged(functions, spared_calls))  # noqa: B023
            if not struck.value:
                break
            verdict["struck"] += [] if spared_calls else [name]
            verdict["harmful"] += [] if got == expected else [[name, got[-200:]]]
    print(json.dumps(verdict))
