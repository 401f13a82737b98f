"""Steps into a function without replacing it, so that it still is, and pickles as, itself."""

import inspect
from contextlib import ExitStack
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

from dlprof.probes.guard import hide_hooks, safely
from dlprof.probes.hooks import Wrap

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
        """cloudpickle and dill take a script's function by value, and get it without the probe."""
        plain = {"call": self.copy, "copy": self.copy, "function": self.copy, "hide": id}
        return SimpleNamespace, (), plain


def _hide(error: BaseException) -> None:
    safely(hide_hooks, error)


def is_intercepted(function: FunctionType) -> bool:
    return HOOK in (function.__kwdefaults__ or ())


def intercept(function: FunctionType, wrap: Wrap, undo: ExitStack) -> None:
    """Its calls go to `wrap(a copy of it)`, through whichever name they come."""
    code, defaults, attributes = function.__code__, function.__kwdefaults__, dict(vars(function))
    copy = FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    relay, signature = _relay_for(code), inspect.signature(function)
    hook = _Hook(call=wrap(copy), copy=copy, function=function, hide=_hide)

    def restore() -> None:
        function.__code__, function.__kwdefaults__, function.__dict__ = code, defaults, attributes

    undo.callback(restore)
    # In this order, another thread can call it at any moment.
    vars(function).update(__wrapped__=attributes.get("__wrapped__", copy), __signature__=signature)
    function.__kwdefaults__ = copy.__kwdefaults__ = (defaults or {}) | {HOOK: hook}
    function.__code__ = relay


def _relay_for(code: CodeType) -> CodeType:
    names: dict[str, Any] = {}
    source = RELAY.format(cells=", ".join(code.co_freevars), hook=HOOK)
    exec(compile(source, __file__, "exec"), names)
    relay: CodeType = names["enclosing"](*code.co_freevars)
    return relay.replace(co_name=code.co_name)
