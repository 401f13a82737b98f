"""The config of a run that borrows its dataset and loader settings from a training script."""

import os
import re
import shlex

from dlprof.config.options import Config
from dlprof.errors import ConfigError
from dlprof.records import schema

TARGET = "dlprof.datasets.script.dataset"
# A loader key with this value keeps the script's setting.
FROM_SCRIPT = "script"
# The phase of a trial until the script iterates its loader.
SETTING_UP = "running the script's set-up"


def is_from_script(dataset: Config) -> bool:
    return dataset.get("_target_") == TARGET


def why_not_borrowed(loader: schema.Loader) -> str | None:
    if loader["dataset_type"] is None or not loader.get("is_a_dataloader", True):
        return f"{loader['loader']} is no torch DataLoader, and only those can be borrowed."
    return None


def borrowed_dataset_config(loader: schema.Loader, directory: str) -> Config:
    """Return the `dataset` config that borrows a watched loader from its script."""
    script = loader["script"]
    folders = filter(None, (script.get("directory"), directory))
    python = script.get("python")
    return {
        "_target_": TARGET,
        "path": None if script["module"] else script["path"],
        "module": script["module"],
        "args": script["args"],
        "loader": re.sub(r" \(thread \d+\)$", "", loader["loader"]),
        "directory": next(filter(os.path.isdir, folders), None),
        "as_a_rank": script.get("as_a_rank"),
        "python": python if python and os.path.isfile(python) else None,
        "environment": script.get("environment"),
    }


def require_python(file: str, verb: str) -> None:
    """Refuse a file that is plainly not Python's to run."""
    quoted, suffix = shlex.quote(file), os.path.splitext(file)[1].lower()
    if suffix == ".ipynb":
        raise ConfigError(
            f"{file} is a notebook. Call dlprof.profile(loader) or dlprof.fix(loader) in it, or "
            f"make a script of it: jupyter nbconvert --to script {quoted}"
        )
    if suffix in (".sh", ".bash", ".sbatch", ".slurm"):
        raise ConfigError(f"{file} is a shell script. Write: {verb} -- bash {quoted}")
    if suffix in (".json", ".yaml", ".yml", ".toml"):
        raise ConfigError(f"{file} is no script. Name the Python file that trains.")
