"""Stands in for frames that have not been decoded, for as long as fixed steps are taken on them.

The dataset gets an array or a tensor whose memory is blank, and is filled before any other use.
If native code reads it first, the kernel shows that, and the batch is made again without the fix.
So it is if a view of some frames has been made real, and they are then used through another.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from dlprof.errors import first_line
from dlprof.fixes.base import SpoiledBatch
from dlprof.fixes.calls import THEN
from dlprof.fixes.images.lazy import LazyImage
from dlprof.fixes.state import files
from dlprof.fixes.video.forms import FRAME, Step
from dlprof.fixes.video.frames import FrameStore, Recipe
from dlprof.fixes.video.videos import Video
from dlprof.system.mappings import MOST_MAPPINGS, PrivateMapping

MOST_LENT = 2048
READ_BLANK = "native code read some frames before they were decoded"
SHARED = "the dataset used the same frames through two views"

# By kind, what makes a clip's stand-in. `steps.py` and `pyav.py` fill it.
STAND_INS: dict[str, Callable[["Clip"], Any]] = {}
active: "ContextVar[Lender | None]" = ContextVar("frames", default=None)


class _Memory:
    """Lives as long as any array on a clip's memory does, even one that was made unseen."""

    def __init__(self, mapping: PrivateMapping) -> None:
        self.mapping, self.__array_interface__ = mapping, mapping.__array_interface__


class Clip:
    """Frames that the dataset has asked for, or made from those."""

    def __init__(
        self,
        lender: "Lender",
        chain: str,
        recipe: Recipe,
        shares: tuple[set[int], Sequence[int]] | None = None,
    ) -> None:
        """A view `shares` the set of its base's frames that are real, and has places among them."""
        self.lender, self.chain, self.recipe = lender, chain, recipe
        self._taken, self._places = shares or (set(), range(len(recipe.numbers)))
        self.is_filled = False
        self._mapping: PrivateMapping | None = None
        self._holder: Callable[[], Any] = lambda: None

    def value(self) -> Any:
        """Return a stand-in if more steps are to follow, and else the frames."""
        if self.recipe.form.kind == FRAME or self.lender.may_lend(self.chain):
            return STAND_INS[self.recipe.form.kind](self)
        return self.real()

    def real(self) -> Any:
        form = self.recipe.form
        if form.kind == FRAME:
            with self._using():
                return self.lender.store.made(self.recipe)
        self._fill(array := form.array(len(self.recipe.numbers)))
        return form.value(array)

    def blank(self) -> Any:
        """Return an array of the right form, which `fill` will give its pixels."""
        form, count = self.recipe.form, len(self.recipe.numbers)
        self._mapping = PrivateMapping(None, form.frame_bytes * count)
        return form.array(count, np.asarray(self.lend(_Memory(self._mapping))))

    def lend(self, holder: Any) -> Any:
        """Have the frames decoded when the batch ends, if `holder` is still alive then."""
        self._holder = weakref.ref(holder)
        self.lender.lent.append(self)
        return holder

    def fill(self) -> None:
        if self._mapping and not self.is_filled:
            self._notice_a_read()
            self._fill(self.recipe.form.array(len(self.recipe.numbers), self._mapping.as_array()))
            self._mapping = None

    def _fill(self, array: Any) -> None:
        with self._using():
            self.lender.store.fill(self.recipe, array, self.chain in self.lender.ends)

    @contextmanager
    def _using(self) -> Iterator[None]:
        self._take()
        self.is_filled = True
        self.lender.note_use(self)
        try:
            yield
        except Exception as error:
            reason = f"a video that seemed sound failed to decode ({first_line(error)})"
            raise self.lender.spoil(reason) from error

    def _take(self) -> None:
        """Note that these frames may now be written to, which other views would not show."""
        self._require_untaken(self._places)
        self._taken.update(self._places)

    def _require_untaken(self, places: Sequence[int]) -> None:
        if not self._taken.isdisjoint(places):
            self.lender.spoil(SHARED)

    def _notice_a_read(self) -> None:
        if self._mapping and self._mapping.was_touched():
            self.lender.note_use(self)
            self.lender.spoil(READ_BLANK)

    @property
    def is_held(self) -> bool:
        return self._holder() is not None

    def end(self) -> None:
        if isinstance(holder := self._holder(), LazyImage):
            holder.decode()
        elif self.is_held:
            self.fill()
        else:
            self._notice_a_read()
        self._mapping = None
        if self.is_filled:  # the dataset may keep its frames, which must not keep their file open
            del self.recipe

    def after(
        self, step: Step, picks: Sequence[int] | None = None, others: Sequence["Clip"] = ()
    ) -> "Clip | None":
        """Return the clip that a step makes, or None if that step cannot wait.

        It may pick some of this clip's frames by their places, or stack `others` onto this one.
        """
        lender, chain = self.lender, f"{self.chain}{THEN}{step.name}"
        if self.is_filled or active.get() is not lender or not lender.wants(chain):
            return None
        recipe = self.recipe
        if not (found := lender.store.form_after(recipe.form, step, len(recipe.numbers))):
            return None
        picks = range(len(recipe.numbers)) if picks is None else picks
        self._require_untaken(places := [self._places[each] for each in picks])
        numbers = [recipe.numbers[each] for each in picks]
        for other in others:
            other._require_untaken(other._places)
            numbers += other.recipe.numbers
        recipe = Recipe(recipe.video, tuple(numbers), (*recipe.steps, step), found[0])
        return Clip(lender, chain, recipe, (self._taken, places) if found[1] else None)

    def change(self, step: Step) -> bool:
        """Take a step in place, if it can wait."""
        if changed := self.after(step):
            self._take()
            self.chain, self.recipe, self._taken = changed.chain, changed.recipe, set()
            if not self.lender.may_lend(self.chain):
                self.fill()
        return bool(changed)

    def is_like(self, other: "Clip") -> bool:
        ours, theirs = ((e.chain, e.recipe.video.key, e.recipe.treatment) for e in (self, other))
        return ours == theirs and not other.is_filled


class Lender:
    """Gives one worker's dataset its frames, and knows which steps on them may wait."""

    def __init__(self, name: str, chains: Sequence[str], store: FrameStore) -> None:
        self._name, self.store, self.ends = name, store, set(chains)
        parts = [each.split(THEN) for each in chains]
        self._followed = {THEN.join(own[:count]) for own in parts for count in range(len(own))}
        self.lent: list[Clip] = []
        self.undo: list[Callable[[], object]] = []  # when the batch ends
        self._spoiled: SpoiledBatch | None = None

    def wants(self, chain: str) -> bool:
        return chain in self.ends or chain in self._followed

    def is_followed(self, chain: str) -> bool:
        return chain in self._followed

    def may_lend(self, chain: str) -> bool:
        if len(self.lent) >= MOST_LENT:
            self._end_the_dropped()
        has_room = len(self.lent) < MOST_LENT and len(PrivateMapping.alive) < MOST_MAPPINGS // 2
        return self.is_followed(chain) and active.get() is self and has_room

    def _end_the_dropped(self) -> None:
        lent, self.lent = self.lent, []
        for clip in lent:
            if clip.is_held:
                self.lent.append(clip)
            else:
                clip.end()

    def note_use(self, clip: Clip) -> None:
        """The survey listens here."""

    def clip(self, video: Video, numbers: Sequence[int]) -> Clip | None:
        """Return these frames, or None if the script's own reader has to decode them."""
        if video.file.path and (sources := files.current_sources()):  # for caches and guards
            files.note(video.file.path, sources)
        self._end_the_dropped()
        recipe = self.store.recipe(video, numbers)
        return recipe and Clip(self, video.decoder.name, recipe)

    def spoil(self, reason: str) -> SpoiledBatch:
        self._spoiled = self._spoiled or SpoiledBatch(f"{self._name}: {reason}")
        return self._spoiled

    @contextmanager
    def lending(self) -> Iterator[None]:
        """Serve frames within the block. Raise `SpoiledBatch` if any may have been wrong."""
        token = active.set(self)
        try:
            yield
        finally:
            active.reset(token)
            self._settle()

    def _settle(self) -> None:
        try:
            while self.undo:
                self.undo.pop()()
            while self.lent:
                self.lent.pop().end()
        finally:
            spoiled, self._spoiled = self._spoiled, None
        if spoiled:
            raise spoiled
