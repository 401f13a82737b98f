"""Finds by experiment which steps on a video's frames are fixed, and which frames to keep.

It runs in a throwaway worker.
"""

import os
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from dlprof import units
from dlprof.fixes.base import Candidate, FixContext, SpoiledBatch
from dlprof.fixes.cache.choosing import epoch_refusal
from dlprof.fixes.calls import THEN, hooking
from dlprof.fixes.video import (
    ALL,
    USED,
    CompressedFrames,
    FrameCache,
    VideoReaders,
    compression,
    running,
)
from dlprof.fixes.video.clips import Clip, Lender
from dlprof.fixes.video.forms import FRAME, Form, Step, as_array
from dlprof.fixes.video.frames import FACTS_SHARE, FrameStore, Recipe, is_sound
from dlprof.fixes.video.videos import Video
from dlprof.instrument.objects.generators import generators_of, reseed
from dlprof.storage.store import BLOCK, CacheDir, limit_bytes

LIBRARIES = ("decord:VideoReader", "torchcodec.decoders:VideoDecoder", "av:open")
TIMED_FRAMES, MOST_FILES = 12, 200_000
QUALITIES = (95, 90, 85, 80, 75)
MOSTLY_USED = 0.25  # with this share of a video's frames in use, the others are kept as well
FOR_READERS = """\
@functools.lru_cache(8)  # call it in __getitem__ only: a reader must not cross a fork
def reader_of(path):
    return open_as_before(path{threads})

frames = decode(reader_of(path), wanted)  # ask for the frames that you keep, and no others"""
FOR_FRAMES = """\
def frames_of(path):  # delete the folder when the data or the code changes
    file = Path("cache", hashlib.sha1(path.encode()).hexdigest() + ".npy")
    if not file.exists():
        file.parent.mkdir(exist_ok=True)
        frames = {decoded}
        np.save(draft := f"{{file}}.{{os.getpid()}}.npy", [resize(frame) for frame in frames])
        os.replace(draft, file)
    return np.load(file, mmap_mode="r")

clip = frames_of(path)[wanted]"""
FOR_JPEGS = """\
for number, frame in enumerate({decoded}):  # once, ahead of training
    image = Image.fromarray(np.asarray(resize(frame)))
    image.save(f"{{path}}.{{number}}.jpg", quality={quality})"""


class _Use(NamedTuple):
    """Some frames that the dataset has used, with each form that they took on their way."""

    recipe: Recipe
    names: list[str]
    forms: list[Form]

    def start(self, count: int) -> tuple[Any, ...]:
        """Name the first `count` steps."""
        return self.names[0], *(step[:2] for step in self.recipe.steps[:count])


class _Observer(Lender):
    """Lets every step wait, and notes what the dataset uses in the end."""

    def __init__(self, store: FrameStore) -> None:
        super().__init__(FrameCache.name, [], store)
        self.uses: list[_Use] = []

    def wants(self, chain: str) -> bool:
        return True

    def is_followed(self, chain: str) -> bool:
        return True

    def note_use(self, clip: Clip) -> None:
        recipe = clip.recipe
        first = self.store.recipe(recipe.video, recipe.numbers)
        forms = [first.form] if first else []
        for step in recipe.steps if first else ():
            forms.append((self.store.form_after(forms[-1], step, 2) or (recipe.form,))[0])
        if forms:
            self.uses.append(_Use(recipe, clip.chain.split(THEN), forms))


class _Probe(Lender):
    """Serves nothing, and notes whether the dataset opens a video."""

    has_seen_video = False

    def wants(self, chain: str) -> bool:
        self.has_seen_video = True
        return False

    def clip(self, video: Video, numbers: Any) -> None:
        self.has_seen_video = True


class _Costs(NamedTuple):
    """The seconds that a frame takes."""

    decode_s: float
    keep_s: float  # to decode, convert, treat and store it


def candidates(context: FixContext) -> list[Candidate]:
    if not any(map(hooking.find, LIBRARIES)):
        return []
    with tempfile.TemporaryDirectory() as folder:
        return list(_Experiment(context, Path(folder)).candidates())


class _Experiment:
    def __init__(self, context: FixContext, folder: Path) -> None:
        (folder := folder / "samples" / ("0" * 32)).mkdir(parents=True)
        self._context, self._cache_dir = context, CacheDir(folder, 1 << 62)
        self._store = FrameStore(self._cache_dir, None, VideoReaders([]))
        self._indices = context.unread()
        if context.length and all(type(each) is int for each in self._indices):
            spread = np.linspace(0, context.length - 1, len(self._indices) + 2)
            self._indices = spread[1:-1].astype(int).tolist()  # neighbours may share their video

    def _read(self, lender: Lender, indices: list[Any], seed: int) -> None:
        reseed(seed, generators_of([self._context.dataset]))
        try:
            with lender.lending():
                samples = self._context.read_at(indices)
            with lender.lending():
                _batch = self._context.collate_if_it_can(samples)  # is held, as if to be sent
        finally:
            self._context.beat()

    def _observed(self, seed: int) -> list[list[_Use]]:
        """Return what each of a few samples uses."""
        found = []
        for nth, indices in enumerate([[each] for each in self._indices]):
            found.append((observer := _Observer(self._store)).uses)
            with suppress(Exception):  # native code has been given blank frames
                self._read(
                    observer, indices if indices != [None] else self._indices, 8 * seed + nth
                )
            if indices == [None] or not observer.uses:
                break
        return found

    def candidates(self) -> Iterator[Candidate]:
        probe = _Probe("", [], self._store)
        self._read(probe, self._indices[:1], 0)
        if not probe.has_seen_video:
            return
        running.install_hooks(None)
        reads = self._observed(0), self._observed(1)
        if not (recipes := self._viable(self._ends(*reads))):
            return
        chains = sorted({_chain_of(each) for each in recipes})
        yield from self._readers(chains, recipes[0].video)
        if self._context.profile["epochs"] > 1:
            numbers = [[[use.recipe.numbers for use in own] for own in read] for read in reads]
            is_random = numbers[0] != numbers[1] or bool(epoch_refusal(self._context.dataset))
            yield from self._caches(chains, recipes, is_random)

    def _ends(self, first: list[list[_Use]], second: list[list[_Use]]) -> list[list[Recipe]]:
        """Return, for each use, the recipes that it could end in. The last is the smallest."""
        random: set[tuple[Any, ...]] = set()
        for pair in zip(first, second, strict=False):
            one, other = ({u.start(n) for u in own for n in range(len(u.forms))} for own in pair)
            random |= {_names_in(each) for each in one ^ other}
        ends = []
        for use in (use for own in first for use in own):
            options = []
            for count, form in enumerate(use.forms):
                if _names_in(use.start(count)) in random:
                    break
                if form.kind != FRAME:
                    options.append(use.recipe._replace(steps=use.recipe.steps[:count], form=form))
            sizes = [each.form.frame_bytes for each in options]
            ends.append(options[: len(sizes) - sizes[::-1].index(min(sizes))] if sizes else [])
        return ends

    def _viable(self, ends: list[list[Recipe]]) -> list[Recipe]:
        """Return the last recipes that the dataset can be served with."""
        while ends := [each for each in ends if each]:
            recipes = [each[-1] for each in ends]
            with suppress(SpoiledBatch):
                chains = list({_chain_of(each) for each in recipes})
                self._read(Lender("", chains, self._store), self._indices[:1], 0)
                return recipes
            ends = [each[:-1] for each in ends]
        return []

    def _readers(self, chains: list[str], video: Video) -> Iterator[Candidate]:
        title = "keep video readers open, and convert only the frames in use"
        yield Candidate(VideoReaders(chains), title, "decoding", FOR_READERS.format(threads=""))
        if video.own_threads != 1:
            by_hand = FOR_READERS.format(threads=", threads=1")
            yield Candidate(VideoReaders(chains, 1), f"{title}, on 1 thread", "decoding", by_hand)

    def _caches(
        self, chains: list[str], uses: list[Recipe], is_random: bool
    ) -> Iterator[Candidate]:
        """Yield the exact cache and, if that does not fit, one of JPEGs."""
        samples, recipe = len(self._indices), max(uses, key=lambda each: each.form.frame_bytes)
        videos = {each.video.file.key: each.video for each in uses}
        used = len({(e.video.file.key, n) for e in uses for n in e.numbers}) / samples
        lengths = [each.layout.length for each in videos.values()]
        # All of these are for each sample.
        frames = fmean(lengths) * self._videos_for_each(list(videos.values()))
        keeps = ALL if is_random or used > MOSTLY_USED * frames else USED
        kept, costs = frames if keeps == ALL else used, self._costs(recipe)
        distances = np.concatenate(
            [e.layout.distance(np.arange(e.layout.length)) for e in videos.values()]
        )
        passed = 0 if keeps == ALL else min(frames, len(uses) / samples * distances.mean() + used)
        room = (1 - FACTS_SHARE) * limit_bytes() / (self._context.length or 1)

        def candidate(fix: FrameCache, title: str, by_hand: str, frame_bytes: float) -> Candidate:
            count = kept * float((distances >= fix.skips).mean())
            sample_bytes = round(count * (frame_bytes + BLOCK / 2))
            share = min(1.0, room / max(1, sample_bytes))
            decoded = passed if keeps == USED else frames - count
            fill_s = (frames + decoded) * costs.decode_s + count * costs.keep_s
            size_bytes = self._context.length and sample_bytes * self._context.length
            return Candidate(
                *(fix, title, "decoding", by_hand, None, None, size_bytes, sample_bytes, share),
                fill_s=share * fill_s * self._context.batch_size,
            )

        frame_bytes = fmean(each.form.frame_bytes for each in uses)
        decoded, what = recipe.video.decoder.by_hand, _described(recipe.steps)
        by_hand = FOR_FRAMES.format(decoded=decoded)
        yield (exact := candidate(FrameCache(chains, keeps), f"cache {what}", by_hand, frame_bytes))
        if exact.share == 1:
            return
        skips = int(np.quantile(distances, 1 - exact.share, method="higher")) + 1
        span = max(max(each.numbers) - min(each.numbers) + 1 for each in uses)
        if (
            keeps == ALL and 2 < skips <= distances.max() + 1 - 2 * span
        ):  # clips must fit in the ends
            title = f"cache {what}, from {units.count(skips, 'frame')} after a keyframe"
            yield candidate(FrameCache(chains, keeps, skips), title, by_hand, frame_bytes)
        for quality, size in self._jpeg_sizes(uses):
            by_hand = FOR_JPEGS.format(decoded=decoded, quality=quality)
            fix = CompressedFrames(chains, keeps, quality=quality)
            small = candidate(fix, f"cache {what} as JPEGs of quality {quality}", by_hand, size)
            if size < frame_bytes and (small.share == 1 or quality == QUALITIES[-1]):
                yield small
                return

    def _videos_for_each(self, videos: list[Video]) -> float:
        """Estimate the dataset's videos for each of its samples, from the files beside these."""
        own = max(1.0, len(videos) / len(self._indices))
        paths = [os.path.abspath(each.file.path) for each in videos if each.file.path]
        if not (paths and self._context.length):
            return own
        folder = os.path.commonpath(map(os.path.dirname, paths))
        names = (name for _, _, names in os.walk(folder, followlinks=True) for name in names)
        counts = Counter(os.path.splitext(each)[1] for each in islice(names, MOST_FILES))
        alike = sum(counts[suffix] for suffix in {os.path.splitext(each)[1] for each in paths})
        return own if counts.total() == MOST_FILES else min(own, alike / self._context.length)

    def _costs(self, recipe: Recipe) -> _Costs:
        video = recipe.video
        stretch = video.layout.stretch_of(recipe.numbers[0])
        numbers = video.layout.numbers_in(stretch)
        store = FrameStore(self._cache_dir, FrameCache([], USED), None, serves=False)
        began = time.process_time()
        is_sound(video, stretch)
        checked, few = time.process_time(), numbers[:TIMED_FRAMES]
        store.keep(recipe, few)
        self._context.beat()
        return _Costs((checked - began) / len(numbers), (time.process_time() - checked) / len(few))

    def _jpeg_sizes(self, uses: list[Recipe]) -> Iterator[tuple[int, float]]:
        few = [each._replace(numbers=each.numbers[:1]) for each in uses[:: 1 + len(uses) // 4]]
        frames = [(each, as_array(self._store.made(each))) for each in few]

        def size_of(recipe: Recipe, frame: np.ndarray, quality: int) -> int:
            may_compress = compression.may_compress(recipe.video, recipe.treatment)
            return (
                len((may_compress and compression.compress(frame, quality)) or ()) or frame.nbytes
            )

        return ((q, fmean(size_of(*each, q) for each in frames)) for q in QUALITIES)


def _chain_of(recipe: Recipe) -> str:
    return THEN.join([recipe.video.decoder.name, *(step.name for step in recipe.steps)])


def _names_in(start: tuple[Any, ...]) -> tuple[str, ...]:
    return start[0], *(name for name, _ in start[1:])


def _described(steps: tuple[Step, ...]) -> str:
    names = {step.name for step in steps}
    if names & {"interpolate", "resize", "reformat"}:
        return "resized frames"
    return "cropped frames" if "crop" in names else "decoded frames"
