"""Keeps a dataset's own cache alive between epochs, and shares it between workers.

It is a dict that samples fill, as in `if index not in self.cache`. An item is stored if no number
was drawn before it was put there, and its sample has not changed it since.
"""

import time
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from dlprof.fixes.base import Read
from dlprof.fixes.cache import codec
from dlprof.fixes.calls.keys import Key, Subject
from dlprof.fixes.calls.serving import CHANGES, DRAWS, Call, CallStore
from dlprof.fixes.state import files
from dlprof.fixes.state.checksums import innermost
from dlprof.instrument.objects.datasets import reads_batches
from dlprof.instrument.objects.walk import fields

PREFIX = "dataset."


def sizes(dataset: Any) -> dict[str, int]:
    """Return the length of each dict that the dataset has, by its name in a plan."""
    own = {} if reads_batches(dataset) else fields(innermost(dataset))
    return {PREFIX + name: len(each) for name, each in own.items() if type(each) in (dict, _Memo)}


def clear(dataset: Any, name: str) -> None:
    fields(innermost(dataset))[name.removeprefix(PREFIX)].clear()


class _Memo(dict[Any, Any]):
    """Replaces the dict in a worker, and asks the store for what it lacks."""

    __slots__ = ()

    def __contains__(self, key: Any) -> bool:
        return dict.__contains__(self, key) or bool(
            (sample := _sample.get()) and sample.recall(key)
        )

    def __missing__(self, key: Any) -> Any:
        if key in self:
            return self[key]
        raise KeyError(key)

    def get(self, key: Any, default: Any = None) -> Any:
        return dict.get(self, key) if key in self else default

    def __setitem__(self, key: Any, value: Any) -> None:
        dict.__setitem__(self, key, value)
        if sample := _sample.get():
            sample.note(key, value)


@dataclass
class _Sample:
    """Follows the making of one sample."""

    memo: "MemoReader"
    index: Any
    mark: list[Any]
    missed: dict[Any, tuple[Call, float]] = field(default_factory=dict)
    made: list[tuple[Any, Call, bytes]] = field(default_factory=list)
    recalled: list[Any] = field(default_factory=list)
    tracing: ExitStack = field(default_factory=ExitStack)

    def recall(self, key: Any) -> bool:
        memo = self.memo
        with suppress(codec.Unstorable):
            call = Call(memo.chain, Key(key, ()), lambda: memo.make_again(self.index, key))
            call.key.add(memo.subject.checksum())
            if (entry := memo.store.find(call)) and entry.frame:
                dict.__setitem__(memo.items, key, entry.frame.decode())
                self.recalled.append(key)
                return True
            if not self.missed:
                self.tracing.enter_context(files.noting(traces=True))
            self.missed[key] = call, time.perf_counter()
        return False

    def note(self, key: Any, value: Any) -> None:
        if key in self.missed:
            call, began = self.missed.pop(key)
            call.took_s = time.perf_counter() - began
            if not self.missed:
                self.tracing.close()
            call.obstacle = DRAWS if self.memo.subject.generators.has_moved(self.mark) else None
            with suppress(codec.Unstorable):
                self.made.append((key, call, codec.checksum(value)))


_sample: ContextVar[_Sample | None] = ContextVar("sample", default=None)


class MemoReader:
    """A `Read` that makes samples one at a time, and stores what they put into one dict."""

    def __init__(self, store: CallStore, chain: str, read: Read, dataset: Any) -> None:
        self.store, self.chain, self._read, self._dataset = store, chain, read, dataset
        own, name = fields(innermost(dataset)), chain.removeprefix(PREFIX)
        self.items = own[name] = own[name] if type(own[name]) is _Memo else _Memo(own[name])
        self.subject = Subject([innermost(dataset)], apart=[self.items])
        files.install_hooks()

    def __call__(self, indices: Any) -> list[Any]:
        return [sample for index in indices for sample in self._made(index)]

    def _made(self, index: Any) -> Any:
        token = _sample.set(sample := _Sample(self, index, self.subject.generators.mark()))
        try:
            with files.noting() as sources, sample.tracing:
                samples = self._read([index])
        finally:
            _sample.reset(token)
            for key in sample.recalled:  # they came past any limit that the dataset has on its size
                dict.pop(self.items, key, None)
        for key, call, checksum in sample.made:
            value, call.sources = dict.get(self.items, key), sources
            with suppress(codec.Unstorable):
                if self.subject.has_changed or codec.checksum(value) != checksum:
                    call.obstacle = CHANGES
                self.store.keep(call, value)
        return samples

    def make_again(self, index: Any, key: Any) -> Any:
        """Return the item that a sample puts into an empty dict. Call it only in a fork."""
        self.items.clear()
        self._dataset[index]
        return dict.get(self.items, key)
