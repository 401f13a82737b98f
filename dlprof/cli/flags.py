"""The values of flags that several verbs have."""

import argparse
import os
import re
from datetime import datetime
from pathlib import Path

from dlprof.records.folder import require_free

OUTPUTS = "outputs"


def results_folder(out: Path | None) -> Path:
    name = f"{datetime.now():%Y-%m-%d/%H-%M-%S}-{os.urandom(2).hex()}"
    directory = (out or Path(OUTPUTS, name)).expanduser().absolute()
    require_free(directory, "--out")
    return directory


def is_in_the_way(directory: Path, command: list[str]) -> bool:
    """Whether the command might notice a folder that the user has chosen, or need its name."""
    names = {name for word in command for name in re.split(r"[\s=/\\'\"]", word)}
    is_named = directory.name in (OUTPUTS, *names) and not directory.is_dir()
    return is_named or not directory.parent.is_dir()


def count(text: str) -> int:
    if not text.isdigit():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 0 or more")
    return int(text)


def duration(text: str) -> float:
    if not (match := re.fullmatch(r"(\d+\.?\d*) ?(s|m|min|h)?", text.lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 60s, 5m or 1h")
    return float(match[1]) * {"s": 1, "m": 60, "h": 3600}[(match[2] or "s")[0]]


def share(text: str) -> float:
    match = re.fullmatch(r"(\d*\.?\d+) ?(%?)", text)
    share = float(match[1]) / (100 if match[2] else 1) if match else 1.0
    if share >= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share such as 5% or 0.05")
    return share
