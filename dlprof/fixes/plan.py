"""Reads and writes `fixes.yaml`: each loader's fixes, and the fingerprint they were proven on."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dlprof.errors import ConfigError, DataError, first_line
from dlprof.fixes import dump_fix, parse_fixes
from dlprof.fixes.base import Fix
from dlprof.system.text import read_bytes

FILE, VERSION = "fixes.yaml", 1
VARIABLE = "DLPROF_FIXES"  # has the plan itself, so that a run outlives a change to its file
STRICT_VARIABLE = "DLPROF_STRICT"
UNREACHED_VARIABLE = "DLPROF_UNREACHED"  # names a file, which the plan's first loader removes
# The parts of a fingerprint, and what it means if one differs.
CHANGES = {
    "shuffles": "its shuffling",
    "dataset": "its dataset's code or settings",
    "transforms": "its transforms",
    "collate": "its collate_fn",
    "samples": "its number of samples",
    "settings": "its own worker settings",
    "cores": "the cores for each rank",
    "libraries": "the version of torchvision or Pillow",
}
Fingerprint = dict[str, Any]


@dataclass(frozen=True)
class PlanEntry:
    name: str
    fixes: list[Fix]
    proven_on: Fingerprint


@dataclass(frozen=True)
class Plan:
    """A plan that is in memory. Without entries, it leaves a loader as it is."""

    entries: list[PlanEntry]


def as_data(entries: list[PlanEntry]) -> dict[str, Any]:
    loaders = [
        {"name": each.name, "fixes": list(map(dump_fix, each.fixes)), "proven_on": each.proven_on}
        for each in entries
    ]
    return {"version": VERSION, "loaders": loaders}


def as_text(entries: list[PlanEntry], comment: str) -> str:
    import yaml

    text = yaml.safe_dump(as_data(entries), sort_keys=False, allow_unicode=True, width=100)
    return "".join(f"# {line}\n" for line in comment.splitlines()) + text


def as_variables(entries: list[PlanEntry]) -> dict[str, str]:
    return {VARIABLE: json.dumps(as_data(entries))}


def from_environment() -> list[PlanEntry]:
    return _entries(json.loads(os.environ[VARIABLE]))


def read(path: str | os.PathLike[str]) -> list[PlanEntry]:
    """Read the plan at `path`, which is a file or a folder that holds `fixes.yaml`."""
    import yaml

    from dlprof.system.yaml_limits import MOST_BYTES, check_yaml

    file = Path(path).expanduser()
    file = file / FILE if file.is_dir() else file
    try:
        check_yaml(content := read_bytes(file, MOST_BYTES))
        return _entries(yaml.safe_load(content))
    except DataError as error:
        raise ConfigError(f"{error}. Give the {FILE} that dlprof fix wrote.") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or first_line(error)
        raise ConfigError(
            f"{file} is not a usable plan{f' (line {mark.line + 1})' if mark else ''}: "
            f"{problem.rstrip('.')}. Restore it, or run dlprof fix again."
        ) from None


def _entries(data: Any) -> list[PlanEntry]:
    if not isinstance(data, dict) or type(data.get("version")) is not int:
        raise ConfigError("it has no version")
    if data["version"] != VERSION:
        raise ConfigError(
            f"it has version {data['version']}, and this dlprof reads {VERSION}. A newer one may"
        )
    _require_keys("it", data, ("version", "loaders"))
    if not (isinstance(data["loaders"], list) and data["loaders"]):
        raise ConfigError("it lists no loaders")
    return list(map(_entry, data["loaders"]))


def _entry(data: Any) -> PlanEntry:
    _require_keys("a loader", data, ("name", "fixes", "proven_on"))
    name = str(data["name"])
    _require_keys(f"{name}'s proven_on", data["proven_on"], tuple(CHANGES))
    for part, value in data["proven_on"].items():
        if not isinstance(value, str | int):
            raise ConfigError(f"{name}'s proven_on has no value for {part}")
    return PlanEntry(
        name, parse_fixes([] if data["fixes"] is None else data["fixes"]), data["proven_on"]
    )


def _require_keys(what: str, data: Any, keys: tuple[str, ...]) -> None:
    present = list(data) if isinstance(data, dict) else []
    if missing := [key for key in keys if key not in present]:
        raise ConfigError(f"{what} lacks {', '.join(missing)}")
    if unknown := [str(key) for key in present if key not in keys]:
        raise ConfigError(f"{what} has the unknown key {', '.join(unknown)}")
