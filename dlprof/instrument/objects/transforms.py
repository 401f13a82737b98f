"""Finds the transforms that a dataset applies, and recognises each one when it is called."""

import functools
import inspect
import types
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from types import CodeType, FrameType
from typing import Any

from dlprof.instrument.core.source import RESUMABLE
from dlprof.instrument.objects.datasets import layers
from dlprof.instrument.objects.walk import fields, is_a, is_step, reachable, step_list

# This many transforms are searched for inner ones before timing, and the rest when they are called.
SEARCHED_AT_ONCE = 64
# A stream's later stages need what these functions give, so they cannot be bypassed.
STREAM_ATTRIBUTES = ("function", "args")
NUMPYS_DISPATCHER = "_ArrayFunctionDispatcher"  # around np.sort and the like


@dataclass(eq=False)
class TransformStep:
    """A transform, and one place where it is stored."""

    name: str
    transform: Any
    holder: Any
    attribute: str
    key: int | str | None  # its place in that attribute, unless it is all of it

    @functools.cached_property
    def holds_others(self) -> bool:
        return next(find_steps([self.transform]), None) is not None


@dataclass
class EntryPoint:
    """A code object in which calls of some transforms begin."""

    code: CodeType
    methods: dict[int, list[TransformStep]] = field(
        default_factory=dict
    )  # by the id of their `self`
    functions: list[TransformStep] = field(default_factory=list)


class TransformIndex:
    """An index of the transforms reachable from a dataset and other roots. It changes none."""

    def __init__(self, roots: list[Any]) -> None:
        self.entries: dict[int, EntryPoint] = {}  # by the id of the code
        self.natives: dict[int, list[TransformStep]] = {}  # by their id; a call of one has no frame
        self.callers: dict[int, CodeType] = {}  # the methods of whatever holds a native one
        self.attributes: set[str] = set()  # under which transforms are kept
        self.ways_in = {  # the methods by which a dataset passes an index to an inner one
            id(method.__code__)
            for layer in islice(layers(roots[0]), SEARCHED_AT_ONCE)
            for name in ("__getitem__", "__getitems__")
            if type(method := getattr(type(layer), name, None)) is types.FunctionType
        }
        self._turns: dict[int, int] = {}
        for nth, step in enumerate(find_steps(roots)):
            self._add(step)
            if nth < SEARCHED_AT_ONCE:
                _ = step.holds_others

    def __bool__(self) -> bool:
        return bool(self.entries or self.natives)

    def begun_by(self, entry: EntryPoint, frame: FrameType) -> TransformStep | None:
        """Return the transform whose call this new frame begins, or None."""
        if entry.methods and (steps := entry.methods.get(id(_first_argument(frame)))):
            return self.in_turn(steps)
        steps = entry.functions
        if len(steps) > 1:  # closures and partials of one function share their code
            steps = [step for step in steps if _fits(step.transform, frame)] or steps
        return self.in_turn(steps) if steps else None

    def in_turn(self, places: list[TransformStep]) -> TransformStep:
        """Return the next of a transform's places, so that one listed twice is two stages."""
        first = places[0]
        if len(places) == 1:
            return first
        places = [step for step in places if step.holder is first.holder]
        turn = self._turns[id(first)] = self._turns.get(id(first), -1) + 1
        return places[turn % len(places)]

    def _add(self, step: TransformStep) -> None:
        self.attributes.add(step.attribute)
        function, owner = _function_and_owner(step.transform)
        if function is None:
            self.natives.setdefault(id(step.transform), []).append(step)
            self.callers |= {id(code): code for code in _code_of_methods(type(step.holder))}
            return
        if function.__code__.co_flags & RESUMABLE:  # its work is done later, by whoever iterates
            return
        entry = self.entries.setdefault(id(function.__code__), EntryPoint(function.__code__))
        places = entry.functions if owner is None else entry.methods.setdefault(id(owner), [])
        places.append(step)


def find_steps(roots: list[Any]) -> Iterator[TransformStep]:
    for holder, is_transform in reachable(roots):
        attributes = fields(holder)
        if name := step_list(holder):
            yield from _named(holder, [(name, *each) for each in enumerate(attributes[name])])
        elif is_a(holder, "Sequential") and is_transform:
            members = attributes.get("_modules", {}).items()  # only torch's has them
            yield from _named(holder, [("_modules", key, member) for key, member in members])
        elif is_a(holder, "FilterFunction"):  # a stage of WebDataset's
            given = [("args", *each) for each in enumerate(attributes.get("args", ()))]
            yield from _named(holder, [each for each in given if is_step(each[2])])
        if not callable(holder):
            lone = [n for n, value in attributes.items() if _is_lone_transform(holder, n, value)]
            yield from _named(holder, [(name, None, attributes[name]) for name in lone])


def _named(holder: Any, places: list[tuple[str, Any, Any]]) -> Iterator[TransformStep]:
    times_named: Counter[str] = Counter()
    for attribute, key, transform in places:
        name = _name_of(transform)
        times_named[name] += 1
        if not hasattr(type(transform), "__getitem__") and type(transform) is not _Bypassed:
            nth = times_named[name]
            yield TransformStep(
                name if nth == 1 else f"{name} #{nth}", transform, holder, attribute, key
            )


def _is_lone_transform(holder: Any, name: str, value: Any) -> bool:
    is_named = name in ("transform", "target_transform", "mapper")
    is_named |= name == "function" and is_a(holder, "MappedExamplesIterable")  # Hugging Face's map
    return is_named and is_step(value) and not step_list(value)


def _name_of(transform: Any) -> str:
    kind = type(transform)
    if issubclass(kind, functools.partial):
        return _name_of(transform.func)
    is_function = kind in (types.FunctionType, types.MethodType, types.BuiltinFunctionType)
    if is_function or kind.__name__ in (NUMPYS_DISPATCHER, "ufunc"):
        return str(transform.__name__)
    own = fields(transform)
    if kind.__name__ == "Lambda" and getattr(own.get("lambd"), "__name__", "").isidentifier():
        return _name_of(own["lambd"])
    name = own.get("name")  # one class may stand for many transforms, as timm's AugmentOp does
    return name if type(name) is str and name.isidentifier() else kind.__name__


def _function_and_owner(transform: Any) -> tuple[types.FunctionType | None, Any]:
    """Return the Python function that a call of `transform` enters first, and its `self`."""
    kind = type(transform)
    if kind is types.FunctionType:
        return transform, None
    if kind is functools.partial:
        return _function_and_owner(transform.func)
    if kind.__name__ == NUMPYS_DISPATCHER:
        return _function_and_owner(transform.__wrapped__)
    if kind is types.MethodType:
        return _function_and_owner(transform.__func__)[0], transform.__self__
    call = inspect.getattr_static(kind, "__call__", None)
    if type(call) is staticmethod:
        return _function_and_owner(call.__func__)
    return (call, transform) if type(call) is types.FunctionType else (None, None)


def _first_argument(frame: FrameType) -> Any:
    code = frame.f_code
    first = frame.f_locals.get(code.co_varnames[0]) if code.co_varnames else None
    is_packed = not code.co_argcount and type(first) is tuple and first  # a decorator's *args
    return first[0] if is_packed else first  # type: ignore[index]


def _fits(transform: Any, frame: FrameType) -> bool:
    """Return whether the frame has the values that a closure or a partial was made with."""
    code, given = frame.f_code, {}
    if type(transform) is functools.partial:
        given = dict(zip(code.co_varnames[: code.co_argcount], transform.args, strict=False))
        given |= transform.keywords
        transform = transform.func
    for name, cell in zip(
        code.co_freevars, getattr(transform, "__closure__", None) or (), strict=False
    ):
        with suppress(ValueError):  # an empty cell
            given[name] = cell.cell_contents
    found = frame.f_locals
    return all(found.get(name, value) is value for name, value in given.items())


def _code_of_methods(kind: type) -> Iterator[CodeType]:
    """Yield the code of a class's methods, and of the comprehensions and functions inside them."""
    members = [member for base in kind.__mro__ for member in vars(base).values()]
    codes = [inspect.unwrap(each).__code__ for each in members if type(each) is types.FunctionType]
    while codes:
        yield (code := codes.pop())
        codes += [constant for constant in code.co_consts if type(constant) is CodeType]


class _Bypassed:
    """Returns what it is given, and has the attributes of the transform that it replaces."""

    def __init__(self, transform: Any) -> None:
        self._lookup = functools.partial(getattr, transform)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return args[0] if len(args) == 1 else args or kwargs

    def __getattr__(self, name: str) -> Any:
        return object.__getattribute__(self, "_lookup")(name)


def bypass_transforms(dataset: Any) -> bool:
    """Disable the transforms of a trial's own dataset for good. Return whether it had any."""
    steps = [step for step in find_steps([dataset]) if step.attribute not in STREAM_ATTRIBUTES]
    for step in steps:
        attributes = fields(step.holder)
        if step.key is None:
            attributes[step.attribute] = _Bypassed(step.transform)
        else:
            if type(attributes[step.attribute]) is tuple:
                attributes[step.attribute] = list(attributes[step.attribute])
            attributes[step.attribute][step.key] = _Bypassed(step.transform)
    return bool(steps)
