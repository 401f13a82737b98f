"""Turns `_target_` configs and dotted paths into objects."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from hydra.utils import get_object, instantiate

from dlprof.config.options import Config


def create(config: Config) -> Any:
    """Instantiate `config` with plain containers: OmegaConf's are up to 200 times slower."""
    return instantiate(config, _convert_=config.get("_convert_", "all"))


def factory(config: Config | str) -> "partial[Any]":
    """Return the target with its configured arguments bound, but not yet called.

    Datasets reach loaders and samplers this way, since `instantiate` would copy or convert them.
    """
    if isinstance(config, str):
        return partial(get_object(config))
    made = create(config | {"_partial_": True})
    return partial(get_object(config["_target_"]), *made.args, **made.keywords)


def function(config: Config | str | None) -> Callable[..., Any] | None:
    """Return the function that a dotted path names, or the callable that a `_target_` builds."""
    if config is None:
        return None
    found: Callable[..., Any] = get_object(config) if isinstance(config, str) else create(config)
    return found


def unbound_parameter(target: "partial[Any]", *names: str) -> str | None:
    """Return the first parameter's name, if it is unconfigured, and required or in `names`."""
    first = next(iter(inspect.signature(target).parameters.values()), None)
    if first is None or first.name in target.keywords or first.kind is first.VAR_KEYWORD:
        return None
    return first.name if first.default is first.empty or first.name in names else None


def call_with(target: "partial[Any]", parameter: str, value: Any) -> Any:
    kind = inspect.signature(target).parameters[parameter].kind
    return target(**{parameter: value}) if kind is inspect.Parameter.KEYWORD_ONLY else target(value)
