"""Makes a sample without its random transforms, and finishes it later.

While a sample is made, those transforms only note what they are given, and return a placeholder.
An entry is these calls, and then the sample with its placeholders. To finish it, the calls are
really made, in their order.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from dlprof.fixes.cache import codec
from dlprof.fixes.state.checksums import StepList, step_lists, step_name
from dlprof.instrument.objects.walk import fields

USED = "the dataset goes on to use what its random transforms return"
USES = (
    *("getattr", "setattr", "bool", "len", "iter", "getitem", "setitem", "contains", "eq", "ne"),
    *("hash", "repr", "str", "format", "array", "reduce_ex", "index", "float", "neg", "abs"),
    *("lt", "le", "gt", "ge", "invert"),
    *(
        side + operator
        for side in ("", "r")
        for operator in ("add", "sub", "mul", "truediv", "floordiv", "pow", "matmul", "and", "or")
    ),
)


class Abandoned(BaseException):
    """Aborts an entry. As a BaseException, the dataset's `except Exception` cannot catch it."""


@dataclass
class Draft:
    """A cache entry that is being made."""

    shortest_side: int | None
    parts: list[Any] = field(default_factory=list)  # of the frames so far
    calls: int = 0
    obstacle: str | None = None  # kept here, since the dataset may catch an exception

    def finished(self, sample: Any) -> bytearray:
        if self.obstacle:
            raise codec.Unstorable(self.obstacle)
        try:
            return bytearray().join([*self.parts, *codec.encode(sample).parts()])
        except codec.Unstorable as error:
            raise codec.Unstorable(f"a sample holds {error}") from None


drafting: ContextVar[Draft] = ContextVar("drafting")


class _Placeholder(codec.Placeholder):
    __slots__ = ()

    def _use(self, *_: Any) -> Any:
        drafting.get().obstacle = USED
        raise Abandoned

    __class__ = property(_use)


for _name in USES:
    setattr(_Placeholder, f"__{_name}__", _Placeholder._use)


def _placeholder(call: int, part: int | None) -> _Placeholder:
    placeholder = _Placeholder()
    object.__setattr__(placeholder, "dlprof_place", (call, part))
    return placeholder


@dataclass(frozen=True)
class _DeferredStep:
    step: tuple[int, int]  # its list, and its place in that
    dlprof_stands_for: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (draft := drafting.get()).obstacle:  # a bare `except` is trying again
            return self.dlprof_stands_for(*args, **kwargs)
        try:
            frame = codec.encode((self.step, (args, kwargs)), draft.shortest_side)
        except codec.Unstorable as error:
            draft.obstacle = f"a transform is given {error}"
            raise Abandoned from None
        is_an_image = len(args) == 1 and issubclass(type(args[0]), Image.Image)  # which was copied
        draft.parts += frame.parts() if is_an_image else [b"".join(frame.parts())]
        call, draft.calls = draft.calls, draft.calls + 1
        if len(args) > 1:  # as an image and its target, which come back as two
            return tuple(_placeholder(call, part) for part in range(len(args)))
        return _placeholder(call, None)


def steps_after_cut(dataset: Any, kept: Sequence[int]) -> set[str]:
    """Return the names of the transforms that come after the cut, and so run every time."""
    return {
        step_name(nth_list, nth, each.steps[nth])
        for nth_list, (each, count) in enumerate(zip(step_lists(dataset), kept, strict=False))
        for nth in range(count, len(each.steps))
    }


@contextmanager
def replaced_steps(
    lists: list[StepList], replace: Callable[[int, int, Any], Any]
) -> Iterator[None]:
    """Swap each transform for `replace`'s result within the block. Use only on a worker's copy."""
    own = [fields(each.holder)[each.attribute] for each in lists]
    for nth_list, each in enumerate(lists):
        steps = [replace(nth_list, nth, step) for nth, step in enumerate(each.steps)]
        fields(each.holder)[each.attribute] = steps
    try:
        yield
    finally:
        for each, steps in zip(lists, own, strict=True):
            fields(each.holder)[each.attribute] = steps


class Cut:
    """Splits a dataset's transforms into those that are cached and those that run every time."""

    def __init__(self, dataset: Any, kept: Sequence[int]) -> None:
        """Cut each list of transforms after as many steps as `kept` gives for it."""
        self._lists, self._kept = step_lists(dataset)[: len(kept)], kept

    def made(self) -> AbstractContextManager[None]:
        def replace(nth_list: int, nth: int, step: Any) -> Any:
            return step if nth < self._kept[nth_list] else _DeferredStep((nth_list, nth), step)

        return replaced_steps(self._lists, replace)

    def finish(self, entry: list[codec.Frame]) -> Any:
        results: list[Any] = []

        def later(place: tuple[int, int | None]) -> Any:
            call, part = place
            return results[call] if part is None else results[call][part]

        for frame in entry[:-1]:
            step, (args, kwargs) = frame.decode(later)
            results.append(result := self._lists[step[0]].steps[step[1]](*args, **kwargs))
            if len(args) > 1 and not (type(result) is tuple and len(result) == len(args)):
                raise codec.Unstorable("a transform returns another number of values than it takes")
        return entry[-1].decode(later)
