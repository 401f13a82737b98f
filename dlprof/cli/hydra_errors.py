"""Rewords Hydra's errors to name the key, the value and the remedy."""

import re
import shlex
from typing import Any

from hydra.errors import HydraException, MissingConfigException
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from dlprof.cli.arguments import keys_of, quoted
from dlprof.errors import ConfigError, first_line, suggest


def explain(error: Any) -> BaseException:
    """Return a ConfigError for `error`, or `error` itself if it is not about the config."""
    if not isinstance(error, HydraException | OmegaConfBaseException):
        return error  # type: ignore[no-any-return]
    text = str(error).strip()
    if isinstance(error, MissingMandatoryValue):
        return ConfigError(
            f"{error.full_key} needs a value. Add {error.full_key}=... to the command."
        )
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, option = error.missing_cfg_file.rpartition("/")
        choices = f"The options are: {', '.join(error.options)}."
        return ConfigError(f"{group}={option}: there is no such option. {choices}")
    if match := re.match(r"Could not override '([^']+)'", text):
        return _unknown_key(match[1], error.__cause__)
    if match := re.match(r"Ambiguous value for argument '(.*)'", text):
        key, _, value = match[1].partition("=")
        return ConfigError(
            f"{match[1]} gives several values. Add -m to sweep over them, or quote it if it is "
            f"one: {shlex.quote(quoted(key, value))}"
        )
    cause = f" ({first_line(error.__cause__)})" if error.__cause__ else ""
    key = f"{error.full_key}: " if getattr(error, "full_key", None) else ""  # type: ignore[union-attr]
    return ConfigError(key + re.split(r"\n+(Config search path|    full_key)", text)[0] + cause)


def _unknown_key(key: str, cause: Any) -> ConfigError:
    node = getattr(cause, "parent_node", None)
    known = list(keys_of(node._get_root())) if node is not None else []
    same_name = [other for other in known if other.endswith("." + key.rpartition(".")[2])]
    guess = f"Did you mean {same_name[0]}?" if same_name else suggest(key, known)
    guess = guess if guess.startswith("Did") else "dlprof --help lists the keys."
    return ConfigError(
        f"{key}: there is no such key. {guess} To add a key of your own, write +{key}=..."
    )
