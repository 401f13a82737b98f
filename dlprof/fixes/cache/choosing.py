"""Finds by experiment which part of a sample can be cached, and saves the most time for its bytes.

It runs in a throwaway fork.
"""

import re
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from PIL import Image

from dlprof import units
from dlprof.fixes.base import Candidate, Fix, FixContext, why_not_one_by_one
from dlprof.fixes.cache import DOWNLOADS, Cache, SmallCopies, codec, remote, running
from dlprof.fixes.cache.cut import Cut, replaced_steps
from dlprof.fixes.cache.reader import EntryMaker, making_entries
from dlprof.fixes.fixed_loader import plain_read
from dlprof.fixes.images import casts
from dlprof.fixes.state import checksums, files
from dlprof.fixes.state.native_opens import NATIVE
from dlprof.instrument.objects.datasets import layers
from dlprof.instrument.objects.generators import RandomStates
from dlprof.instrument.objects.walk import fields
from dlprof.instrument.worker import requests
from dlprof.storage.store import BLOCK, CacheDir, limit_bytes
from dlprof.system.machine import usable_memory

# A sample that is quicker than this to make is no quicker to read from a disk.
CHEAP_S = 150e-6
ENTRY_S, MEMORY_BYTES_PER_S, DISK_BYTES_PER_S = 40e-6, 6e9, 1e9
WORTH_THE_DISK, AS_GOOD, MOST_CUTS = 1.15, 1.15, 3
# The smallest random crop takes about a third of an image's side.
SIDES_PER_CROP = 3
KNOWS_THE_EPOCH = re.compile(r"_*((set|cur|current)_)?epoch(_(idx|index|id|num))?$")
OUT_OF_TURN = "its random transforms give other results if they run after the rest of the sample"
VARYING = "its samples differ from one reading to the next"
ONCE = """\
def once(key, make):  # delete the folder when the data or the code changes
    file = Path("cache", hashlib.sha1(repr(key).encode()).hexdigest())
    if not file.exists():
        file.parent.mkdir(exist_ok=True)
        torch.save(make(), draft := f"{file}.{os.getpid()}")
        os.replace(draft, file)
    return torch.load(file, weights_only=False)"""
BY_HAND = f"""\
{ONCE}

sample = once(index, lambda: {{}})"""
BY_HAND_SMALL = """\
# Convert the images once, and scale any boxes and masks to fit:
image.reduce(min(image.size) // {}).save(path, quality=95)"""


class _Option(NamedTuple):
    cache: Cache
    title: str
    sample_bytes: float
    hit_s: float


class Measured(Protocol):
    @property
    def sample_bytes(self) -> float: ...

    @property
    def hit_s(self) -> float: ...


Option = TypeVar("Option", bound=Measured)


class Costs:
    """Weighs ways to cache a dataset, by the time of a later epoch and the disk that they take."""

    def __init__(self, sample_s: float, length: int | None) -> None:
        self._sample_s, self._length, self._limit_bytes = sample_s, length, limit_bytes()

    def smallest_of_the_fastest(self, options: list[Option]) -> Option:
        fastest_s = min(map(self._mean_s, options))
        good = [each for each in options if self._mean_s(each) <= AS_GOOD * fastest_s]
        return min(good, key=lambda each: each.sample_bytes)

    def candidate(self, fix: Fix, title: str, option: Measured, by_hand: str) -> Candidate:
        size, each, refusal = self._size_bytes(option), round(option.sample_bytes), None
        if self._sample_s < WORTH_THE_DISK * self._mean_s(option):
            refusal = f"it would save little, for {units.size(size or each)}" + " a sample" * (
                not size
            )
        return Candidate(
            fix, title, "dataset", by_hand, refusal, None, size, each, self._share(option)
        )

    def _size_bytes(self, option: Measured) -> int | None:
        return self._length and round(self._length * max(BLOCK, option.sample_bytes + BLOCK / 2))

    def _share(self, option: Measured) -> float:
        return min(1.0, self._limit_bytes / (self._size_bytes(option) or 1))

    def _mean_s(self, option: Measured) -> float:
        """Estimate a sample's mean time in a later epoch, counting those that do not fit."""
        share, size = self._share(option), self._size_bytes(option) or 0
        fits_in_memory = share * size < usable_memory() / 2
        rate = MEMORY_BYTES_PER_S if fits_in_memory else DISK_BYTES_PER_S
        hit_s = option.hit_s + ENTRY_S + option.sample_bytes / rate
        return share * hit_s + (1 - share) * self._sample_s


def best(context: FixContext) -> Candidate | None:
    experiment: _Experiment = context.once(_Experiment)
    if experiment.sample_s < CHEAP_S:
        return None
    options, reasons = experiment.downloads(), []
    for cache in experiment.cuts():
        try:
            options.append(experiment.tried(cache))
        except codec.Unstorable as reason:
            reasons.append(str(reason))
    if not options:
        return Candidate(Cache(), "cache samples", "dataset", None, reasons[-1])
    chosen = experiment.costs.smallest_of_the_fastest(options)
    made = "dataset[index]" if chosen.cache.steps is None else "fixed_transforms(load(index))"
    by_hand = BY_HAND.replace("{}", "download(index)" if chosen.cache.keeps == DOWNLOADS else made)
    return experiment.costs.candidate(chosen.cache, chosen.title, chosen, by_hand)


def small_copies(context: FixContext) -> Candidate | None:
    experiment: _Experiment = context.once(_Experiment)
    if not (side := experiment.shortest_side):
        return None
    cache = SmallCopies(steps=experiment.steady, shortest_side=side)
    title = f"cache smaller copies, {side} px or more"
    try:
        option = experiment.tried(cache)
    except codec.Unstorable as reason:
        return Candidate(cache, title, "dataset", None, str(reason))
    return experiment.costs.candidate(cache, title, option, BY_HAND_SMALL.format(side))


class _Experiment:
    def __init__(self, context: FixContext) -> None:
        self._context, self._dataset = context, context.dataset
        self._inner = checksums.innermost(context.dataset)
        self._lists = checksums.step_lists(self._inner)
        self._plain = plain_read(context.dataset)
        self._fetched: list[requests.Request] = []
        self.steady = [len(each.steps) for each in self._lists]  # the steps before the first draw
        self.shortest_side: int | None = None
        files.install_hooks()
        remote.hook_clients()
        remote.active = remote.RemoteCache(CacheDir(Path(tempfile.gettempdir())))
        requests.listeners.append(self._fetched.append)
        with replaced_steps(self._lists, self._observing), files.noting() as self._sources:
            self._plain(context.indices)
        requests.listeners.remove(self._fetched.append)
        cpu_s = time.process_time()
        self.sample_s = self._each_s(lambda: self._plain(context.indices))
        self._cpu_s = (time.process_time() - cpu_s) / len(context.indices)
        self.costs = Costs(self.sample_s, context.length)
        self._parts = checksums.parts_of(context.dataset)
        changed = checksums.changed(context.checksums, self._parts)
        for nth_list, each in enumerate(self._lists):
            for nth, step in enumerate(each.steps):
                part = self._parts[name := checksums.step_name(nth_list, nth, step)]
                if name in changed or part.unreadable or part.unsteady:
                    self.steady[nth_list] = min(self.steady[nth_list], nth)

    def _observing(self, nth_list: int, nth: int, step: Any) -> Any:
        generators = RandomStates([self._dataset])

        def observed(*args: Any, **kwargs: Any) -> Any:
            mark, result = generators.mark(), step(*args, **kwargs)
            if generators.has_moved(mark) and nth <= self.steady[nth_list]:
                self.steady[nth_list] = nth
                self.shortest_side = self.shortest_side or _side_for_crop(args, result)
            return result

        return observed

    def cuts(self) -> Iterator[Cache]:
        """Yield a `Cache` for each place worth cutting the transforms at, the latest first."""
        if self.steady == [len(each.steps) for each in self._lists]:
            yield Cache()
        elif self._lists:
            yield Cache(steps=self.steady)
        if len(self._lists) == 1:
            earlier = range(max(0, self.steady[0] - MOST_CUTS), self.steady[0])
            yield from (Cache(steps=[count]) for count in reversed(earlier))

    def downloads(self) -> list[_Option]:
        if not self._sources.objects:
            return []
        size = sum(each.size for each in self._fetched) / len(self._context.indices)
        return [_Option(Cache(DOWNLOADS), "cache downloaded objects", size, self._cpu_s)]

    def tried(self, cache: Cache) -> _Option:
        """Measure `cache` on a few samples. Raise `Unstorable` if it cannot be used."""
        dataset, indices = self._dataset, self._context.indices
        before, after = (
            running.before_the_cut(each, dataset, cache)
            for each in (self._context.checksums, self._parts)
        )
        reason = why_not_one_by_one(dataset) or epoch_refusal(dataset)
        if reason := reason or running.why_not_cacheable(before, after):
            raise codec.Unstorable(reason)
        maker = EntryMaker(making_entries(self._plain, dataset), dataset, cache)
        made = maker.made(indices)
        if doubt := next((each.sources.doubt for each in made if each.sources.doubt), None):
            raise codec.Unstorable(doubt)
        entries = [bytes(each.entry) for each in made]  # so that finishing one copies it
        if not maker.opens_only_known_files(indices[0], made[0]):
            is_steady = [each.entry for each in maker.made(indices)] == entries
            raise codec.Unstorable(NATIVE if is_steady else VARYING)
        if cache.sameness == "identical" and not _matches_plain_samples(
            maker, self._plain, indices, entries
        ):
            raise codec.Unstorable(OUT_OF_TURN)
        hit_s = min(self._each_s(lambda: _finish(maker.cut, entries)) for _ in range(2))
        return _Option(cache, self._title(cache), sum(map(len, entries)) / len(entries), hit_s)

    def _title(self, cache: Cache) -> str:
        for each, count in zip(self._lists, cache.steps or [], strict=False):
            if count < len(each.steps):
                return f"cache up to {checksums.name_of(each.steps[count])}"
        return "cache whole samples"

    def _each_s(self, work: Callable[[], object]) -> float:
        began = time.perf_counter()
        work()
        self._context.beat()
        return (time.perf_counter() - began) / len(self._context.indices)


def _finish(cut: Cut, entries: list[bytes]) -> None:
    with casts.deferring():
        for entry in entries:
            cut.finish(codec.frames_in(entry))


def _matches_plain_samples(
    maker: EntryMaker, plain: Any, indices: list[Any], entries: list[bytes]
) -> bool:
    """Return whether the finished entries equal the plain samples, under the same random state.

    Samples that cannot be encoded pass, and are left to the later check.
    """
    mark = maker.generators.mark()
    finished = [maker.cut.finish(codec.frames_in(each)) for each in entries]
    maker.generators.rewind(mark)
    try:
        return codec.dumps(finished) == codec.dumps(plain(indices))
    except codec.Unstorable:
        return True


def _side_for_crop(given: tuple[Any, ...], result: Any) -> int | None:
    """Return the shortest side that a random crop needs, or None unless its input is far larger."""
    image, crop = (each[0] if type(each) is tuple and each else each for each in (given, result))
    if not (isinstance(image, Image.Image) and isinstance(crop, Image.Image)):
        return None
    side = SIDES_PER_CROP * max(crop.size)
    return side if codec.shrink_factor(image, side) > 1 else None


def epoch_refusal(dataset: Any) -> str | None:
    """Return a refusal if the dataset knows the epoch, since one epoch cannot show what varies."""
    for layer in layers(dataset):
        named = [
            name for name in (*fields(layer), *dir(type(layer))) if KNOWS_THE_EPOCH.match(name)
        ]
        if named:
            return f"{type(layer).__name__} knows the epoch, so no sample may come twice"
    return None
