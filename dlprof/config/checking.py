"""Checks values against annotations, and says what was expected in a user's words."""

import inspect
import types
import typing
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from dlprof.config.options import DOTTED_PATH, Config
from dlprof.errors import ConfigError, suggest

PLAIN_TYPES = {bool: "true or false", str: "text", int: "a whole number", type(None): "null"}


@dataclass(frozen=True)
class DeferredImport:
    """A dotted path in the config that can only be checked in a process that imports torch."""

    key: str
    path: str
    arguments: tuple[str, ...] | None = None  # None for a function that is passed on, not called


def check_arguments(key: str, target: Any, options: Config) -> list[DeferredImport]:
    """Check `options` against `target`'s signature. Return the imports still to be checked."""
    parameters = inspect.signature(target).parameters
    imports = []
    for name, value in options.items():
        if name not in parameters:
            others = set(parameters)
            raise ConfigError(
                f"{key}.{name}: there is no such key. {suggest(name, others or ['-'])}"
            )
        matched = check_value(f"{key}.{name}", parameters[name].annotation, value)
        if DOTTED_PATH in getattr(matched, "__metadata__", ()):
            imports.append(DeferredImport(f"{key}.{name}", value))
    defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
    supplied = {"dataset"} if key == "loader" else set()
    for name in parameters.keys() - options.keys() - defaults.keys() - supplied:
        raise ConfigError(f"{key}.{name} needs a value. Add +{key}.{name}=... to the command.")
    try:
        getattr(target, "check", lambda _: None)(defaults | options)
    except ConfigError as error:
        raise ConfigError(f"{key}.{error}") from None
    return imports


def check_value(key: str, hint: Any, value: Any) -> Any:
    """Return the alternative of `hint` that `value` fits, or raise `ConfigError`."""
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    alternatives = typing.get_args(hint) if is_union else (hint,)
    for alternative in alternatives:
        if _fits(alternative, value):
            return alternative
    expected = " or ".join(dict.fromkeys(filter(None, map(_describe, alternatives))))
    raise ConfigError(
        f"{key}: got {'null' if value is None else repr(value)}, expected {expected}."
    )


def _fits(hint: Any, value: Any) -> bool:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return bool(arguments[1].holds(value))
    if origin is Literal:
        return value in arguments
    if origin is list:
        return isinstance(value, list) and all(_fits(arguments[0], item) for item in value)
    if origin is tuple:  # the empty default of a list
        return False
    return type(value) is hint if hint in PLAIN_TYPES else True


def _describe(hint: Any) -> str | None:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return str(arguments[1].expected)
    if origin is Literal:
        return f"one of {', '.join(map(str, arguments))}"
    if origin is list:
        return f"a list such as [a,b], where each is {_describe(arguments[0])}"
    return PLAIN_TYPES.get(hint)
