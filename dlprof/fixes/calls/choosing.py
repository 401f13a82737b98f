"""Finds by experiment which calls repeat, and which of them save the most time for their bytes.

It runs in a throwaway worker.
"""

import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from dlprof.fixes.base import Candidate, FixContext
from dlprof.fixes.cache import choosing, codec
from dlprof.fixes.calls import THEN, CallCache, hooking, libraries, memos, running
from dlprof.fixes.calls.blanks import Blanks
from dlprof.fixes.calls.serving import Call, CallStore
from dlprof.instrument.objects.batches import count_samples
from dlprof.instrument.objects.datasets import layers
from dlprof.instrument.objects.generators import generators_of, reseed
from dlprof.instrument.objects.walk import is_a
from dlprof.storage.store import BLOCK, CacheDir
from dlprof.system.code_owners import is_library

# A function of the user's is looked at if it takes this share of a sample. A chain is cached if it
# saves that share.
FUNCTION_SHARE, SAVED_SHARE, MOST_FUNCTIONS = 0.2, 0.02, 4
ENTRY_S, MAPPED_BYTES_PER_S = 60e-6, 8e9
ULTRALYTICS = """model.train(..., cache="disk")  # or "ram", which mixes other images in a mosaic"""


class _Seen(NamedTuple):
    call: Call
    read: int  # which of the two, under different seeds
    size_bytes: int
    outer: list[str]  # the chains that it ran inside


class _Observer(CallStore):
    """Makes every call that could be cached, and notes it in place of storing it."""

    is_observing = True

    def __init__(self, chains: list[str], folder: Path) -> None:
        super().__init__(chains, CacheDir(folder), serves=False)
        self.read, self._making = 0, list[str]()
        self.seen: dict[str, list[_Seen]] = defaultdict(list)

    def wants(self, chain: str) -> bool:
        return chain not in self._making and chain.count(THEN) < 4

    def is_followed(self, chain: str) -> bool:
        return True

    @contextmanager
    def inside(self, call: Call | None = None) -> Iterator[None]:
        if call is None:
            with super().inside():
                yield
            return
        self._making.append(call.chain)
        try:
            yield
        finally:
            self._making.pop()

    def store(self, call: Call, facts: Any, frame: codec.Frame | None) -> None:
        size = sum(map(len, frame.parts())) if frame else 0
        call.run, call.key.arrays = bool, []
        self.seen[call.chain].append(_Seen(call, self.read, size, list(self._making)))


class _Option(NamedTuple):
    chains: list[str]
    sample_bytes: float
    hit_s: float


def best(context: FixContext) -> Candidate | None:
    with tempfile.TemporaryDirectory() as folder:
        return _Experiment(context, Path(folder)).best()


class _Experiment:
    def __init__(self, context: FixContext, folder: Path) -> None:
        self._context, self._folder = context, folder
        filled = [name for name, size in memos.sizes(context.dataset).items() if size]
        self._memos = [name for name in filled if context.indices and name not in context.checksums]
        costly = hooking.costly_functions(lambda: self._read(context.unread()), FUNCTION_SHARE)
        users = [e for e in costly if not is_library(hooking.file_of(e))][:MOST_FUNCTIONS]
        self._observer = _Observer(users + (self._memos if len(self._memos) == 1 else []), folder)
        running.install_hooks(users, observes_all=True)
        indices, self._samples = context.unread(), 0
        if context.few[:1] == [None]:  # so that a stream starts anew twice
            context.read_at(indices)
        for self._observer.read in (0, 1):
            reseed(self._observer.read, generators_of([context.dataset]))
            with running.using(self._observer):
                self._samples += self._read(indices, self._observer)
        began, count = time.perf_counter(), self._read(context.unread())
        self._sample_s = (time.perf_counter() - began) / count

    def _read(self, indices: Any, store: CallStore | None = None) -> int:
        """Read and collate some samples, and return their number. A stream may yield batches."""
        context, read = self._context, self._context.read_at
        for name in self._memos:  # as a new epoch would
            memos.clear(context.dataset, name)
        if store and context.indices:
            read = running.with_memo(store, read, context.dataset)
        context.collate_if_it_can(samples := read(indices))
        context.beat()
        return len(samples) if context.indices else sum(map(count_samples, samples)) or 1

    def best(self) -> Candidate | None:
        fixed = [chain for chain in self._observer.seen if self._repeats(chain)]
        of_tables = [
            each for each in fixed if ":" not in each and not each.startswith(memos.PREFIX)
        ]
        sets = {tuple(self._worth_keeping(each)) for each in (fixed, of_tables)}
        if self._sample_s < choosing.CHEAP_S or not (
            options := [self._tried(list(e)) for e in sorted(sets) if e]
        ):
            return None
        costs = choosing.Costs(self._sample_s, self._context.length)
        chosen = costs.smallest_of_the_fastest(options)
        names = dict.fromkeys(_short_name(each) for each in chosen.chains)
        title = f"cache the results of {', '.join(names)}"
        return costs.candidate(
            CallCache(chosen.chains), title, chosen, self._by_hand(chosen.chains)
        )

    def _repeats(self, chain: str) -> bool:
        """Return whether the calls of a chain, and of those before it, will come again."""
        seen, earlier = self._observer.seen.get(chain), chain.rpartition(THEN)[0]
        if (
            not seen
            or chain in self._observer.obstacles
            or (earlier and not self._repeats(earlier))
        ):
            return False
        reads: list[dict[bytes, set[bytes]]] = [defaultdict(set), defaultdict(set)]
        for each in seen:
            reads[each.read][each.call.key.first].add(each.call.key.rest)
        both = reads[0].keys() & reads[1].keys()
        if any(reads[0][first].isdisjoint(reads[1][first]) for first in both):
            return False
        if earlier and not both:  # its input did not come twice, so go by how its arguments vary
            rests = [each.call.key.rest for each in seen]
            return len(set(rests)) <= max(1, len(rests) // 2)
        return bool(seen[0].call.is_a_reader or earlier or 2 * len(both) > len(reads[0]))

    def _worth_keeping(self, chains: list[str]) -> list[str]:
        """Return the chains that no other encloses, and that save time or bytes."""
        seen = {
            chain: [
                each for each in self._observer.seen[chain] if set(each.outer).isdisjoint(chains)
            ]
            for chain in chains
        }

        def saved_s(chain: str) -> float:
            is_a_stub = any(each.startswith(f"{chain}{THEN}") for each in chains)
            size = 0 if is_a_stub else sum(each.size_bytes for each in seen[chain])
            return (
                sum(each.call.took_s - ENTRY_S for each in seen[chain]) - size / MAPPED_BYTES_PER_S
            )

        def is_no_larger(chain: str) -> bool:
            return all(each.size_bytes <= each.call.input_bytes + BLOCK for each in seen[chain])

        least_s = SAVED_SHARE * self._sample_s * self._samples
        kept: list[str] = []
        for chain in sorted(chains):
            earlier = chain.rpartition(THEN)[0]
            with_later_s = sum(
                saved_s(e) for e in chains if f"{e}{THEN}".startswith(f"{chain}{THEN}")
            )
            if seen[chain] and (not earlier or earlier in kept):
                kept += [chain] * (with_later_s >= least_s or bool(earlier and is_no_larger(chain)))
        return kept

    def _tried(self, chains: list[str]) -> _Option:
        """Fill a cache with some samples. The first may hold what all share, and do not count."""
        (folder := Path(tempfile.mkdtemp(dir=self._folder), "samples", "0" * 32)).mkdir(
            parents=True
        )
        store = CallStore(chains, cache_dir := CacheDir(folder, 1 << 62))
        blanks = Blanks(store, "") if self._context.indices else None
        for _ in range(2):
            before = cache_dir.size_bytes
            with running.using(store, blanks):
                count = self._read(self._context.unread(), store)
        sample_bytes = (cache_dir.size_bytes - before) / count or before / count
        calls = [
            e for own in chains for e in self._observer.seen[own] if set(e.outer).isdisjoint(chains)
        ]
        saved_s = sum(each.call.took_s - ENTRY_S for each in calls) / self._samples
        return _Option(chains, sample_bytes, max(0.0, self._sample_s - saved_s))

    def _by_hand(self, chains: list[str]) -> str:
        if any(is_a(each, "YOLODataset") for each in layers(self._context.dataset)):
            return ULTRALYTICS
        parts = [libraries.BY_HAND[each] for each in chains if each in libraries.BY_HAND]
        lines = []
        for chain in chains:
            if chain in libraries.BY_HAND or any(e.startswith(f"{chain}{THEN}") for e in chains):
                continue
            names, code = chain.split(THEN), "source"
            for nth in range(len(names)):
                own = self._observer.seen[THEN.join(names[: nth + 1])][0].call.code
                code = (own or "load({})").format(code)
            lines.append(f"result = once(source, lambda: {code})")
        return "\n\n".join(
            parts + ([choosing.ONCE, "\n".join(dict.fromkeys(lines))] if lines else [])
        )


def _short_name(chain: str) -> str:
    name = chain.rpartition(THEN)[2].rpartition(":")[2]
    return name.replace("Image.", "").replace(".__getitem__", "").replace(".__call__", "")
