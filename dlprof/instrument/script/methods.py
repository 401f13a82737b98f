"""Hooks the methods of a loader's class, which may be a library's or the user's own."""

from collections.abc import Callable
from types import FunctionType

from dlprof.instrument.core.hooks import (
    Wrap,
    class_and_subclasses,
    defining_class,
    for_good,
    hook,
    intercept,
    is_intercepted,
    on_every_subclass,
)
from dlprof.system.code_owners import is_installed


def plain_method(kind: type, name: str) -> FunctionType | None:
    """Return the class's method `name`, or None if it is missing, static or native."""
    owner = defining_class(kind, name)
    method = vars(owner)[name] if owner else None
    return method if type(method) is FunctionType else None


def hook_method(kind: type, name: str, wrap: Wrap) -> None:
    """Wrap a method for good. cloudpickle takes a script's class by value, so such a class keeps
    its own function objects, whose calls are intercepted."""
    owner, method = defining_class(kind, name), plain_method(kind, name)
    if owner is None or method is None:
        return
    if is_installed(owner):
        hook(owner, name, wrap, for_good)
    elif not is_intercepted(method):
        intercept(method, wrap, for_good)


def for_class_and_subclasses(base: type, action: Callable[[type], object]) -> None:
    """Call `action` on `base` and its subclasses. Later subclasses count only if `base` is
    installed, because noticing them changes the class, and a user's is never changed."""
    if is_installed(base):
        on_every_subclass(base, action)
    else:
        for kind in class_and_subclasses(base):
            action(kind)
