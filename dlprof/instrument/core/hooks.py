"""Hooks a library's classes and functions, either by wrapping them or by editing them in place."""

import builtins
import ctypes
import functools
import gc
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

from dlprof.instrument.core.guard import hide_hooks, hides_frames, safely

Call = Callable[..., Any]
Wrap = Callable[[Any], Any]

IMMUTABLE = 1 << 8  # among a class's flags

for_good = ExitStack()  # for hooks that are never undone


def hook(owner: Any, name: str, wrap: Wrap, undo: ExitStack) -> None:
    """Replace the function `owner.name` with `wrap(function)`, unless it has that hook already."""
    function = getattr(owner, name)
    if wrap not in (there := getattr(function, "dlprof_hooks", ())):
        hooked: Any = functools.wraps(function)(wrap(function))
        hooked.dlprof_hooks = (*there, wrap)
        undo.callback(_set, owner, name, function)
        _set(owner, name, hooked)


def _set(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, type) and owner.__flags__ & IMMUTABLE:  # a native class, such as PyAV's
        gc.get_referents(vars(owner))[0][name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
    else:
        setattr(owner, name, value)


def around(subscriber: Call) -> Wrap:
    """Turn `subscriber(proceed, *arguments)` into what `hook` takes."""
    return lambda proceed: hides_frames(functools.partial(subscriber, proceed))


_import_listeners: dict[object, Callable[[], object]] = {}


def now_and_after_imports(name: object, action: Callable[[], object]) -> None:
    """Run `action`, and again after each import statement that loads a module. There is no undo."""
    _import_listeners[name] = action
    hook(builtins, "__import__", _import_hook, for_good)
    action()


def _import_hook(own: Call) -> Call:
    nested = threading.local()

    def import_module(*args: Any, **kwargs: Any) -> Any:
        if vars(nested):
            return own(*args, **kwargs)
        nested.is_importing, count = True, len(sys.modules)
        try:
            module = own(*args, **kwargs)
            for action in list(_import_listeners.values()) if len(sys.modules) != count else ():
                safely(action)
            return module
        finally:
            del nested.is_importing

    return import_module


def defining_class(kind: type, name: str) -> type | None:
    """Return the class in `kind`'s MRO that defines `name`, or None."""
    return next((base for base in kind.__mro__ if name in vars(base)), None)


def on_every_subclass(base: Any, action: Callable[[type], object]) -> None:
    """Apply `action` to `base` and all its present and future subclasses. There is no undo."""
    own = vars(base).get("__init_subclass__")

    def on_subclass(kind: Any, **options: Any) -> None:
        (own.__get__(None, kind) if own else super(base, kind).__init_subclass__)(**options)
        safely(action, kind)

    base.__init_subclass__ = classmethod(on_subclass)
    for kind in class_and_subclasses(base):
        action(kind)


def class_and_subclasses(base: type) -> Iterator[type]:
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


HOOK = "_dlprof_hook"
# New code must have as many free variables as the function has cells.
RELAY = """
def enclosing({cells}):
    def relay(*args, {hook}, **kwargs):
        if False:
            [{cells}]
        if {hook}.copy.__defaults__ is not {hook}.function.__defaults__:  # scripts change np.load's
            {hook}.copy.__defaults__ = {hook}.function.__defaults__
        try:
            return {hook}.call(*args, **kwargs)
        except BaseException as error:
            {hook}.hide(error)
            raise
    return relay.__code__
"""


class _Hook(SimpleNamespace):
    def __reduce__(self) -> Any:
        """Drop the probe when cloudpickle or dill pickles a script's function by value."""
        plain = {"call": self.copy, "copy": self.copy, "function": self.copy, "hide": id}
        return SimpleNamespace, (), plain


def _hide(error: BaseException) -> None:
    safely(hide_hooks, error)


def is_intercepted(function: FunctionType) -> bool:
    return HOOK in (function.__kwdefaults__ or ())


def unhooked(function: Any) -> Any:
    """Return a function with the code that this one had before it was intercepted."""
    while type(function) is FunctionType and function.__code__.co_filename == __file__:
        if not is_intercepted(function):
            break
        function = (function.__kwdefaults__ or {})[HOOK].copy
    return function


def keyword_defaults(function: FunctionType) -> dict[str, Any] | None:
    defaults = function.__kwdefaults__
    is_ours = defaults and HOOK in defaults
    return {k: v for k, v in (defaults or {}).items() if k != HOOK} or None if is_ours else defaults


def intercept(function: FunctionType, wrap: Wrap, undo: ExitStack) -> None:
    """Edit `function` in place, so that calls through any reference go to `wrap(a copy of it)`."""
    code, defaults, attributes = function.__code__, function.__kwdefaults__, dict(vars(function))
    copy = FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__qualname__ = function.__qualname__
    relay, signature = _relay_for(code), inspect.signature(function)
    hook = _Hook(call=wrap(copy), copy=copy, function=function, hide=_hide)

    def restore() -> None:
        function.__code__, function.__kwdefaults__, function.__dict__ = code, defaults, attributes

    undo.callback(restore)
    # In this order, another thread can call it at any moment.
    vars(function).update(__wrapped__=attributes.get("__wrapped__", copy), __signature__=signature)
    function.__kwdefaults__ = (defaults or {}) | {HOOK: hook}
    copy.__kwdefaults__ = defaults if HOOK in (defaults or ()) else function.__kwdefaults__
    function.__code__ = relay


def intercept_once(function: Any, wrap: Wrap) -> None:
    """Intercept `function` for good, unless it has that hook already."""
    if wrap not in (there := vars(function).get("dlprof_intercepts", ())):
        intercept(function, wrap, for_good)
        function.dlprof_intercepts = (*there, wrap)


@functools.lru_cache(256)
def _relay_for(code: CodeType) -> CodeType:
    names: dict[str, Any] = {}
    source = RELAY.format(cells=", ".join(code.co_freevars), hook=HOOK)
    exec(compile(source, __file__, "exec"), names)
    relay: CodeType = names["enclosing"](*code.co_freevars)
    return relay.replace(co_name=code.co_name)
