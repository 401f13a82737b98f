"""Works out every job of a run or sweep, and approves them all before the first starts."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import cast

from hydra import compose
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep
from hydra.utils import get_object
from omegaconf import DictConfig, OmegaConf

from dlprof.cli import checks
from dlprof.cli.script import with_scripts_settings
from dlprof.config import recipe
from dlprof.config.options import Config
from dlprof.errors import ConfigError
from dlprof.records.writer import require_free
from dlprof.supervisor import torchrun

MAX_JOBS = 10_000
LOADED_AT_START = ("dataset.", "loader._target_")


@dataclass(frozen=True)
class Jobs:
    """The resolved configs to check before a run or sweep starts."""

    configs: list[Config]
    swept_keys: list[str]
    count: int | None  # None where a sweeper chooses the jobs as it goes
    run_here: bool = True


def resolved(config: DictConfig) -> Config:
    own = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    plain = cast(Config, _without_hints(OmegaConf.to_container(own, resolve=True)))
    if place := torchrun.place():
        if plain["ranks"] not in (1, place.ranks):
            raise ConfigError(
                f"ranks: {plain['ranks']}, but torchrun started {place.ranks}. Leave ranks out."
            )
        plain["ranks"] = place.ranks
    return plain


def _without_hints(node: object) -> object:
    """Drop each `_batch_size_`, which only serves to resolve the loader's default batch size."""
    if isinstance(node, dict):
        return {key: _without_hints(value) for key, value in node.items() if key != "_batch_size_"}
    return [_without_hints(item) for item in node] if isinstance(node, list) else node


def single(config: DictConfig) -> Jobs:
    HydraConfig.instance().set_config(config)  # for configs that use ${hydra:...}
    return Jobs([resolved(config)], [], 1)


def sweep(config: DictConfig, config_name: str) -> Jobs:
    params = config.hydra.sweeper.get("params") or {}
    texts = [f"{key}={value}" for key, value in params.items()] + list(config.hydra.overrides.task)
    parser = OverridesParser.create(GlobalHydra.instance().config_loader())
    overrides = {o.get_key_element(): o for o in parser.parse_overrides(texts)}
    is_grid = config.hydra.sweeper._target_.endswith("BasicSweeper")
    count = math.prod(map(_count_choices, overrides.values()))
    if is_grid and count > MAX_JOBS:
        raise ConfigError(
            f"This sweep has {count:,} jobs, and the limit is {MAX_JOBS:,}. Split it."
        )
    corners = [(_choices if is_grid else _extremes)(override) for override in overrides.values()]
    configs = []
    for job in itertools.product(*corners):
        configs += single(compose(config_name, list(job), return_hydra_config=True)).configs
    swept = [o.key_or_group for o in overrides.values() if o.is_sweep_override()]
    run_here = config.hydra.launcher._target_.endswith(("BasicLauncher", "LocalLauncher"))
    return Jobs(configs, swept, count if is_grid else None, run_here)


def _choices(override: Override) -> list[str]:
    key = override.get_key_element()
    if isinstance(span := override.value(), IntervalSweep):
        ends = (span.start or 0, span.end or 0)
        return [f"{key}={int(end) if 'int' in span.tags else end}" for end in ends]
    if override.is_sweep_override():
        return [f"{key}={value}" for value in override.sweep_string_iterator()]
    return [override.input_line or key]


def _count_choices(override: Override) -> int:
    """Count an override's values, without listing a range, which may have billions."""
    if isinstance(span := override.value(), RangeSweep):
        if not span.step:
            raise ConfigError(f"{override.input_line}: the step of a range cannot be 0.")
        return max(0, math.ceil(round((span.stop - span.start) / span.step, 9)))  # type: ignore[operator]
    return len(_choices(override))


def _extremes(override: Override) -> list[str]:
    """Return the first and last values of a key for which a sweeper will choose the values."""
    if isinstance(span := override.value(), RangeSweep):
        last = span.start + span.step * (_count_choices(override) - 1)  # type: ignore[operator]
        values = [f"{override.get_key_element()}={end}" for end in (span.start, last)]
    else:
        values = _choices(override)
    return list(dict.fromkeys([values[0], values[-1]]))


def approve(jobs: Jobs, directory: Path, is_sweep: bool) -> Callable[[], None] | None:
    """Check every job. If the check of the user's imports can wait, return it to be run later.

    That check imports torch, and a single run finds a wrong dataset or loader at its start anyway.
    """
    imports = [name for config in jobs.configs for name in checks.check(config)]
    imports += [
        name for config in jobs.configs for each in _variants(config) for name in checks.check(each)
    ]
    require_free(directory)
    if not jobs.run_here:  # a cluster's nodes may have devices and packages that this machine lacks
        return None
    may_wait = not is_sweep and all(each.key.startswith(LOADED_AT_START) for each in imports)
    checks.check_imports([] if may_wait else imports, jobs.configs)
    for config in jobs.configs:
        with_scripts_settings(config)
    return partial(checks.check_imports, imports, jobs.configs) if may_wait and imports else None


def _variants(config: Config) -> list[Config]:
    """Return the configs that a built-in workload may derive from a job's config."""
    target = config["workload"]["_target_"]
    variants = (
        getattr(get_object(target), "variants", None) if target.startswith("dlprof.") else None
    )
    return (
        [recipe.with_changes(config, {}, changes) for changes in variants(config)]
        if variants
        else []
    )
