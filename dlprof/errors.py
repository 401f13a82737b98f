"""Errors that are the user's to fix, and are shown without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

# How torch and the system say that a process has no descriptor left.
NO_DESCRIPTORS = "Too many open files|received 0 items of ancdata"

NOT_ON_WINDOWS = "dlprof needs Linux or macOS. On Windows, run it under WSL."


class ConfigError(ValueError):
    """A wrong call or config. The message names the setting, its value and what to do."""


class DataError(RuntimeError):
    """A file that cannot be used. The message names the file and what is wrong with it."""


def first_line(error: object) -> str:
    """Return the first line of an exception or a run's error, which names the cause."""
    return "" if error is None else str(error).strip().partition("\n")[0]


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the choice closest to `word`, or lists them all."""
    choices = sorted(choices)
    close = get_close_matches(word, choices, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(choices)}."


def missing_extra(what: str, extra: str) -> ConfigError:
    return ConfigError(
        f"{what} needs the {extra} package, which is not installed. "
        f"Install it with: pip install {extra}"
    )
