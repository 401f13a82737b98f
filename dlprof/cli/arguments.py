"""Smooths over the places where Hydra's command line and YAML reading trip people up."""

import io
import os
import re
import shlex
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import get_args_parser
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf
from yaml import YAMLError

from dlprof.cli.main import VERBS
from dlprof.config.options import PATH_KEY
from dlprof.config.recipe import GROUPS
from dlprof.errors import ConfigError, DataError
from dlprof.storage.locations import is_url
from dlprof.system.text import read_text
from dlprof.system.yaml_limits import MOST_BYTES, check_yaml

FLAGS_WITH_VALUES = (
    "--cfg",
    "-c",
    "--package",
    "-p",
    "--config-path",
    "-cp",
    "--config-name",
    "-cn",
    "--config-dir",
    "-cd",
    "--info",
    "-i",
    "--experimental-rerun",
)
# Flags that people expect, and whose keys have other names.
USUAL_FLAGS = {"out": "hydra.run.dir", "output": "hydra.run.dir", "data": "dataset.root"}


def normalise(arguments: list[str]) -> list[str]:
    """Quote paths, and group the flags together wherever they were typed, as Hydra needs."""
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


def refuse_unknown_flags(arguments: list[str], conf: Path) -> None:
    """Refuse flags such as `--num-workers 4`, after any mistyped verb that they may belong to."""
    if arguments and not arguments[0].startswith("-"):
        _parsable(arguments[0])
    hydras = get_args_parser()._option_string_actions
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        flag, _, value = argument.partition("=")
        if flag.startswith("--") and not any(known.startswith(flag) for known in hydras):
            is_value = following and not following.startswith("-") and "=" not in following
            value = value or (following if is_value else "VALUE")
            key = _key_for(flag.strip("-").replace("-", "_"), conf)
            hint = f"Write: {key}={shlex.quote(value)}" if key else "dlprof --help lists the keys."
            raise ConfigError(f"{flag}: settings are not flags here, but KEY=VALUE. {hint}")


def composed(conf: Path, *overrides: str) -> DictConfig:
    """Return the config that Hydra would compose, without starting a job."""
    with initialize_config_dir(str(conf), version_base="1.3"):
        return compose("config", list(overrides))


def _key_for(name: str, conf: Path) -> str | None:
    keys = list(keys_of(composed(conf)))
    named = {key.rpartition(".")[2]: key for key in reversed(keys)} | {key: key for key in keys}
    named |= USUAL_FLAGS
    return next((named[close] for close in get_close_matches(name, named, 1, 0.7)), None)


def _hint_for(word: str) -> str:
    if word.endswith(".py"):
        return f"Try: dlprof watch {shlex.quote(word)}"
    if os.path.isdir(word) or is_url(word):
        return f"Try: dataset.root={shlex.quote(word)}"
    close = get_close_matches(word.lower(), VERBS, n=1)
    return f"Did you mean: dlprof {close[0]}" if close else "Try: dlprof --help"


def _parsable(override: str) -> str:
    key, equals, value = override.partition("=")
    if not equals and not key.startswith("~"):
        raise ConfigError(f"{override!r} is neither a verb nor KEY=VALUE. {_hint_for(key)}")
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
        is_one_url = is_url(value) and value.count("://") == 1
        if is_path and ("," not in value or is_one_url):
            return quoted(key, value)
        raise ConfigError(
            f"Hydra cannot parse {override!r}. If the value is text, quote it: "
            f"{shlex.quote(quoted(key, value))}"
        ) from None
    return override


def keys_of(node: Any, prefix: str = "") -> Iterator[str]:
    for name in node:
        child = node._get_node(name)
        if name != "hydra":
            yield f"{prefix}{name}"
            if hasattr(child, "keys") and not (child._is_none() or child._is_missing()):
                yield from keys_of(child, f"{prefix}{name}.")


def quoted(key: str, value: str) -> str:
    escaped = re.sub(r'(\\*)("|$)', lambda m: m[1] * 2 + ('\\"' if m[2] else ""), value)
    return f'{key}="{escaped}"'


BEFORE_HEADER = re.compile(r"\A(?:\s|---|#(?!\s*@package).*\n)*")


class FileConfigSource(file_config_source.FileConfigSource):
    """Lets Hydra read YAML files as Windows saves them.

    Hydra's reader fails on UTF-16, and silently misses `# @package` after a byte order mark,
    `---` or a comment. This class must keep the name of Hydra's, or a launcher's jobs refuse it.
    """

    def load_config(self, config_path: str) -> ConfigResult:
        file = Path(self.path, self._normalize_file_name(config_path))
        if not file.is_file():
            return super().load_config(config_path)
        try:
            check_yaml(text := read_text(file, MOST_BYTES))
            config = OmegaConf.load(io.StringIO(text))
        except DataError as error:
            raise ConfigError(f"{error}.") from None
        except (YAMLError, OSError) as error:
            problem = " ".join(str(error).replace('in "<file>", ', "at ").split())
            raise ConfigError(f"{file} is not a valid config: {problem}") from None
        return ConfigResult(
            config=config,
            path=f"{self.scheme()}://{self.path}",
            provider=self.provider,
            header=self._get_header_dict(BEFORE_HEADER.sub("", text)),
        )


def install_yaml_reader() -> None:
    Plugins.instance()  # first, since it registers Hydra's own
    SourcesRegistry.instance().types[FileConfigSource.scheme()] = FileConfigSource
