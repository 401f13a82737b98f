"""Smooths over the places where Hydra's command line trips people up."""

import os
import re
import shlex

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from dlprof.errors import ConfigError
from dlprof.options import PATH_KEY
from dlprof.recipe import GROUPS

FLAGS_WITH_VALUES = (
    *("--cfg", "-c", "--package", "-p", "--config-path", "-cp", "--config-name", "-cn"),
    *("--config-dir", "-cd", "--info", "-i", "--experimental-rerun"),
)


def normalise(arguments: list[str]) -> list[str]:
    """Flags first, wherever they were typed, and paths quoted."""
    flags, overrides = [], []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        is_value = previous in FLAGS_WITH_VALUES and (
            "=" not in argument or os.path.isdir(argument)
        )
        if argument == "--":  # torchrun needs one before -m, and passes it on
            continue
        if argument.startswith("-") or is_value:
            flags.append(argument)
        else:
            overrides.append(_parsable(argument))
    return overrides + flags if {"--info", "-i"} & set(flags) else flags + overrides


def _parsable(override: str) -> str:
    key, equals, value = override.partition("=")
    if not equals and not key.startswith("~"):
        hint = "dataset.root=" + shlex.quote(key) if os.path.isdir(key) else "dlprof --help"
        raise ConfigError(f"{override!r} is neither a verb nor KEY=VALUE. Try: {hint}")
    if key in GROUPS and re.fullmatch(r"[\d.,]+|true|false", value):
        raise ConfigError(f"{override}: {key} takes the name of an option. See dlprof --help.")
    is_path = bool(PATH_KEY.search(key)) and value != "null"
    if is_path and key.startswith("hydra."):
        value = os.path.expanduser(value)
        override = f"{key}={value}"
    if is_path and os.path.exists(os.path.expanduser(value)):
        return quoted(key, value)
    try:
        OverridesParser.create().parse_override(override)
    except HydraException:
        if is_path and "," not in value:
            return quoted(key, value)
        raise ConfigError(
            f"Hydra cannot parse {override!r}. If the value is text, quote it: "
            f"{shlex.quote(quoted(key, value))}"
        ) from None
    return override


def quoted(key: str, value: str) -> str:
    escaped = re.sub(r'(\\*)("|$)', lambda m: m[1] * 2 + ('\\"' if m[2] else ""), value)
    return f'{key}="{escaped}"'
