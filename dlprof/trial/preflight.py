"""`python -m dlprof.trial.preflight REQUEST VERDICT`: checks a config's targets and devices, and
writes the first fault to the file VERDICT."""

import inspect
import json
import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from dlprof.device import DeviceChoice
from dlprof.errors import ConfigError, suggest
from dlprof.instrument.core import session

# Keys that stand beside a target's own arguments, by the section that has them.
OWN_KEYS = {"model": ("loss", "optimizer", "checkpoint"), "workload.readers": ("name", "format")}


def import_target(key: str, path: str) -> Any:
    found: Any = None
    parts = path.split(".")
    for depth, part in enumerate(parts, start=1):
        name = ".".join(parts[:depth])
        if found is not None and hasattr(found, part):
            found = getattr(found, part)
            continue
        try:
            found = import_module(name)
        except BaseException as error:
            if not (isinstance(error, ModuleNotFoundError) and error.name == name):
                fault = session.describe_error(error)
                raise ConfigError(
                    f"{key}: importing {name} failed: {fault['cause']}\n{fault['traceback']}"
                ) from None
            if found is None:
                raise ConfigError(
                    f"{key}: there is no module {name} in {Path.cwd()} or among the installed "
                    f"packages. Run dlprof from the folder that holds {name}.py, or set PYTHONPATH."
                ) from None
            names = [n for n, value in vars(found).items() if callable(value) and n[0] != "_"]
            raise ConfigError(
                f"{key}: {'.'.join(parts[: depth - 1])} has no {part}. {suggest(part, names)}"
            ) from None
    return found


def check_import(key: str, path: str, arguments: list[str] | None) -> None:
    target = import_target(key, path)
    if not callable(target):
        raise ConfigError(
            f"{key}: {path} is a {type(target).__name__}. Name a class or a function."
        )
    try:
        parameters = inspect.signature(target).parameters.values()
    except (TypeError, ValueError):
        return
    section = key.removesuffix("._target_")
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    names = [p.name for p in named]
    if arguments is not None and all(p.kind is not p.VAR_KEYWORD for p in parameters):
        for argument in arguments:
            if argument not in (*names, *OWN_KEYS.get(section.rstrip(".0123456789"), ())):
                clean = f"To start from no arguments, add {section}=custom."
                is_preset = (
                    section in ("dataset", "loader", "model")
                    and len(set(arguments) - set(names)) > 2
                )
                hint = clean if is_preset or not names else suggest(argument, names)
                raise ConfigError(f"{section}.{argument}: {path} takes no such argument. {hint}")
    if section == "dataset" and arguments is not None:
        for p in named:
            if p.default is p.empty and p.name not in arguments:
                raise ConfigError(
                    f"dataset: {path} needs {p.name}. Add +dataset.{p.name}=... to the command."
                )


def main() -> None:
    request, verdict = json.loads(sys.argv[1]), Path(sys.argv[2])
    del sys.argv[1:]  # for modules that parse arguments as they are imported
    try:
        for each in request["imports"]:
            check_import(**each)
        for kind in request["devices"]:
            DeviceChoice(kind).open()
    except ConfigError as error:
        verdict.write_text(json.dumps(str(error)))
    os._exit(0)  # torch takes most of a second to exit in the usual way


if __name__ == "__main__":
    main()
