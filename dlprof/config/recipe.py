"""A resolved config that can still be changed: its values, and the links between them.

A link is an interpolation such as `${...resolution}`, which must follow its source when that is
overridden, or a setting that is the script's own.
"""

import re
from collections.abc import Iterator
from typing import Any

from omegaconf import DictConfig, OmegaConf

from dlprof.config.options import Config
from dlprof.config.script import FROM_SCRIPT, is_from_script
from dlprof.records.secrets import WITHHELD, is_secret_name

GROUPS = ("dataset", "loader", "mp_context", "device", "workload", "model")
INNER_LINK = re.compile(r"([^$]*\$\{(?!hydra\.)[\w.]+\})+[^$]*")
VARIABLE = re.compile(r"\$\{oc\.env:(\w+)\}")


def links_of(composed: DictConfig) -> dict[str, str]:
    """Return a config's links by dotted key, and its references to secret environment variables."""
    raw: Any = OmegaConf.to_container(composed, resolve=False)
    raw.pop("hydra", None)
    is_script = is_from_script(raw.get("dataset") or {})
    return {
        key: value
        for key, value in leaves(raw)
        if isinstance(value, str)
        and (
            INNER_LINK.fullmatch(value)
            or (is_script and key.startswith("loader.") and value == FROM_SCRIPT)
            or (
                (variable := VARIABLE.fullmatch(value))
                and (is_secret_name(variable[1]) or is_secret_name(key))
            )
        )
    }


def leaves(node: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(node, dict | list):
        yield prefix[:-1], node
        return
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield from leaves(value, f"{prefix}{key}.")


def editable_config(
    config: Config, links: dict[str, str], changes: Config | None = None
) -> DictConfig:
    made: DictConfig = OmegaConf.create(_escape_interpolations(config))
    for key, value in (links | _escape_interpolations(changes or {})).items():
        OmegaConf.update(made, key, value, merge=False)
    return made


def with_changes(config: Config, links: dict[str, str], changes: Config) -> Config:
    """Return `config` with `changes`, resolved again so that linked keys follow their source."""
    if not changes:
        return config
    inner = {key: link for key, link in links.items() if INNER_LINK.fullmatch(link)}
    return OmegaConf.to_container(editable_config(config, inner, changes), resolve=True)  # type: ignore[return-value]


def withheld_keys(config: DictConfig) -> list[str]:
    found = (
        key
        for key, value in leaves(OmegaConf.to_container(config))
        if isinstance(value, str) and WITHHELD in value
    )
    return list(found)


def as_yaml(config: DictConfig, defaults: list[Any] | None = None) -> str:
    """Return YAML that Hydra merges at the config's top level, whichever group loads it."""
    head = OmegaConf.to_yaml({"defaults": defaults}) if defaults else ""
    return f"# @package _global_\n{head}{OmegaConf.to_yaml(config)}"


def _escape_interpolations(node: Any) -> Any:
    """Escape `${` in resolved values, so that they are not taken for interpolations again."""
    if isinstance(node, dict):
        return {key: _escape_interpolations(value) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return [_escape_interpolations(item) for item in node]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", node) if isinstance(node, str) else node
