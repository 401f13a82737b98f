"""Turns `_target_` configs and dotted paths into objects."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from hydra.utils import get_object, instantiate

from dlprof.config.options import Config


def create(config: Config) -> Any:
    """Plain containers go to the target: OmegaConf's are up to 200 times slower to read."""
    return instantiate(config, _convert_=config.get("_convert_", "all"))


def factory(config: Config | str) -> "partial[Any]":
    """The target with its configured arguments, still to be called.

    Datasets reach loaders and samplers this way, since `instantiate` would copy or convert them.
    """
    if isinstance(config, str):
        return partial(get_object(config))
    made = create(config | {"_partial_": True})
    return partial(get_object(config["_target_"]), *made.args, **made.keywords)


def function(config: Config | str | None) -> Callable[..., Any] | None:
    """A dotted path names a function; a `_target_` builds a callable object."""
    if config is None:
        return None
    found: Callable[..., Any] = get_object(config) if isinstance(config, str) else create(config)
    return found


def open_parameter(target: "partial[Any]", *names: str) -> str | None:
    """The name of the first argument, if the config leaves that for the caller to give."""
    first = next(iter(inspect.signature(target).parameters.values()), None)
    if first is None or first.name in target.keywords or first.kind is first.VAR_KEYWORD:
        return None
    return first.name if first.default is first.empty or first.name in names else None


def call_with(target: "partial[Any]", parameter: str, value: Any) -> Any:
    kind = inspect.signature(target).parameters[parameter].kind
    return target(**{parameter: value}) if kind is inspect.Parameter.KEYWORD_ONLY else target(value)
