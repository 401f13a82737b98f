"""Finds frames in a cache directory, or decodes and stores them with their neighbours."""

import copy
import fcntl
import functools
import os
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from contextvars import Context
from itertools import groupby
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np
import torch

from dlprof.fixes import notices
from dlprof.fixes.cache import codec
from dlprof.fixes.cache.checks import SpotChecks
from dlprof.fixes.state import files
from dlprof.fixes.video import ALL, FrameCache, VideoReaders, compression, stretches
from dlprof.fixes.video.forms import MOST_TRIED, Form, Step, as_array, form_after, form_of
from dlprof.fixes.video.videos import Decoder, File, Video
from dlprof.storage.store import BLOCK, CacheDir

# A decoder reads this far ahead of the frame that it gives, and would meet any damage there.
LOOKAHEAD = 18
MOST_FACTS, LOCKS = 512, 4096
FRAME_S = 0.004  # about, to decode
FACTS_SHARE = 0.02  # of the cache's limit, which frames leave free

Given = ParamSpec("Given")
Result = TypeVar("Result")


class Recipe(NamedTuple):
    """Some frames of a video, after some steps."""

    video: Video
    numbers: tuple[int, ...]
    steps: tuple[Step, ...]
    form: Form

    @property
    def treatment(self) -> str:
        return " ".join(f"{step.name}({step.arguments})" for step in self.steps)


def unseen(work: Callable[Given, Result]) -> Callable[Given, Result]:
    """Run `work` as no part of a sample: no fix acts in it, and no guard notes its files."""

    def unnoted(*args: Given.args, **kwargs: Given.kwargs) -> Result:
        with files.unnoted():
            return work(*args, **kwargs)

    return functools.wraps(work)(lambda *args, **kwargs: Context().run(unnoted, *args, **kwargs))


class FrameStore:
    """One worker's use of a cache directory, which also remembers what is known of each video."""

    def __init__(
        self,
        cache_dir: CacheDir,
        cache: FrameCache | None,
        readers: VideoReaders | None,
        serves: bool = True,
    ) -> None:
        self._cache_dir, self._cache, self._readers = cache_dir, cache, readers
        self._serves, self._facts = serves, dict[str, Any]()
        self._checks = SpotChecks(cache_dir, cache.name if cache else VideoReaders.name)
        self._frame_bytes = BLOCK

    def _has_room(self) -> bool:
        """Return whether another frame fits."""
        reserve = int(FACTS_SHARE * self._cache_dir.limit_bytes)
        return bool(self._cache) and self._cache_dir.has_room(self._frame_bytes + reserve)

    def _is_worth_a_look(self) -> bool:
        """Return whether learning about a video would be repaid."""
        return self._cache_dir.has_room(BLOCK) if self._readers else self._has_room()

    def _fact(self, name: str, learn: Callable[[], Any] | None) -> Any:
        """Return what is known under this name. If nothing is, learn it, or return None."""
        if name not in self._facts:
            found = self._recall(name)
            if found is None and learn:
                with self._alone(name):
                    found = self._recall(name) or self._remember(name, learn())
            if found is None:
                return None
            if len(self._facts) >= MOST_FACTS:
                self._facts = dict(list(self._facts.items())[MOST_FACTS // 2 :])
            self._facts[name] = found[0]
            return found[0]
        return self._facts.get(name)

    def _recall(self, name: str) -> Any:
        with suppress(Exception):
            return codec.loads(self._cache_dir.get(name.encode())) if self._serves else None
        return None

    def _remember(self, name: str, value: Any) -> Any:
        self._facts.pop(name, None)
        self._cache_dir.put(name.encode(), codec.dumps([value]))
        return [value]

    @contextmanager
    def _alone(self, name: str) -> Iterator[None]:
        """Wait for any other worker that is at the same work."""
        with ExitStack() as undo:
            with suppress(OSError):
                (folder := self._cache_dir.folder / "locks").mkdir(0o700, exist_ok=True)
                path = folder / str(zlib.crc32(name.encode()) % LOCKS)
                undo.callback(os.close, lock := os.open(path, os.O_RDONLY | os.O_CREAT, 0o600))
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _learning(self, learn: Callable[[], Any]) -> Callable[[], Any]:
        def learn_or_give_up() -> Any:
            try:
                codec.dumps(value := learn())
            except (OSError, MemoryError):  # which may pass, so nothing is remembered
                raise
            except Exception:
                return None
            return value

        return learn_or_give_up

    @unseen
    def open(
        self, decoder: Decoder, given: Any, options: dict[str, Any]
    ) -> tuple[Video, Any] | None:
        """Return a video and its reader's attributes, or None if that reader has to do its work."""

        def fact(name: str, learn: Callable[[], Any]) -> Any:
            return self._fact(name, None) or (
                self._is_worth_a_look() and self._fact(name, self._learning(learn))
            )

        def layout_of() -> stretches.Layout | None:
            with closing(stretches.open_container(file.for_a_reader())) as container:
                return stretches.layout_of(container)

        with suppress(OSError, MemoryError):
            file = given if type(given) is File else File.of(given)
            if not self._checks.has_failed and (layout := fact(f"layout {file.key}", layout_of)):
                video = Video(
                    file, layout, decoder, options, getattr(self._readers, "threads", None)
                )
                found = fact(f"attributes {video.key}", lambda: decoder.attributes(video))
                return (video, {k: copy.copy(v) for k, v in found.items()}) if found else None
        return None

    @unseen
    def recipe(self, video: Video, numbers: Sequence[int]) -> Recipe | None:
        """Return the recipe of some frames, or None unless they are sound and worth serving."""
        layout = video.layout
        if not (len(numbers) and video.file.is_unchanged) or self._checks.has_failed:
            return None
        reached = {*numbers, *(min(each + LOOKAHEAD, layout.length - 1) for each in numbers)}
        with suppress(OSError, MemoryError):
            for stretch in sorted(set(map(layout.stretch_of, reached))):
                name = f"sound {video.file.key} {stretch}"
                if (passes := self._fact(name, None)) is None and self._wants(video, numbers):
                    passes = self._fact(name, functools.partial(is_sound, video, stretch))
                if not passes:
                    return None
            learn = self._learning(functools.partial(_decoded_form, video, numbers[0]))
            form = self._fact(f"form {video.key}", learn)
            return form and Recipe(video, tuple(numbers), (), form)
        return None

    def _wants(self, video: Video, numbers: Sequence[int]) -> bool:
        skips = 0 if self._readers or not self._cache else self._cache.skips
        is_far = not skips or video.layout.distance(np.array(numbers)).max() >= skips
        return bool(is_far) and self._is_worth_a_look()

    @unseen
    def form_after(self, form: Form, step: Step, frames: int) -> tuple[Form, bool] | None:
        count = min(max(2, frames), MOST_TRIED)
        name = f"{form} {step.name}({step.arguments}) {count} {torch.get_num_threads()}"
        found: tuple[Form, bool] | None = self._fact(name, lambda: form_after(form, step, count))
        return found

    @unseen
    def made(self, recipe: Recipe) -> Any:
        """Return a recipe's one frame, without the cache."""
        with self._blaming(recipe.video, recipe.numbers[0]):
            ((_, frame),) = _made(recipe, recipe.numbers)
        return frame

    @unseen
    def fill(self, recipe: Recipe, clip: np.ndarray, is_cached: bool) -> None:
        """Put the recipe's frames into `clip`."""
        places: dict[int, list[np.ndarray]] = defaultdict(list)
        for nth, number in enumerate(recipe.numbers):
            places[number].append(recipe.form.frame_in(clip, nth))
        entries = _Entries(self._cache_dir, recipe, self._cache if is_cached else None)
        missing = [n for n in sorted(places) if not self._serve(entries, n, places[n])]
        for stretch, numbers in groupby(missing, recipe.video.layout.stretch_of):
            wanted = {number: places[number] for number in numbers}
            with ExitStack() as undo:
                if any(map(entries.admits, wanted)) and self._has_room():
                    undo.enter_context(self._alone(f"{entries.name} {stretch}"))
                    wanted = {
                        n: own for n, own in wanted.items() if not self._serve(entries, n, own)
                    }
                if wanted:
                    undo.enter_context(self._blaming(recipe.video, min(wanted)))
                    self._decode(entries, stretch, wanted)

    @unseen
    def keep(self, recipe: Recipe, numbers: range) -> None:
        """Store some frames of one stretch."""
        entries = _Entries(self._cache_dir, recipe, self._cache)
        self._decode(
            entries, recipe.video.layout.stretch_of(numbers[0]), dict.fromkeys(numbers, ())
        )

    def _serve(self, entries: "_Entries", number: int, places: list[np.ndarray]) -> bool:
        if not (self._serves and (data := entries.get(number))):
            return False
        cost_s = FRAME_S * (LOOKAHEAD + entries.recipe.video.layout.distance(number))
        if self._checks.is_time(cost_s):
            began = time.monotonic()
            frame = as_array(self.made(entries.recipe._replace(numbers=(number,))))
            self._checks.judge(entries.encoded(frame) == data, "a frame", time.monotonic() - began)
        if self._checks.has_failed:
            return False
        entries.unpack(data, places)
        notices.ledger.unreported_hits += 1
        return True

    def _decode(self, entries: "_Entries", stretch: int, wanted: dict[int, Any]) -> None:
        numbers, recipe, last = set(wanted), entries.recipe, max(wanted)
        if self._cache and self._cache.keeps == ALL and self._serves and self._has_room():
            others = recipe.video.layout.numbers_in(stretch)
            is_kept = any(map(entries.admits, wanted))
            numbers |= {n for n in others if is_kept and entries.admits(n) and not entries.has(n)}
        for number, value in _made(recipe, sorted(numbers)):
            frame = as_array(value)
            if (frame.shape, frame.dtype.name) != (recipe.form.shape, recipe.form.dtype):
                raise ValueError("a frame differs in its size from the others")
            data = entries.encoded(frame) if entries.admits(number) else None
            if data is not None:
                self._frame_bytes = len(data)
                if self._has_room():
                    entries.put(number, data)
            if data is not None and number in wanted:  # so that a miss is as close as a hit
                entries.unpack(data, wanted[number])
            else:
                for place in wanted.get(number, ()):
                    place[...] = frame
            if number >= last and not self._has_room():
                return

    @contextmanager
    def _blaming(self, video: Video, number: int) -> Iterator[None]:
        """If decoding fails, leave the frame's stretch to the script's own reader from now on."""
        try:
            yield
        except Exception:
            self._remember(f"sound {video.file.key} {video.layout.stretch_of(number)}", False)
            raise


class _Entries:
    """The stored frames of one video after one treatment. Each is just its bytes, or a JPEG."""

    def __init__(self, cache_dir: CacheDir, recipe: Recipe, cache: FrameCache | None) -> None:
        self._cache_dir, self.recipe, self._cache = cache_dir, recipe, cache
        quality, treatment = getattr(cache, "quality", None), recipe.treatment
        self._quality = quality and compression.may_compress(recipe.video, treatment) and quality
        self.name = f"{recipe.video.key} {treatment} {torch.get_num_threads()} {self._quality}"

    def admits(self, number: int) -> bool:
        if self._cache is None:
            return False
        return (
            not self._cache.skips or self.recipe.video.layout.distance(number) >= self._cache.skips
        )

    def _name_of(self, number: int) -> bytes:
        return f"{self.name} {number}".encode()

    def get(self, number: int) -> memoryview | None:
        return self._cache_dir.get(self._name_of(number)) if self._cache else None

    def has(self, number: int) -> bool:
        return self._cache_dir.has(self._name_of(number))

    def put(self, number: int, data: Any) -> None:
        self._cache_dir.put(self._name_of(number), data)

    def encoded(self, frame: np.ndarray) -> Any:
        if self._quality and (data := compression.compress(frame, self._quality)):
            return data
        stored = np.ascontiguousarray(frame.transpose(self.recipe.form.order))
        return stored.reshape(-1).view(np.uint8).data

    def unpack(self, data: Any, places: list[np.ndarray]) -> None:
        for place in places:
            if len(data) == place.nbytes:
                place[...] = self.recipe.form.array(1, data)
            else:
                compression.expand(data, place)


def is_sound(video: Video, stretch: int) -> bool:
    make = functools.partial(stretches.open_container, options=stretches.STRICT)
    with video.borrow(video.file.key, make, stretches.close_container, 1) as container:
        return stretches.is_sound(container, video.layout, stretch)


def _decoded_form(video: Video, number: int) -> Form | None:
    keyframe = int(number - video.layout.distance(number))
    with video.reader() as reader:
        (frame,) = video.decoder.frames(reader, video.layout, [keyframe])
    form = form_of(frame, 0)
    # The axis of a single frame could be anywhere in memory, and a clip has it first.
    return form and form._replace(order=tuple(sorted(form.order, key=bool)))


def _made(recipe: Recipe, numbers: Sequence[int]) -> Iterator[tuple[int, Any]]:
    video = recipe.video
    with video.reader() as reader:
        frames = video.decoder.frames(reader, video.layout, numbers)
        for number, frame in zip(numbers, frames, strict=True):
            yield number, functools.reduce(lambda value, step: step.run(value), recipe.steps, frame)
