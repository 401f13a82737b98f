"""Finds where a config's data lies, and generates sample data before anything is timed."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hydra.utils import get_object

from dlprof.config.options import PATH_KEY, Config
from dlprof.storage.locations import Location, parse_location


def prepare_data(config: Config) -> Location | None:
    """Generate any sample data. Return the main dataset's location, if the config shows it."""
    for each in config["test_datasets"].values():
        prepare(each)
    if may_bring_its_own_data(config["loader"]) and not config["dataset"].get("root"):
        place: Location | None = next(_existing_paths(config["dataset"]), None)
    else:
        place = prepare(config["dataset"])
    return next(_existing_paths(config["loader"]), place)


def may_bring_its_own_data(loader: Config) -> bool:
    """Return whether the loader is the user's own. Only a trial can tell whether such a loader
    takes the dataset, so the trial prepares that dataset."""
    return not str(loader["_target_"]).startswith("dlprof.")


def prepare(node: Any) -> Location | None:
    """Prepare each built-in dataset in a config node, and return the first data location."""
    if not isinstance(node, dict | list):
        return None
    if isinstance(node, dict) and str(node.get("_target_")).startswith("dlprof."):
        target = get_object(node["_target_"])
        if hasattr(target, "prepare"):
            return parse_location(target.prepare(node))
    inner = [prepare(child) for child in (node.values() if isinstance(node, dict) else node)]
    return next(filter(None, inner), None) or next(_existing_paths(node), None)


def _existing_paths(node: Any) -> Iterator[Path]:
    for key, value in node.items() if isinstance(node, dict) else ():
        looks_like_path = isinstance(value, str) and (os.sep in value or PATH_KEY.search(str(key)))
        if looks_like_path and os.path.exists(path := os.path.expanduser(value)):
            yield Path(path)
