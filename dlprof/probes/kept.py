"""Tells whether the loop keeps its batches, from weak references to a few of them."""

import weakref
from itertools import islice
from typing import Any

import torch

from dlprof.probes.places import frame_at
from dlprof.probes.source import lines_of, matching, users_stack
from dlprof.probes.structure import leaves
from dlprof.records import schema

# A batch is marked at this count, and then at each count half as large again.
FIRST = 8
# A queue, or a step of several batches, has let go of one by this many batches later.
PATIENCE = 32
LEAVES = 64
KEEPS_ALL = r"\b(cycle|list|tee)\("
KEEPS_ONE = r"\.(append|extend)\((?!.*\.item\(\))"


class KeptBatches:
    def __init__(self) -> None:
        self.countdown = self._batches = FIRST
        self._marked: dict[int, list[tuple[weakref.ref[Any], int]]] = {}

    def look(self, batch: Any) -> schema.Kept | None:
        """For the batch at which the countdown ends. Once one is let go of, it never ends again."""
        now = self._batches
        old = [marks for nth, marks in self._marked.items() if nth <= now - PATIENCE]
        alive = [{id(ref()): size for ref, size in marks if ref() is not None} for marks in old]
        # Views of the dataset's own memory are alive too, but are the same in every batch.
        own = [
            [size for key, size in each.items() if sum(key in other for other in alive) == 1]
            for each in alive
        ]
        if not all(own):
            self._marked = {}
            return None
        self._marked[now] = _marks(batch)
        self.countdown = now // 2
        self._batches += self.countdown
        if len(own) < 2:
            return None
        return {
            "kind": "kept",
            "batches": now,
            "batch_bytes": sum(own[-1]),
            "storages": len(own[-1]),
            "frame": _keeper(),
        }


def _marks(batch: Any) -> list[tuple[weakref.ref[Any], int]]:
    """A tensor's storage lives as long as any view of it."""
    marks: list[tuple[weakref.ref[Any], int]] = []
    for leaf in islice(leaves(batch), LEAVES):
        if type(leaf) is torch.Tensor and leaf.is_cpu and leaf.layout is torch.strided:
            storage = leaf.untyped_storage()
            marks.append((weakref.ref(storage), storage.nbytes()))
    return marks


def _keeper() -> schema.Frame | None:
    """A line that keeps all batches, else the one line below the fetch that adds to a list."""
    stack = users_stack()
    running = [frame_at(code, line) for code, line in stack]
    adding = [
        each
        for code, line in stack[:3]
        for each in matching(KEEPS_ONE, lines_of([code]))
        if each["line"] > line
    ]
    cycling = matching(r"\bcycle\(", lines_of(code for code, _ in stack[:3]))
    found = matching(KEEPS_ALL, running) or cycling or (adding if len(adding) == 1 else running)
    return found[0] if found else None
