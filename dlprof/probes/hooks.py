"""Puts hooks in a library's classes."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from dlprof.probes.guard import hides_frames, safely

Call = Callable[..., Any]
Wrap = Callable[[Any], Any]

for_good = ExitStack()  # it is never undone


def hook(owner: Any, name: str, wrap: Wrap, undo: ExitStack) -> None:
    """Put `wrap(function)` in a function's place, unless such a hook is there already."""
    function = getattr(owner, name)
    if wrap not in (there := getattr(function, "dlprof_hooks", ())):
        hooked: Any = functools.wraps(function)(wrap(function))
        hooked.dlprof_hooks = (*there, wrap)
        undo.callback(setattr, owner, name, function)
        setattr(owner, name, hooked)


def around(subscriber: Call) -> Wrap:
    """Turn `subscriber(proceed, *arguments)` into what `hook` takes."""
    return lambda proceed: hides_frames(functools.partial(subscriber, proceed))


def definer(kind: type, name: str) -> type | None:
    """The class from which this one has an attribute."""
    return next((base for base in kind.__mro__ if name in vars(base)), None)


def on_every_subclass(base: Any, action: Callable[[type], object]) -> None:
    """For good: the class itself, its subclasses, and those that are yet to be defined."""
    own = vars(base).get("__init_subclass__")

    def on_subclass(kind: Any, **options: Any) -> None:
        (own.__get__(None, kind) if own else super(base, kind).__init_subclass__)(**options)
        safely(action, kind)

    base.__init_subclass__ = classmethod(on_subclass)
    for kind in family(base):
        action(kind)


def family(base: type) -> Iterator[type]:
    kinds = [base]
    while kinds:
        yield (kind := kinds.pop())
        kinds += type.__subclasses__(kind)


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
