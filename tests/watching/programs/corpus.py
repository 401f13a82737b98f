"""`corpus.py METHOD`: things that scripts do. Each prints, or saves, all that it can see."""

import contextlib
import functools
import gc
import inspect
import os
import pickle
import random
import shutil
import signal
import sys
import threading
import time
import traceback
import weakref
from collections import UserDict
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.context import SpawnContext

import numpy as np
import torch
import yaml
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset

METHOD = sys.argv[1]
WORKERS = {"num_workers": 1, "multiprocessing_context": METHOD}


class Flip:
    def __call__(self, x):
        return -x


def shift(x, by):
    return x + by + random.random()


class Compose:
    def __init__(self, transforms):
        self.transforms = transforms

    def __call__(self, x):
        for step in self.transforms:
            x = step(x)
        return x


class Curious:
    """Each sample says what the dataset's objects looked like while it was made."""

    def __init__(self):
        self.flip, self.read = Flip(), np.load
        self.transforms = (self.flip, functools.partial(shift, by=2), torch.sin)
        self.transform = Compose([Flip(), Compose([abs])])

    def __len__(self):
        return 6

    def __getitem__(self, index):
        if index == 5:
            raise KeyError("no such label")
        x = torch.rand(2) + index
        for step in self.transforms:
            x = step(x)
        first = self.transforms[0]
        seen = [type(first).__name__, first is self.flip, weakref.ref(first)() is self.flip]
        seen += [sorted(vars(first)), sorted(vars(self)), sorted(vars(Flip)), self.read is np.load]
        seen += [pickle.dumps(self).hex(), yaml.dump(self.transform)]
        return self.transform(x), repr(seen)


def objects_stay_themselves():
    for options in ({}, WORKERS):
        dataset = Curious()
        loader = DataLoader(dataset, 1, **options)
        batches = iter(loader)
        print(type(batches), sorted(vars(batches)), sorted(vars(loader)))
        try:
            for batch in batches:
                print(batch)
        except KeyError as error:
            print(error)  # a worker's has its traceback
        torch.save({"dataset": dataset, "opener": Image.open, "load": torch.load}, "saved.pt")
        print(inspect.signature(torch.load), inspect.signature(Image.open))


class Pictures:
    def __init__(self, transform, other=abs):
        self.transform, self.other = transform, other

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.transform(self.other(torch.full((2, 2), float(index))))


def compiled():
    steps = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Tanh())
    graphs = []

    def backend(graph, _inputs):
        graphs.append(len(graph.graph.nodes))
        return graph

    fast = functools.partial(torch.compile, backend=backend, fullgraph=True)
    print(list(DataLoader(Pictures(fast(steps), fast(lambda x: x + 1)), 4)))
    print(list(DataLoader(Pictures(Compose([fast(lambda x: x * 2), steps])), 4)))

    @torch.compile(backend=backend)
    def train(loader):
        return sum(batch.sin().sum() for batch in loader)

    print(train(DataLoader(Pictures(Compose([Flip(), steps])), 4)), graphs)
    torch.save(steps, "steps.pt")


def in_threads(loaders):
    with ThreadPoolExecutor(len(loaders)) as pool:
        return list(pool.map(lambda loader: sum(1 for _ in range(10) for _ in loader), loaders))


def threads():
    one_each = [DataLoader(range(320), 32) for _ in range(2)]
    print(in_threads(one_each))
    for_all = DataLoader(range(656), 16)
    print(in_threads([for_all] * 4))
    one_iterator = DataLoader(Pictures(Compose([Flip()])), sampler=[0] * 400)
    batches = iter(one_iterator)
    with ThreadPoolExecutor(4) as pool:
        print(sum(pool.map(lambda _: sum(1 for _ in batches), range(4))))


class Slow:
    def __len__(self):
        return 250

    def __getitem__(self, index):
        time.sleep(0.008)
        return index


def while_lines_are_sampled():
    sys.setswitchinterval(0.003)
    before, slow = threading.active_count(), DataLoader(Slow())
    print({(sys.getswitchinterval(), threading.active_count() - before) for _ in slow})
    print(sys.getswitchinterval(), sys.getprofile(), sys.gettrace())


class ThreadAsProcess(threading.Thread):
    pid = property(lambda self: self.ident or os.getpid())

    def run(self):
        try:
            super().run()
        finally:
            torch.utils.data._utils.worker._worker_info = None


class ThreadContext(SpawnContext):
    """As MONAI's: workers are threads, and their queues do not pickle."""

    Process = ThreadAsProcess

    def Queue(self, *_):
        import queue

        plain = queue.Queue()
        plain.close = plain.cancel_join_thread = lambda: None
        return plain


def thread_workers():
    threaded = DataLoader(range(320), 8, num_workers=2, multiprocessing_context=ThreadContext())
    with torch.random.fork_rng([]):  # each worker seeds this process, in no fixed order
        print(sum(len(batch) for batch in threaded))


class Doubling(DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            yield batch * 2

    as_written = __iter__


class DrawsToCount:
    def __iter__(self):
        return iter([random.sample(range(8), 4)])

    def __len__(self):
        return len(list(iter(self)))


class ReadOnce(IterableDataset):
    def __init__(self):
        self.rest = iter(range(5))

    def __iter__(self):
        return self.rest

    def __len__(self):
        return sum(1 for _ in self.rest)


def iter_only(loader):
    """list() would ask a loader for its length."""
    yield from loader


def own_classes():
    doubling = Doubling(range(4), 2)
    print(list(doubling), Doubling.__iter__ is Doubling.as_written)
    print(list(iter_only(DataLoader(range(8), batch_sampler=DrawsToCount()))))
    print(list(iter_only(DataLoader(ReadOnce(), 2))), random.random())


def nothing_is_kept_alive():
    model, dataset = torch.nn.Linear(1, 1), Pictures(Compose([Flip()]))
    references = [weakref.ref(each) for each in (model, dataset, dataset.transform)]
    gc.disable()
    for batch in DataLoader(dataset, 2):
        references.append(weakref.ref(batch))
    del model, dataset, batch
    print([reference() is None for reference in references])
    gc.enable()


def locals_as_config(rate=0.1):
    config = locals()
    loader = DataLoader(range(2))
    print(len(list(loader)), config)


class Recovers:
    def __init__(self):
        self.transform = Compose([self.fail, Flip()])
        self.kept, self.errors = torch.zeros(2), []

    def __len__(self):
        return 4

    def fail(self, x):
        return 1 // (x % 2)

    def __getitem__(self, index):
        try:
            self.transform(index)
        except ZeroDivisionError as error:
            self.errors.append(error)
        return self.kept


def errors_and_resizing():
    dataset = Recovers()
    print(list(DataLoader(dataset)), dataset.errors, dataset.kept.resize_(3).shape)


def own_timeouts():
    """Wherever the alarm strikes, its error must come out."""

    def strike(*_):
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        raise TimeoutError

    def fetch_until_struck(batches, seconds):
        signal.signal(signal.SIGALRM, strike)
        signal.setitimer(signal.ITIMER_REAL, seconds)
        for _ in batches:
            if signal.getsignal(signal.SIGALRM) is not strike:
                return print("an alarm was lost")

    gc.collect()  # Python itself drops an error that strikes in a finaliser
    gc.freeze()  # such as that of a thread's object, once an earlier loader's has ended
    timed_out, iterators = DataLoader(range(10**6)), []
    for nth in range(100):
        iterators.append(iter(timed_out))
        with contextlib.suppress(TimeoutError):
            fetch_until_struck(iterators[-1], 0.001 + nth / 1e5)
    gc.unfreeze()


class Lazy(UserDict):
    def __getitem__(self, key):
        return random.random()


def lazy_samples():
    print([batch[0]["x"] for batch in DataLoader([Lazy(x=0)] * 4, 2, collate_fn=list)])


def libraries_changed_afterwards():
    np.save("objects.npy", np.array([None]))
    np.load.__defaults__ = (None, True, *np.load.__defaults__[2:])
    print(np.load("objects.npy"))
    for attempt in (lambda: np.load("missing"), SpawnContext().Process(target=lambda: 0).start):
        try:
            attempt()
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            print([frame.name for frame in frames] if sys.version_info >= (3, 11) else type(error))


def own_outputs_folder():
    print(sorted(os.listdir()))
    os.makedirs("outputs")
    shutil.rmtree("outputs")
    os.makedirs("outputs")
    torch.save(torch.get_rng_state(), "outputs/last.pt")


if __name__ == "__main__":
    random.seed(0)
    torch.manual_seed(0)
    objects_stay_themselves()
    if METHOD == "fork":  # the others start no process
        compiled()
        threads()
        while_lines_are_sampled()
        own_classes()
        nothing_is_kept_alive()
        locals_as_config()
        errors_and_resizing()
        lazy_samples()
        libraries_changed_afterwards()
        thread_workers()
        own_timeouts()
    own_outputs_folder()
    for _ in DataLoader(Curious(), 2):  # ends the script with the dataset's error
        pass
