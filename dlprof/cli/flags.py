"""Parses the flags that several verbs share."""

import argparse
import os
import re
import shlex
import sys
from datetime import datetime
from difflib import get_close_matches
from pathlib import Path

from dlprof.config.script import require_python
from dlprof.errors import ConfigError
from dlprof.records.writer import require_free

OUTPUTS = "outputs"
FULL = "--full"


def add_full(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(FULL, action="store_true", help="print every table, and not one screen")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the answer as JSON, under 8 KB")


def results_folder(out: Path | None) -> Path:
    name = f"{datetime.now():%Y-%m-%d/%H-%M-%S}-{os.urandom(2).hex()}"
    directory = (out or Path(OUTPUTS, name)).expanduser().absolute()
    require_free(directory, "--out")
    return directory


def is_in_the_way(directory: Path, command: list[str]) -> bool:
    """Return whether creating the results folder now might disturb the user's command."""
    names = {name for word in command for name in re.split(r"[\s=/\\'\"]", word)}
    is_named = directory.name in (OUTPUTS, *names) and not directory.is_dir()
    return is_named or not directory.parent.is_dir()


def split_command(
    parser: argparse.ArgumentParser, arguments: list[str], valued: tuple[str, ...]
) -> tuple[argparse.Namespace, list[str]]:
    """Split the verb's options from the command after them. Those in `valued` take a value."""
    own = 0
    while (
        own < len(arguments)
        and arguments[own].startswith("-")
        and arguments[own] not in ("--", "-m")
    ):
        own += 2 if arguments[own] in valued else 1
    options, unknown = parser.parse_known_args(arguments[:own])
    if unknown:
        close = get_close_matches(unknown[0].partition("=")[0], valued, n=1, cutoff=0.75)
        hint = f"Did you mean {close[0]}?" if close else "The script's own options come after it."
        parser.error(f"{unknown[0]} is not an option of {parser.prog}. {hint}")
    first, *rest = arguments[own:] or [""]
    if not first or (first in ("--", "-m") and not rest):
        parser.error("name a script, a module or a command")
    if first == "--":
        return options, rest
    if first != "-m" and not os.path.exists(first):
        raise ConfigError(
            f"{first} does not exist. For a command, write: {parser.prog} -- {shlex.quote(first)}"
        )
    require_python(first, parser.prog)
    return options, [sys.executable, first, *rest]


def count(text: str) -> int:
    if not text.isdigit():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 0 or more")
    return int(text)


def duration(text: str) -> float:
    if not (match := re.fullmatch(r"(\d+\.?\d*) ?(ms|s|m|min|h)?", text.lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 40ms, 60s, 5m or 1h")
    return float(match[1]) * {"ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600}[match[2] or "s"]


def share(text: str) -> float:
    match = re.fullmatch(r"(\d*\.?\d+) ?(%?)", text)
    share = float(match[1]) / (100 if match[2] else 1) if match else 1.0
    if share >= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share such as 5% or 0.05")
    return share
