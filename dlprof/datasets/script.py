"""`dataset=script`: the dataset and the other parts of a training script's loader."""

import os
import shutil
from typing import Annotated, Any

from dlprof.config.options import Config, PathText, Rule
from dlprof.config.script import require_python
from dlprof.errors import ConfigError

# In a trial: the loader's parts by their config keys, once the script has iterated it.
borrowed_parts: Config = {}

Arguments = Annotated[
    Any,
    Rule(
        "a list such as [--epochs,3]",
        lambda v: isinstance(v, list) and not any(isinstance(a, list | dict) for a in v),
    ),
]


def dataset(
    path: PathText | None,
    args: Arguments,
    module: str | None = None,
    loader: str | None = None,
    directory: PathText | None = None,
    as_a_rank: bool | None = None,
    python: PathText | None = None,
    environment: str | None = None,
) -> Any:
    """Return the script's dataset. The arguments were already used to start the script."""
    return borrowed_parts["dataset"]


def part(name: str) -> Any:
    return borrowed_parts[name]


def _check(options: Config) -> None:
    if not options["module"] and not options["path"]:
        raise ConfigError("path needs a value. Add dataset.path=train.py to the command.")
    python = os.path.expanduser(options.get("python") or "")
    if python and not (os.path.isfile(python) or shutil.which(python)):
        raise ConfigError(f"python: {python} does not exist; give the script's interpreter.")
    folder = os.path.expanduser(options["directory"] or "")
    if folder and not os.path.isdir(folder):
        raise ConfigError(
            f"directory: {folder} does not exist; give the folder to run the script in."
        )
    if not options["module"] and not os.path.isfile(
        os.path.join(folder, os.path.expanduser(options["path"]))
    ):
        raise ConfigError(f"path: {options['path']} is not a file; give the training script.")
    require_python(options["path"] or "", "dlprof watch")


dataset.check = _check  # type: ignore[attr-defined]
